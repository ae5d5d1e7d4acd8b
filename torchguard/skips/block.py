"""The block that `skipping()` returns, and its reasons not to skip."""

from __future__ import annotations

import contextvars
import threading
import warnings
from dataclasses import dataclass, field
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any, Callable, ContextManager, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..introspect import graphs, objects
from ..introspect.model_tree import ModelTree, trained_by
from ..introspect.values import bad_buffers, holds_nan, is_bad
from ..messages import notes
from ..messages.text import first_line
from ..runtime import device, job, stack
from ..runtime.call_sites import is_module, running_modules
from ..runtime.internals.tensors import WeakView
from ..samples.failed_fetches import has_ended_a_stream
from ..samples.indices import in_order
from ..samples.passes import PassListener, pass_listener
from ..state import policy
from ..state.internal_errors import attempt
from ..state.log import logger
from ..state.report import Report
from .loops import PassLog, Subclasses, may_have_upset_an_iterator
from .steps import Step, Watcher, open_steps

_FEWEST_STEPS_FOR_A_SHARE = 20
_NOT_SKIPPED = "not skipped"
_AROUND_A_LOOP = (
    "the block holds a whole loop over a DataLoader, so skipping would end that loop as if it had finished. "
    "Put the block around one step"
)
_FROM_A_GENERATOR = (
    "the error came out of a generator, or of an iterator such as islice or zip, which would lose data if it went on. "
    "Leave out the bad samples beforehand: torchguard.scan(loader, step) finds them"
)
_HAS_STEPPED = (
    "the weights have already been updated in this block, which a skip cannot undo. "
    "End the block at the optimizer's step, and give each optimizer a block of its own"
)


@dataclass
class _History:
    """Of a block that is entered again and again, or of all that one `with` statement makes anew for each step."""

    steps: int = 0
    skipped: int = 0
    in_a_row: int = 0
    has_warned: bool = False
    holds_loops: bool = False
    statistics: dict[int, WeakView] = field(default_factory=dict)  # of the norms that its backward passes have met
    drawn_on: set[int] = field(default_factory=set)  # the ids of datasets whose passes outlive the block

    def __getstate__(self) -> dict[str, Any]:
        """A model may hold a block. The views are raw pointers, which a copy would free a second time."""
        return {**vars(self), "statistics": {}}


class _OpenBlock(NamedTuple):
    block: ContextManager[Report]
    step: Step
    passes: PassLog
    outer_listener: PassListener | None


_open_blocks: contextvars.ContextVar[tuple[_OpenBlock, ...]] = contextvars.ContextVar("torchguard.entries", default=())
_histories: dict[Any, _History] = {}  # by the statement and the thread, while its blocks are each entered once
_watcher, _subclasses = Watcher(), Subclasses()


def stop_watching() -> None:
    _watcher.stop()
    _subclasses.stop()
    _histories.clear()


