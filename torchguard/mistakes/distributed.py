"""Training past DDP's wrapper, and a `DistributedSampler` that is never told the epoch."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler
from torch.utils.data.distributed import DistributedSampler

from ..introspect.model_tree import ModelTree
from ..introspect.namespace import Namespace
from ..introspect.objects import attributes_of, is_a
from ..rules.mistakes import Mistake
from ..runtime import internals, stack
from ..samples.batches import Batch, BatchMemory
from ..samples.passes import Pass
from ..state.internal_errors import unless_it_fails
from .looking import Look, look

_STEPS = 2  # after the first


class DdpWatch:
    """The program may average the gradients by hand, so the ranks have to be seen not to talk at all."""

    def __init__(self, with_gradients: list[Tensor]) -> None:
        trained, members = set(map(id, with_gradients)), Namespace(list(stack.frames())).tree.members.values()
        wrappers = (member.module for member in members if is_a(member.module, DistributedDataParallel))
        unused = filter(internals.training.has_never_run, wrappers)
        ddp = next((ddp for ddp in unused if trained & ModelTree([ddp]).users.keys()), None)
        self._ddp = None if ddp is None else weakref.ref(ddp)
        self._collectives, self._steps = ddp is not None and _collectives(), 0

    @property
    def is_on(self) -> bool:
        return self._ddp is not None and self._steps < _STEPS

    def after_step(self) -> None:
        self._steps += 1
        if self._steps == _STEPS and self._ddp is not None and (ddp := self._ddp()) is not None:
            look(Mistake.DDP_BYPASSED, self._judge, ddp)

    def _judge(self, look: Look, ddp: Any) -> None:
        if internals.training.has_never_run(ddp) and _collectives() == self._collectives:
            variable = Namespace(list(stack.frames())).variable_of(ddp)
            look.warn(
                "a model that DDP wraps is trained through its inner module, so the ranks' weights drift apart.",
                f"Call the wrapper{f', `{variable}`,' if variable else ''} for the forward pass. Gradients are "
                "averaged only after a call of it, and not of its `.module` or of one of that module's methods.",
            )


def _collectives() -> int | Exception:
    """An exception equals nothing."""
    return unless_it_fails(internals.training.collectives_so_far)


class EpochOrder:
    """For one optimizer. A pass feeds its training if two steps in a row follow batches of that pass alone."""

    def __init__(self, batches: BatchMemory) -> None:
        self._batches = batches
        self._settled: Pass | None = None  # a pass of which all is known
        self._before: tuple[Pass, int] | None = None  # the latest batch at the last step, by its number
        self._last_epoch: tuple[Pass, weakref.ref[Any], Any] | None = None  # with its sampler, and what set its order

    def after_step(self) -> None:
        latest = self._batches.latest()
        if latest is not None and latest.loader_pass is not self._settled:
            sampler = _shuffling_sampler_of(latest.loader_pass.loader())
            if sampler is None:
                self._settled = latest.loader_pass
            elif self._follows_the_last_step(latest):
                self._settled = latest.loader_pass
                look(Mistake.SAME_ORDER, self._compare, latest.loader_pass, sampler)
            self._before = latest.loader_pass, latest.number

    def _follows_the_last_step(self, latest: Batch) -> bool:
        if self._before is None or self._before[0] is not latest.loader_pass or latest.number <= self._before[1]:
            return False
        since = self._batches.batches()[self._before[1] - latest.number - 1 :]
        return all(batch.loader_pass is latest.loader_pass for batch in since)

    def _compare(self, look: Look, loader_pass: Pass, sampler: Any) -> None:
        order = [value for name in ("seed", "epoch") if type(value := attributes_of(sampler).get(name)) is int]
        last, self._last_epoch = self._last_epoch, (loader_pass, weakref.ref(sampler), order)
        if last is not None and last[0].is_exhausted and last[1]() is sampler and last[2] == order and len(order) == 2:
            look.warn(
                "a shuffling DistributedSampler gives this epoch the same indices, in the same order, as the last.",
                "Call its set_epoch(epoch) at the start of each epoch, before the loop over the loader.",
            )


def _shuffling_sampler_of(loader: Any) -> Any:
    """Only where nothing else has a say in the order."""
    own = attributes_of(loader)
    batcher = own.get("batch_sampler")
    sampler = attributes_of(batcher).get("sampler") if type(batcher) is BatchSampler else own.get("sampler")
    is_torchs = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
    is_alone = batcher is None or type(batcher) is BatchSampler
    return sampler if is_torchs and is_alone and attributes_of(sampler).get("shuffle") is True else None
