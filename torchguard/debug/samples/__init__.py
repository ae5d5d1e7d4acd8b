"""From a bad value to the sample that holds it.

While all is well, `memory` keeps the last few batches. At a failure, `in_use` and `fields` find the field that the
tensor came from, and `blame` reads the sample off its row. If the error ends the program, `inquiry` goes on with the
`experiments`, for which `reloading` loads samples again.
"""

from __future__ import annotations

import atexit
import dataclasses
import functools
import sys
import threading
import weakref
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, Sequence

import torch
from torch.utils.data import DataLoader

from ...explain import notes
from ...explain.finding import Finding
from ...explain.notes import SampleInfo
from ...explain.text import Fact, compose
from ...runtime import device, internals, stack
from ...runtime.exits import exits
from ...runtime.internals.loaders import LoaderFacts
from ...runtime.patching import Patches
from ...state.faults import attempt
from ...state.policy import Policy
from ..instrument import Instrument
from . import failed_fetches, loading
from .memory import Batch, BatchMemory, Field, plain_copy
from .passes import is_unwatched, pass_listener

if TYPE_CHECKING:
    from .failure import BadValues, Failure
    from .outsized import Outsized
    from .reloading import Loads

_TASK = "remembering a batch"
_LOADED_AGAIN = "the batch's samples were loaded again, to find the one behind this error"

findings: ContextVar[list[Finding] | None] = ContextVar("torchguard.findings", default=None)  # for `scan`


class _Postponed:
    """Loading samples again, which only its error holds. It is dropped when the thread goes on to another batch."""

    def __init__(self, work: Callable[[], SampleInfo | None]) -> None:
        self.work: Callable[[], SampleInfo | None] | None = work
        self.thread = threading.get_ident()
        self.refused_in_collation: tuple[BadValues, Any] | None = None  # with the indices, for a worker to send

    def __call__(self) -> SampleInfo | None:
        work, self.work = self.work, None
        return work() if work else None

    def __del__(self) -> None:
        """No hook sees a `raise SystemExit`. But then the error that it was handling lives until no frame is left."""
        if self.work and sys._getframe().f_back is None and not sys.is_finalizing():
            is_main = threading.get_ident() == threading.main_thread().ident
            if is_main and not exits.has_ended_the_program():
                atexit.register(_print_what_is_found, self.work)


def _print_what_is_found(load_again: Callable[[], SampleInfo | None]) -> None:
    found = attempt(load_again)
    if found is not None and found.samples:
        print(notes.PREFIX + compose(_LOADED_AGAIN, found.facts), file=sys.stderr)


