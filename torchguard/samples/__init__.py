"""From a bad value to the sample that holds it. The other features build on this one.

While all is well, `batches` keeps the last few. At a failure, `in_use` and `fields` find the field that the tensor came
from, and `blame` reads the sample off its row. If the error ends the program, `search` goes on with the `experiments`,
for which `reloading` loads samples again. `other_errors` names the batch behind an error that is not the guard's.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, Sequence

import torch
from torch.utils.data import DataLoader, get_worker_info

from .. import failures
from ..errors import GuardError
from ..features import Feature
from ..introspect.source import Place
from ..messages import notes
from ..messages.finding import Finding
from ..messages.notes import SampleInfo
from ..messages.text import Fact
from ..runtime import device, internals, stack
from ..runtime.internals.loaders import LoaderFacts
from ..runtime.patching import Patches
from ..state.internal_errors import attempt
from ..state.policy import Policy
from . import failed_fetches
from .batches import Batch, BatchMemory, Field, plain_copy
from .indices import being_loaded
from .passes import is_unwatched, pass_listener
from .postponed import Postponements, note_for

if TYPE_CHECKING:
    from ..introspect.failed_call import FailedCall
    from .blame import Blame
    from .failing_tensor import FailingTensor
    from .outsized import Outsized
    from .reloading import Loads

_TASK = "remembering a batch"

findings: ContextVar[list[Finding] | None] = ContextVar("torchguard.findings", default=None)  # for `scan`


class Samples(Feature):
    """It stays on until `disable()`, because a loop fetches its batches between the blocks."""

    def __init__(self) -> None:
        self.memory = BatchMemory()
        self._patches = Patches()
        self._lock = threading.Lock()
        self.postponed = Postponements()

    def start(self, settings: Policy) -> None:
        if self._patches:  # every block comes here, and a forked child must not inherit the lock held
            return
        with self._lock:
            if not self._patches:
                attempt(self._wrap_loaders, "watching DataLoaders")

    def release(self) -> None:
        with self._lock:
            self._patches.undo()
            self.memory.forget()

    def explain_finding(self, finding: Finding, values: torch.Tensor | None) -> None:
        if (collected := findings.get()) is not None:
            collected.append(finding)
        if finding.sample_info is not None and finding.sample_info.facts:
            return
        from . import failing_tensor

        frames = list(stack.frames()) if finding.call_site.is_whole else []
        info = self._name(lambda: failing_tensor.of_finding(finding, values), frames)
        earlier = finding.sample_info or SampleInfo()
        finding.sample_info = dataclasses.replace(info, load_again=earlier.load_again or info.load_again)
        finding.facts += info.facts
        finding.classes = info.classes

    def explain_error(self, error: BaseException) -> str | None:
        if (collation := failed_fetches.collation_behind(error)) and get_worker_info() is None:
            from . import collating

            return collating.without_loading(collation, error)
        batches = self.memory.batches()
        if (
            is_unwatched.get()
            or not batches
            or device.is_capturing()
            or any(map(_has_its_own_note, notes.causes_of(error)))
        ):
            return None
        from ..introspect import failed_call
        from . import other_errors

        *_, failure = notes.causes_of(error)
        with device.waits_allowed(), failed_call.examining(failure, error) as call:
            is_loading = internals.loaders.fetch_in(call.frames) or internals.loaders.iterator_in(call.frames)
            return None if is_loading else other_errors.about(error, call, batches, self.postponed)

    def explain_ending(self, error: BaseException) -> str | None:
        """A note for an error that has ended the program or the cell. Only this loads samples again."""
        from . import collating

        if (collation := failed_fetches.collation_behind(error)) and (verdict := collating.about(collation, error)):
            notes.attach(error, SampleInfo(verdict.samples))
            notes.withdraw(error, collating.HEADLINE)
            return verdict.text
        for link in notes.causes_of(error):
            known = notes.sample_info(link)
            found = known.load_again() if known is not None and known.load_again else None
            if known is not None and found is not None and found.facts[:1] != known.facts[:1]:
                notes.attach(link, found)
                return note_for(found)
        return None

    def holding(
        self, tensor: torch.Tensor, frames: Sequence[FrameType], among: torch.Tensor | None, whole_rows: bool = False
    ) -> SampleInfo:
        """The samples that put NaN or inf into the tensor, at the places that `among` marks.

        With `whole_rows`, those that fill the marked rows, whatever their values. No mask marks every place.
        """
        from . import failing_tensor

        return self._name(lambda: failing_tensor.of_tensor(tensor, among, whole_rows), frames)

    def the_batch(self, frames: Sequence[FrameType] | None, passes: int, passes_since: int | None) -> list[Fact]:
        """The gradients may come from several backward passes, and it may be known how many followed the bad one."""
        batches = self.memory.batches()
        if is_unwatched.get() or not batches:
            return []
        from . import blame, in_use, naming

        with internals.modes.unobserved():
            frames = frames or list(stack.frames())
            used = in_use.Variables(batches, frames).batches_in_use()
            used = in_use.still_in_use(used, batches, map(Place.of, frames))
        if not used and batches[-1].loader_pass.may_have_ended:
            return []
        found = blame.only_the_batch(batches, used)._replace(doubt=blame.Doubt.NO_INDICES)
        if passes_since and (earlier := naming.one_earlier_batch(found, batches, passes_since)):
            return earlier
        facts, others = naming.in_words(found).facts, 0 if passes_since == 0 else passes - 1
        return [facts[0], *naming.earlier_batches(found, batches, others), *facts[1:]]

    def fields(self, frames: Sequence[FrameType]) -> list[Field] | None:
        """Those of the batches in use. None unless they are all known."""
        from . import in_use

        with internals.modes.unobserved():
            used = in_use.Variables(self.memory.batches(), frames).batches_in_use()
        is_known = used and all(batch.is_complete for batch in used)
        return [field for batch in used for field in batch.fields] if is_known else None

    def outsized_batch(self, call: FailedCall) -> Outsized | None:
        """If the batch in use is much larger than the others."""
        batches = self.memory.batches()
        if is_unwatched.get() or not batches or device.is_capturing():
            return None
        from . import blame, in_use, outsized

        variables = in_use.Variables(batches, call.unchanged_frames)
        used = in_use.still_in_use(variables.batches_in_use(), batches, call.places)
        if not blame.only_the_batch(batches, used).is_sure_of_batch:
            return None
        found = outsized.among(used[-1], variables.with_masks(used[-1]), batches)
        if found is None or (load := found.load_again) is None:
            return found
        later = self.postponed.for_batches(
            used[-1:], lambda loads, facts_of: (facts := facts_of(used[-1])) and load(loads, facts)
        )
        return found._replace(info=SampleInfo(load_again=later))

    def _name(self, describe: Callable[[], FailingTensor | None], frames: Sequence[FrameType]) -> SampleInfo:
        """`frames` are those of the code that failed, innermost first. There are none if it has long returned."""
        batches, fetch = self.memory.batches(), internals.loaders.fetch_underway(frames)
        is_in_a_stream = fetch is None and internals.loaders.fetch_in(frames) is not None  # its batch is not made yet
        if is_unwatched.get() or is_in_a_stream or not (fetch or batches):
            return SampleInfo()
        from . import blame, naming

        with internals.modes.unobserved():
            failing = describe()
            if fetch is None:
                return self._in_a_batch(failing, batches, frames)
            facts, indices = fetch[0], plain_copy(fetch[1])
            if failing is None or indices is None or being_loaded(frames[::-1], facts.dataset):
                return SampleInfo()
            later = self.postponed.for_collation(facts, failing.bad, indices)
            return dataclasses.replace(naming.in_words(blame.Blame(None), facts, indices), load_again=later)

    def _in_a_batch(
        self, failing: FailingTensor | None, batches: list[Batch], frames: Sequence[FrameType]
    ) -> SampleInfo:
        from . import blame, in_use, naming
        from .search import SampleSearch

        is_live = bool(frames)  # otherwise the device may be lost, and cannot be asked
        variables = in_use.Variables(batches, () if is_live and device.is_capturing() else frames)
        used = variables.batches_in_use()
        sample_search = None if failing is None else SampleSearch(failing, batches, used, is_live)
        found = sample_search.at_once(variables.fields_of) if sample_search else blame.only_the_batch(batches, used)
        is_left_over = self._is_left_over(found, used, frames)
        if found.batch is not None and not is_left_over:
            found.batch.loader_pass.refused.add(found.batch.number)
        info = SampleInfo() if is_left_over else naming.in_words(found)
        if failing is None or sample_search is None or found.culprits or found.doubt is blame.Doubt.PADDING:
            return info
        again = SampleSearch(failing.copied(), batches, used, is_live)

        def load_again(loads: Loads, facts_of: Callable[[Batch], LoaderFacts | None]) -> SampleInfo | None:
            proven = again.by_loading(loads, facts_of)
            if proven is None or (is_left_over and not proven.culprits):
                return None
            return naming.in_words(proven, facts_of(proven.batch) if proven.batch else None)

        return dataclasses.replace(info, load_again=self.postponed.for_batches(sample_search.suspects, load_again))

    def _is_left_over(self, found: Blame, used: list[Batch], frames: Sequence[FrameType]) -> bool:
        """Whether its loop has finished, and nothing ties it to the failure."""
        from . import in_use

        if found.culprits or found.match is not None or found.batch is None:
            return False
        if not frames:  # the error may since have left the loop
            return found.batch.loader_pass.is_exhausted
        at_work = in_use.still_in_use(used, self.memory.batches(), map(Place.of, frames))
        return found.batch.loader_pass.may_have_ended and found.batch not in at_work

    def _wrap_loaders(self) -> None:
        loaders, never_compiled = internals.loaders, internals.dynamo.never_compiled
        receive_error = functools.partial(failed_fetches.receive_error, self.postponed.for_collation)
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
            loader_pass = attempt(lambda: self.memory.begin_pass(loader, iterator), _TASK)
            if loader_pass is not None and (listener := pass_listener.get()) is not None:
                listener.begin(loader_pass.dataset_id, iterator)
        return iterator

    def _draw_indices(self, draw: Callable[[], Any], iterator: Any, args: Any, kwargs: Any) -> Any:
        indices = draw()
        if not is_unwatched.get():
            attempt(lambda: self.memory.remember_indices(iterator, indices), _TASK)
        return indices

    def _deliver(self, get_next: Callable[[], Any], iterator: Any, args: Any, kwargs: Any) -> Any:
        if is_unwatched.get():
            return get_next()
        self.postponed.drop_this_threads()
        if (listener := pass_listener.get()) is not None:
            attempt(lambda: listener.draw_on(self.memory.pass_of(iterator)), _TASK)
        awaited = internals.loaders.number_awaited(iterator)
        try:
            data = get_next()
        except StopIteration:
            attempt(lambda: self.memory.end_pass(iterator), _TASK)
            raise
        except Exception:
            failures.listen_for_exit()  # a batch that cannot be collated is explained at the end
            raise
        attempt(lambda: self.memory.remember_batch(iterator, data, awaited), _TASK)
        return data


def _has_its_own_note(error: BaseException) -> bool:
    """Or is a GPU's, which may belong to an earlier batch."""
    is_the_gpus = device.is_kernel_failure(error) or device.is_out_of_memory(error)
    return isinstance(error, GuardError) or is_the_gpus or notes.sample_info(error) is not None


feature = Samples()
