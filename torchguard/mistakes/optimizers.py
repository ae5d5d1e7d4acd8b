"""When to look at an optimizer, and the look for NaN in its weights."""

from __future__ import annotations

import math

from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..introspect.model_tree import with_gradients
from ..introspect.namespace import Namespace
from ..messages.text import listing
from ..rules.mistakes import Mistake
from ..runtime import internals, job, stack
from ..samples.batches import BatchMemory
from . import looking
from .distributed import DdpWatch, EpochOrder
from .gradients import NoGradients, Uncleared
from .looking import Look, look, read_norms, readable_by_id

_LONGEST_GAP = 1000  # steps


class OptimizerWatch:
    def __init__(self, batches: BatchMemory, first_look: int) -> None:
        self._next_look, self._is_new = first_look, True
        self._order = EpochOrder(batches)
        self._idle: NoGradients | None = None
        self._ddp: DdpWatch | None = None
        self._last_without_nan, self._has_nan = 0, False

    def after_step(self, optimizer: Optimizer, step: int) -> bool:
        """Whether it was time for a look."""
        self._order.after_step()
        if looking.readings:
            looking.deliver_readings()
        if looking.watches:
            for watch in list(looking.watches):
                watch.after_step(optimizer)
        if self._ddp is not None and self._ddp.is_on:
            self._ddp.after_step()
        if step < self._next_look or internals.autograd.is_in_backward() or not looking.settings_for_a_look():
            return False
        self._next_look = min(2 * step, step + _LONGEST_GAP)
        self._look(optimizer, step)
        return True

    def _look(self, optimizer: Optimizer, step: int) -> None:
        if self._idle is None or not self._idle.is_on:
            look(Mistake.WRONG_OPTIMIZER, self._follow_if_idle, optimizer)  # a notebook may replace its model later
        if self._is_new:
            self._is_new = False
            look(Mistake.UNCLEARED_GRADIENTS, self._follow_the_gradients, optimizer)
            if job.has_other_ranks():
                look(Mistake.DDP_BYPASSED, self._follow_ddp, optimizer)
        look(Mistake.NAN_WEIGHTS, self._look_for_nan, optimizer, step)

    def _follow_if_idle(self, look: Look, optimizer: Optimizer) -> None:
        if not with_gradients(optimizer):
            self._idle = NoGradients(optimizer)

    def _follow_the_gradients(self, look: Look, optimizer: Optimizer) -> None:
        if parameters := with_gradients(optimizer):
            Uncleared(optimizer, parameters)

    def _follow_ddp(self, look: Look, optimizer: Optimizer) -> None:
        self._ddp = DdpWatch(with_gradients(optimizer))

    def _look_for_nan(self, look: Look, optimizer: Optimizer, step: int) -> None:
        if look.active.finite or self._has_nan:
            return
        weights = readable_by_id(with_gradients(optimizer))

        def judge(norms: dict[int, float]) -> None:
            spoilt = [key for key, norm in norms.items() if math.isnan(norm)]
            if not spoilt:
                self._last_without_nan = step
            elif not self._has_nan:
                self._has_nan = True
                _warn_of_nan(look, spoilt, len(norms), step, self._last_without_nan)

        if weights:
            read_norms(look, weights, judge)


def _warn_of_nan(look: Look, spoilt: list[int], total: int, step: int, before: int) -> None:
    weights = Namespace(list(stack.frames())).weights
    names = [name for key in spoilt if (name := weights.get(key))][:3]
    look.warn(
        f"after step {step:,} there is NaN in {len(spoilt):,} of the {total:,} weights that are being trained."
        + (f" After step {before:,} there was none." if before else ""),
        'Run again with finite="step", which stops before the weights are spoilt and says where the NaN came from.',
        facts=[("weights", listing(names, total=len(spoilt)))] if names else [],
    )
