"""`skipping()`: swallows the error of a bad batch, unless going on would do harm."""

from __future__ import annotations

import contextvars
import warnings
from types import TracebackType
from typing import Any, Callable, ContextManager, NamedTuple

import torch

from ...explain.notes import add_note, refusal_behind
from ...explain.text import first_line
from ...runtime import device, job
from ...state import policy
from ...state.faults import attempt
from ...state.log import logger
from ...state.report import Report
from ..samples.loading import in_order
from ..samples.passes import PassLog, pass_log
from .leftovers import BackwardPasses, Reach, clear_up

_FEWEST_STEPS_FOR_A_SHARE = 20
_AROUND_A_LOOP = (
    "the block holds a whole loop over a DataLoader, so skipping would end that loop as if it had finished. "
    "Put the block around one step"
)


class _Step(NamedTuple):
    block: ContextManager[Report]
    passes: PassLog
    outer_passes: PassLog | None
    earlier_backward_passes: int


_open: contextvars.ContextVar[tuple[_Step, ...]] = contextvars.ContextVar("torchguard.skipping", default=())
_backward_passes = BackwardPasses()


class Skipping:
    """A block for one step, which is entered again for each."""

    def __init__(self, limit: int, guard: Callable[[], ContextManager[Report]]) -> None:
        self._limit, self._guard = limit, guard
        self._steps = self._skipped = self._in_a_row = 0
        self._samples: set[Any] = set()
        self._has_warned = False
        self._drawn_on: set[int] = set()  # the ids of datasets whose passes outlive the block, which may renew them

    @property
    def count(self) -> int:
        """How many steps were skipped."""
        return self._skipped

    @property
    def samples(self) -> tuple[Any, ...]:
        """Those that the skipped errors named, sorted."""
        return in_order(self._samples)

    def __enter__(self) -> Skipping:
        block = self._guard()
        report = block.__enter__()
        _backward_passes.start()
        step = _Step(block, PassLog(has_failed=lambda: bool(report.errors)), pass_log.get(), _backward_passes.count)
        pass_log.set(step.passes)
        _open.set((*_open.get(), step))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        *outer, step = _open.get()
        _open.set(tuple(outer))
        pass_log.set(step.outer_passes)
        _backward_passes.stop()
        step.block.__exit__(kind, error, traceback)
        self._steps += 1
        self._drawn_on.update(older.dataset_id for older in step.passes.older)
        if error is None:
            self._in_a_row = 0
        is_skipped = error is not None and self._skip(step, error, traceback)
        if error is None or is_skipped:
            self._warn_if_many()
        return is_skipped

    def _skip(self, step: _Step, error: BaseException, traceback: TracebackType | None) -> bool:
        refusal = refusal_behind(error)
        if refusal is None:
            return False
        with policy.own_work(), device.waits_allowed():
            reach = attempt(lambda: Reach(traceback))
            if objection := self._objection(step, reach):
                add_note(error, f"torchguard: this batch was not skipped, because {objection}.")
                return False
            if reach is not None:
                attempt(lambda: clear_up(reach, _backward_passes.count > step.earlier_backward_passes))
        self._skipped += 1
        self._in_a_row += 1
        self._samples.update(refusal.samples)
        lines = (line.split() for line in str(refusal).splitlines() if line.startswith(("  sample ", "  batch ")))
        where = "".join(f" ({' '.join(words[1:] if words[1] == 'batch' else words)})" for words in list(lines)[:1])
        logger.warning("torchguard skipped a batch: %s%s", first_line(refusal), where)
        return True

    def _objection(self, step: _Step, reach: Reach | None) -> str | None:
        if job.has_other_ranks():
            return "one rank of a distributed job must not skip alone: the ranks would run a step apart"
        if torch.cuda.is_initialized() and device.is_dead():
            return "the GPU context is lost"
        if self._holds_a_loop(step.passes):
            return _AROUND_A_LOOP
        if spoilt := reach and attempt(lambda: next(reach.spoilt(), None)):
            return f"{spoilt} is already NaN, and skipping would not mend it"
        if self._in_a_row >= self._limit:
            return f"{self._limit} in a row were skipped before it, which is the limit"
        return None

    def _holds_a_loop(self, passes: PassLog) -> bool:
        if any(begun.dataset_id not in self._drawn_on for begun in passes.begun):
            return True
        # The loop's iterator may be made just before the block, as by `enumerate(loader)`.
        return self._steps == 1 and any(not before and older.delivered > 1 for older, before in passes.older.items())

    def _warn_if_many(self) -> None:
        if not self._has_warned and self._steps >= _FEWEST_STEPS_FOR_A_SHARE and 10 * self._skipped > self._steps:
            self._has_warned = True
            warnings.warn(
                f"torchguard has skipped {self._skipped} of {self._steps} steps, which is more than a tenth. That is "
                "hardly a few stray samples. torchguard.scan(loader, step) finds them all, and the likely cause.",
                RuntimeWarning,
                stacklevel=3,
            )