class Skipping:
    """A block for one step, which is entered again for each."""

    def __init__(self, limit: int, guard: Callable[[], ContextManager[Report]]) -> None:
        self._limit, self._guard = limit, guard
        self._entered = self._skipped = 0
        self._samples: set[Any] = set()
        self._history, self._first_place = _History(), None

    @property
    def count(self) -> int:
        """How many steps were skipped."""
        return self._skipped

    @property
    def samples(self) -> tuple[Any, ...]:
        """Those that the skipped errors named, sorted."""
        return in_order(self._samples)

    def __enter__(self) -> Skipping:
        self._entered += 1
        if self._entered == 1:
            self._first_place = _place()
            self._history = _histories.setdefault(self._first_place, self._history)
        elif self._entered == 2:
            _histories.pop(self._first_place, None)
        _watcher.start()
        _subclasses.watch()
        block = self._guard()
        report = block.__enter__()
        entry = _OpenBlock(
            block, Step(self._history.statistics), PassLog(has_failed=lambda: bool(report.errors)), pass_listener.get()
        )
        _watcher.steps.add(entry.step)
        _open_blocks.set((*_open_blocks.get(), entry))
        open_steps.set((*open_steps.get(), entry.step))
        pass_listener.set(entry.passes)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        *outer, entry = _open_blocks.get()
        _open_blocks.set(tuple(outer))
        open_steps.set(open_steps.get()[:-1])
        pass_listener.set(entry.outer_listener)
        entry.block.__exit__(kind, error, traceback)
        history = self._history
        history.steps += 1
        history.drawn_on.update(older.dataset_id for older in entry.passes.older)
        if error is None:
            history.in_a_row = 0
            history.holds_loops |= entry.passes.has_made_a_whole_pass
        is_skipped = error is not None and self._skip(entry, error)
        if error is None or is_skipped:
            _warn_if_many(history)
        return is_skipped

    def _skip(self, entry: _OpenBlock, error: BaseException) -> bool:
        refusal = notes.refusal_behind(error)
        if refusal is None or notes.has_said(error, _NOT_SKIPPED):  # by a block within this one
            return False
        with policy.own_work(), device.waits_allowed(), torch.no_grad():
            objections = attempt(lambda: self._clear_up(entry, error), "skipping a batch")
        if objections != []:
            reason = objections[0] if objections else "torchguard could not clear up after it"
            notes.add_note(error, f"{notes.PREFIX}this batch was not skipped, because {reason}.")
            notes.mark_as_said(error, _NOT_SKIPPED)
            _histories.pop(self._first_place, None)  # the next block there belongs to another run
            return False
        self._skipped += 1
        self._history.skipped += 1
        self._history.in_a_row += 1
        self._samples.update(refusal.samples)
        facts = (notes.sample_info(refusal) or notes.SampleInfo()).facts
        where = "".join(f" ({'sample ' * (label == 'sample')}{text})" for label, text in facts[:1])
        logger.warning("torchguard skipped a batch: %s%s", first_line(refusal), where)
        return True

    def _clear_up(self, entry: _OpenBlock, error: BaseException) -> list[str]:
        """Or else do nothing, and say why."""
        # The step's frames have left the stack, but are in the traceback.
        left = [frame for link in notes.causes_of(error) for frame, _ in walk_tb(link.__traceback__)][::-1]
        found = [each.value for some in objects.reach(dict.fromkeys([*left, *stack.frames()])) for each in some]
        running = [module for module, _ in running_modules(left)[::-1]]
        models = ModelTree([*running, *filter(is_module, found)])
        known = {id(tensor): tensor for tensor in _tensors_of(found, models, entry.step)}
        for objection in filter(
            None, self._objections(entry, error, _without_diverged(models, running, left, entry.step), known)
        ):
            return [objection]
        entry.step.clear(known)
        return []

    def _objections(
        self,
        entry: _OpenBlock,
        error: BaseException,
        models: ModelTree,
        known: dict[int, Tensor],
    ) -> Iterator[str | None]:
        if job.has_other_ranks():
            yield "one rank of a distributed job must not skip alone: the ranks would run a step apart"
        if torch.cuda.is_initialized() and device.is_dead():
            yield "the GPU context is lost"
        if self._holds_a_loop(entry.passes):
            yield _AROUND_A_LOOP
        if has_ended_a_stream(error) or may_have_upset_an_iterator(error):
            yield _FROM_A_GENERATOR
        if entry.step.has_moved_weights(known):
            yield _HAS_STEPPED
        if doubt := entry.step.why_it_cannot_clear(known):
            yield f"it is not known which gradients to clear: {doubt}"
        weights = ((f"{member.name}.{name}", own) for member, name, own in models.parameters() if holds_nan(own))
        for name, spoilt in (*weights, *bad_buffers(models)):
            yield f"{name} is already {'NaN' if holds_nan(spoilt) else 'inf'}, and skipping would not mend it"
        if any(is_bad(view.get()) for view in self._history.statistics.values()):
            yield "a norm's running statistics are no longer finite, and skipping would not mend them"
        if self._history.in_a_row >= self._limit:
            yield f"{self._limit} in a row were skipped before it, which is the limit"

    def _holds_a_loop(self, passes: PassLog) -> bool:
        if self._history.holds_loops or any(dataset_id not in self._history.drawn_on for dataset_id in passes.begun):
            return True
        # The loop's iterator may be made just before the block, as by `enumerate(loader)`.
        return self._entered == 1 and any(not before and older.delivered > 1 for older, before in passes.older.items())


def _place() -> Any:
    frame = next((frame for frame in stack.frames() if not stack.is_standard(frame.f_code.co_filename)), None)
    return frame and (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti, threading.get_ident())


def _without_diverged(models: ModelTree, running: list[Module], frames: list[FrameType], step: Step) -> ModelTree:
    """A variable may still hold the model of an earlier run, which says nothing about the one that this step uses."""
    diverged = {id(models.model_of(member.module)) for member, _, own in models.parameters() if holds_nan(own)}
    if not diverged:
        return models
    tensors = [each.value for frame in frames for each in objects.tensors_within(objects.variables_in(frame))]
    leaves = {*step.leaves, *map(id, graphs.leaves_from(tensor.grad_fn for tensor in tensors))}
    users = [*running, *(user.module for key in leaves for user in models.users.get(key, ()))]
    in_use = {id(models.model_of(module)) for module in users if any(ModelTree([module]).parameters())}
    return ModelTree(model for model in models.models if not in_use or id(model) not in diverged - in_use)


def _tensors_of(found: Sequence[Any], models: ModelTree, step: Step) -> Iterator[Tensor]:
    yield from (value for value in found if objects.is_a(value, Tensor))
    yield from (parameter for _, _, parameter in models.parameters())
    yield from step.parameters_of_optimizers()
    yield from (own for value in found if objects.is_a(value, Optimizer) for own in trained_by(value))


def _warn_if_many(history: _History) -> None:
    if not history.has_warned and history.steps >= _FEWEST_STEPS_FOR_A_SHARE and 10 * history.skipped > history.steps:
        history.has_warned = True
        warnings.warn(
            f"torchguard has skipped {history.skipped} of {history.steps} steps, which is more than a tenth. That is "
            "hardly a few stray samples. torchguard.scan(loader, step) finds them all, and the likely cause.",
            RuntimeWarning,
            stacklevel=3,
        )
