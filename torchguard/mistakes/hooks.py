"""Getting called, and deciding quickly that there is nothing more to look at."""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Any, Callable

import torch
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..hooks import proxies
from ..rules.mistakes import Mistake
from ..runtime import internals, stack, steps
from ..runtime.calls import Args, Options
from ..runtime.patching import Patches
from ..runtime.stack import Site
from ..runtime.steps import StepRecord
from ..samples.batches import BatchMemory
from . import loading, looking, losses
from .losses import LossLine
from .optimizers import OptimizerWatch

_MOST_OPTIMIZERS = 16  # that step on one line. Some programs make one for each batch, or for each parameter
_FIRST_LOOK_AT_THE_REST = 64
_STEPS_WITH_WRAPPED_LOSSES = 4  # after each look at an optimizer. The wrappers would slow a small model's every step


class MistakeHooks:
    def __init__(self, batches: BatchMemory) -> None:
        self._batches = batches
        self._patches = Patches()
        self._lines: dict[Site, LossLine] = collections.defaultdict(LossLine)
        self._optimizers_by_line: collections.Counter[Site] = collections.Counter()
        self._switches: list[Callable[[bool], None]] = []
        self._unwrap_at: tuple[StepRecord, int] | None = None  # an optimizer's step

    def install(self) -> None:
        steps.listen(self._after_step)
        self._patches.wrap(torch.nn.Module, "load_state_dict", _load_state_dict)
        for path, check in losses.CHECKS.items():
            proxies.replace(path, functools.partial(self._loss, check))
        self._switches = list(map(proxies.switch_for, losses.CHECKS))

    def release(self) -> None:
        steps.stop_listening()
        looking.stop_all()
        self._patches.undo()
        self._wrap_losses(True)  # as `proxies` has left them. They now pass calls through
        self._switches = []
        self._lines.clear()
        self._optimizers_by_line.clear()

    def remove(self) -> None:
        steps.remove()

    def _loss(self, check: losses.Check, original: Callable[..., Any], args: Args, kwargs: Options) -> Any:
        loss = original(*args, **kwargs)
        if torch.is_grad_enabled() and (line := self._lines[stack.site()]).looks_left > 0 and not kwargs:
            line.look(check, loss, args)
        return loss

    def _after_step(self, optimizer: Optimizer, record: StepRecord) -> None:
        if record.watcher is None:
            record.watcher = OptimizerWatch(self._batches, self._first_look())
            weakref.finalize(optimizer, self._wrap_losses, True).atexit = False  # for whatever is trained next
        if record.watcher.after_step(optimizer, record.count):
            self._wrap_losses(True)
            self._unwrap_at = record, record.count + _STEPS_WITH_WRAPPED_LOSSES
        elif self._unwrap_at == (record, record.count):
            self._wrap_losses(False)

    def _wrap_losses(self, are_wrapped: bool) -> None:
        self._unwrap_at = None
        for switch in self._switches:
            switch(are_wrapped)

    def _first_look(self) -> int:
        site = stack.site()
        self._optimizers_by_line[site] += 1
        if self._optimizers_by_line[site] > _MOST_OPTIMIZERS:
            return _FIRST_LOOK_AT_THE_REST
        self._lines.clear()  # another model may now go through the same lines
        return 1


@internals.dynamo.never_compiled
def _load_state_dict(load: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
    result = load(*args, **kwargs)
    checkpoint = args[0] if args else kwargs.get("state_dict")
    if getattr(result, "missing_keys", None) and getattr(result, "unexpected_keys", None):
        looking.look(Mistake.NOTHING_LOADED, loading.check, module, checkpoint, result)
    return result