class Samples(Instrument):
    """It stays on until `disable()`, because a loop fetches its batches between the blocks."""

    def __init__(self) -> None:
        self._memory = BatchMemory()
        self._patches = Patches()
        self._lock = threading.Lock()
        self._postponed: weakref.WeakSet[_Postponed] = weakref.WeakSet()
        self.on_postponing: Callable[[], None] = lambda: None  # so that the end of the program is heard

    def start(self, settings: Policy) -> None:
        if self._patches:  # every block comes here, and a forked child must not inherit the lock held
            return
        with self._lock:
            if not self._patches:
                attempt(self._wrap_loaders, "watching DataLoaders")

    def release(self) -> None:
        with self._lock:
            self._patches.undo()
            self._memory.forget()

    def explain_finding(self, finding: Finding, values: torch.Tensor | None) -> None:
        if (collected := findings.get()) is not None:
            collected.append(finding)
        if finding.sample_info is not None and finding.sample_info.facts:
            return
        from . import failure

        frames = list(stack.frames()) if finding.origin.is_whole else []
        info = self._name(lambda: failure.of_finding(finding, values), frames)
        earlier = finding.sample_info or SampleInfo()
        finding.sample_info = dataclasses.replace(info, load_again=earlier.load_again or info.load_again)
        finding.facts += info.facts

    def explain_ending(self, error: BaseException) -> str | None:
        """A note for an error that has ended the program or the cell. Only this loads samples again."""
        from . import collating

        if (collation := failed_fetches.collation_behind(error)) and (verdict := collating.about(collation, error)):
            notes.attach(error, SampleInfo(verdict.samples))
            return verdict.text
        for link in notes.causes_of(error):
            known = notes.sample_info(link)
            found = known.load_again() if known is not None and known.load_again else None
            if known is not None and found is not None and found.facts[:1] != known.facts[:1]:
                notes.attach(link, found)
                return compose(_LOADED_AGAIN, found.facts)
        return None

    def holding(
        self, tensor: torch.Tensor, frames: Sequence[FrameType], among: torch.Tensor | None, whole_rows: bool = False
    ) -> SampleInfo:
        """The samples that put NaN or inf into the tensor, at the places that `among` marks.

        With `whole_rows`, those that fill the marked rows, whatever their values. No mask marks every place.
        """
        from . import failure

        return self._name(lambda: failure.of_tensor(tensor, among, whole_rows), frames)

    def the_batch(self, frames: Sequence[FrameType] | None, passes: int, passes_since: int | None) -> list[Fact]:
        """The gradients may come from several backward passes, and it may be known how many followed the bad one."""
        batches = self._memory.batches()
        if is_unwatched.get() or not batches:
            return []
        from . import blame, in_use, naming

        with internals.modes.unobserved():
            used = in_use.Variables(batches, frames or stack.frames()).batches_in_use()
        if not used and batches[-1].loader_pass.iterator() is None:
            return []  # that loop has ended
        found = blame.only_the_batch(batches, used)._replace(doubt=blame.Doubt.NO_INDICES)
        if passes_since and (earlier := naming.one_earlier_batch(found, batches, passes_since)):
            return earlier
        facts, others = naming.in_words(found).facts, 0 if passes_since == 0 else passes - 1
        return [facts[0], *naming.earlier_batches(found, batches, others), *facts[1:]]

    def fields(self, frames: Sequence[FrameType]) -> list[Field] | None:
        """Those of the batches in use. None unless they are all known."""
        from . import in_use

        with internals.modes.unobserved():
            used = in_use.Variables(self._memory.batches(), frames).batches_in_use()
        is_known = used and all(batch.is_complete for batch in used)
        return [field for batch in used for field in batch.fields] if is_known else None

    def outsized_batch(self, frames: Sequence[FrameType]) -> Outsized | None:
        """If the batch in use is much larger than those before it."""
        batches = self._memory.batches()
        if is_unwatched.get() or not batches or device.is_capturing():
            return None
        from . import blame, in_use, outsized

        used = in_use.Variables(batches, frames).batches_in_use()
        found = outsized.among(used[-1], batches) if blame.only_the_batch(batches, used).is_sure_of_batch else None
        if found is None or (load := found.load_again) is None:
            return found
        later = self._postpone(used[-1:], lambda loads, facts_of: (facts := facts_of(used[-1])) and load(loads, facts))
        return found._replace(info=SampleInfo(load_again=later))

    def _name(self, describe: Callable[[], Failure | None], frames: Sequence[FrameType]) -> SampleInfo:
        """`frames` are those of the code that failed, innermost first. There are none if it has long returned."""
        batches, fetch = self._memory.batches(), internals.loaders.fetch_underway(frames)
        is_in_a_stream = fetch is None and internals.loaders.fetch_in(frames) is not None  # its batch is not made yet
        if is_unwatched.get() or is_in_a_stream or not (fetch or batches):
            return SampleInfo()
        from . import blame, naming

        with internals.modes.unobserved():
            failure = describe()
            if fetch is None:
                return self._in_a_batch(failure, batches, frames)
            facts, indices = fetch[0], plain_copy(fetch[1])
            if failure is None or indices is None or loading.being_loaded(frames[::-1], facts.dataset):
                return SampleInfo()
            later = self._postpone_for_collation(facts, failure.bad, indices)
            return dataclasses.replace(naming.in_words(blame.Blame(None), facts, indices), load_again=later)

    def _in_a_batch(self, failure: Failure | None, batches: list[Batch], frames: Sequence[FrameType]) -> SampleInfo:
        from . import blame, in_use, naming
        from .inquiry import Inquiry

        is_live = bool(frames)  # otherwise the device may be lost, and cannot be asked
        variables = in_use.Variables(batches, () if is_live and device.is_capturing() else frames)
        used = variables.batches_in_use()
        if failure is None:
            return naming.in_words(blame.only_the_batch(batches, used))
        inquiry = Inquiry(failure, batches, used, is_live)
        found = inquiry.at_once(variables.fields_of)
        if found.batch is not None:
            found.batch.loader_pass.refused.add(found.batch.number)
        info = naming.in_words(found)
        if found.culprits or found.doubt is blame.Doubt.PADDING:
            return info
        again = Inquiry(failure.copied(), batches, used, is_live)

        def load_again(loads: Loads, facts_of: Callable[[Batch], LoaderFacts | None]) -> SampleInfo | None:
            proven = again.by_loading(loads, facts_of)
            return proven and naming.in_words(proven, facts_of(proven.batch) if proven.batch else None)

        return dataclasses.replace(info, load_again=self._postpone(inquiry.suspects, load_again))

    def _postpone(self, suspects: Sequence[Batch], work: Callable[[Loads, Any], SampleInfo | None]) -> _Postponed:
        """`work` is given the means to load, and a function that gives the loader of a batch."""
        passes = {batch.loader_pass for batch in suspects if batch.loader_pass.can_load_here()}
        # A loader that is in no variable goes as the error leaves its loop, and takes its dataset with it.
        held = {each: each.facts() for each in passes if each.loader() is None}

        def facts_of(batch: Batch) -> LoaderFacts | None:
            return (held.get(batch.loader_pass) or batch.loader_pass.facts()) if batch.loader_pass in passes else None

        return self._keep(lambda: list(map(facts_of, suspects)), lambda loads: work(loads, facts_of))

    def _postpone_for_collation(self, facts: LoaderFacts, bad: BadValues, indices: Any) -> _Postponed:
        from . import inquiry, naming

        later = self._keep(
            lambda: [facts],
            lambda loads: naming.in_words(inquiry.in_collation(bad, facts, indices, loads), facts, indices),
        )
        later.refused_in_collation = bad, indices
        return later

    def _keep(self, owners: Callable[[], Any], work: Callable[[Loads], SampleInfo | None]) -> _Postponed:
        from .reloading import in_bounded_time

        later = _Postponed(lambda: in_bounded_time(owners(), work))
        self._postponed.add(later)
        self.on_postponing()
        return later

    def _wrap_loaders(self) -> None:
        loaders, never_compiled = internals.loaders, internals.dynamo.never_compiled
        receive_error = functools.partial(failed_fetches.receive_error, self._postpone_for_collation)
        self._patches.wrap(DataLoader, "__iter__", never_compiled(self._begin))
        self._patches.wrap(loaders.ITERATOR, loaders.DRAW_INDICES, self._draw_indices)
        self._patches.wrap(loaders.ITERATOR, "__next__", never_compiled(self._deliver))
        self._patches.wrap(loaders.FETCHER, "fetch", failed_fetches.fetch)
        self._patches.wrap(loaders.STREAM_FETCHER, "fetch", failed_fetches.fetch)
        self._patches.wrap(loaders.WORKER_ERROR, "__init__", failed_fetches.send_error)
        self._patches.wrap(loaders.WORKER_ERROR, "reraise", receive_error)

    def _begin(self, make_iterator: Callable[[], Any], loader: Any, args: Any, kwargs: Any) -> Any:
        iterator = make_iterator()
        if not is_unwatched.get() and isinstance(iterator, internals.loaders.ITERATOR):
            loader_pass = attempt(lambda: self._memory.begin_pass(loader, iterator), _TASK)
            if loader_pass is not None and (listener := pass_listener.get()) is not None:
                listener.begin(loader_pass.dataset_id, iterator)
        return iterator

    def _draw_indices(self, draw: Callable[[], Any], iterator: Any, args: Any, kwargs: Any) -> Any:
        indices = draw()
        if not is_unwatched.get():
            attempt(lambda: self._memory.remember_indices(iterator, indices), _TASK)
        return indices

    def _deliver(self, get_next: Callable[[], Any], iterator: Any, args: Any, kwargs: Any) -> Any:
        if is_unwatched.get():
            return get_next()
        # While an error is being handled, as in a `finally` that validates, it may still end the program.
        for later in list(self._postponed) if self._postponed and sys.exc_info()[1] is None else ():
            if later.thread == threading.get_ident():
                later.work = None
                self._postponed.discard(later)
        if (listener := pass_listener.get()) is not None:
            attempt(lambda: listener.draw_on(self._memory.pass_of(iterator)), _TASK)
        awaited = internals.loaders.number_awaited(iterator)
        try:
            data = get_next()
        except Exception as error:
            if not isinstance(error, StopIteration):  # a batch that cannot be collated is explained at the end
                self.on_postponing()
            raise
        attempt(lambda: self._memory.remember_batch(iterator, data, awaited), _TASK)
        return data
