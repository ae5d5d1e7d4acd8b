"""From a bad value to the sample that holds it.

While all is well, `memory` keeps the last few batches. After a failure, `in_use` and `fields` find the field that the
tensor came from, and `blame` proves a sample by its row or by the `experiments`, for which `reloading` loads it again.
"""

from __future__ import annotations

import collections
import threading
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, Sequence, Tuple

import torch
from torch.utils.data import DataLoader

from ...explain.finding import Finding
from ...explain.text import Fact
from ...runtime import device, internals, stack
from ...runtime.patching import Patches
from ...state.faults import attempt
from ...state.policy import Policy
from ..instrument import Instrument
from . import failed_fetches, loading
from .memory import BatchMemory, Field, plain_copy
from .passes import is_unwatched, pass_log

if TYPE_CHECKING:
    from .failure import Failure
    from .outsized import Outsized

Named = Tuple[Tuple[Any, ...], "list[Fact]"]

_TASK = "remembering a batch"
_MOST_FUTILE_LOADS = 3  # in a row, for one line. A correct program may provoke an error there, and catch it.

findings: ContextVar[list[Finding] | None] = ContextVar("torchguard.findings", default=None)  # for `scan`


class Samples(Instrument):
    """It stays on until `disable()`, because a loop fetches its batches between the blocks."""

    def __init__(self) -> None:
        self._memory = BatchMemory()
        self._patches = Patches()
        self._lock = threading.Lock()
        self._futile_loads: collections.Counter[stack.Site] = collections.Counter()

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
            self._futile_loads.clear()

    def explain_finding(self, finding: Finding, values: torch.Tensor | None) -> None:
        if (collected := findings.get()) is not None:
            collected.append(finding)
        if finding.samples or any(label in ("sample", "batch") for label, _ in finding.facts):
            return
        from . import failure

        frames = list(stack.frames()) if finding.origin.is_whole else []
        finding.samples, facts = self._name(lambda: failure.of_finding(finding, values), frames)
        finding.facts += facts

    def explain_error(self, error: BaseException) -> str | None:
        return failed_fetches.explain_collation(error)

    def holding(
        self, tensor: torch.Tensor, frames: Sequence[FrameType], among: torch.Tensor | None, whole_rows: bool = False
    ) -> Named:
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
            used = in_use.batches_in_use(batches, frames or stack.frames())
        if not used and batches[-1].loader_pass.iterator() is None:
            return []  # that loop has ended
        found = blame.only_the_batch(batches, used)._replace(doubt=blame.Doubt.NO_INDICES)
        if passes_since and (facts := naming.one_earlier_batch(found, batches, passes_since)):
            return facts
        facts, others = naming.in_words(found)[1], 0 if passes_since == 0 else passes - 1
        return [facts[0], *naming.earlier_batches(found, batches, others), *facts[1:]]

    def fields(self, frames: Sequence[FrameType]) -> list[Field] | None:
        """Those of the batches in use. None unless they are all known."""
        from . import in_use

        with internals.modes.unobserved():
            used = in_use.batches_in_use(self._memory.batches(), frames)
        is_known = used and all(batch.is_complete for batch in used)
        return [field for batch in used for field in batch.fields] if is_known else None

    def outsized_batch(self, frames: Sequence[FrameType]) -> Outsized | None:
        """If the batch in use is much larger than those before it."""
        batches = self._memory.batches()
        if is_unwatched.get() or not batches or device.is_capturing():
            return None
        from . import blame, in_use, outsized

        used = in_use.batches_in_use(batches, frames)
        return outsized.among(used[-1], batches) if blame.only_the_batch(batches, used).is_sure_of_batch else None

    def _name(self, describe: Callable[[], Failure | None], frames: Sequence[FrameType]) -> Named:
        """`frames` are those of the code that failed, innermost first. There are none if it has long returned."""
        is_live = bool(frames)
        fetch = internals.loaders.fetch_underway(frames)
        if is_unwatched.get() or not (fetch or self._memory.batches()):
            return (), []
        from . import blame, in_use, naming

        with internals.modes.unobserved():
            failure = describe()
            if fetch is not None:
                facts, indices = fetch[0], plain_copy(fetch[1])
                if failure is None or indices is None or loading.being_loaded(frames[::-1], facts.dataset):
                    return (), []
                return naming.in_words(blame.in_collation(failure, facts, indices), facts.dataset, indices)
            batches, site = self._memory.batches(), stack.site()
            is_capturing = is_live and device.is_capturing()  # otherwise the device may be lost, and cannot be asked
            used = [] if is_capturing else in_use.batches_in_use(batches, frames)
            if failure is None:
                return naming.in_words(blame.only_the_batch(batches, used))
            inquiry = blame.Inquiry(failure, batches, used, is_live)
            found = inquiry.blame(may_load=self._futile_loads[site] < _MOST_FUTILE_LOADS and not is_capturing)
            self._futile_loads[site] = 0 if found.culprits else self._futile_loads[site] + inquiry.has_loaded
            if found.batch is not None:
                found.batch.loader_pass.refused.add(found.batch.number)
            return naming.in_words(found)

    def _wrap_loaders(self) -> None:
        loaders, never_compiled = internals.loaders, internals.dynamo.never_compiled
        self._patches.wrap(DataLoader, "__iter__", never_compiled(self._begin))
        self._patches.wrap(loaders.ITERATOR, loaders.DRAW_INDICES, self._draw_indices)
        self._patches.wrap(loaders.ITERATOR, "__next__", never_compiled(self._deliver))
        self._patches.wrap(loaders.FETCHER, "fetch", failed_fetches.fetch)
        self._patches.wrap(loaders.WORKER_ERROR, "__init__", failed_fetches.send_error)
        self._patches.wrap(loaders.WORKER_ERROR, "reraise", failed_fetches.receive_error)

    def _begin(self, make_iterator: Callable[[], Any], loader: Any, args: Any, kwargs: Any) -> Any:
        iterator = make_iterator()
        if not is_unwatched.get() and isinstance(iterator, internals.loaders.ITERATOR):
            loader_pass = attempt(lambda: self._memory.begin_pass(loader, iterator), _TASK)
            if loader_pass is not None and (log := pass_log.get()) is not None:
                log.begin(loader_pass, iterator)
        return iterator

    def _draw_indices(self, draw: Callable[[], Any], iterator: Any, args: Any, kwargs: Any) -> Any:
        indices = draw()
        if not is_unwatched.get():
            attempt(lambda: self._memory.remember_indices(iterator, indices), _TASK)
        return indices

    def _deliver(self, get_next: Callable[[], Any], iterator: Any, args: Any, kwargs: Any) -> Any:
        if is_unwatched.get():
            return get_next()
        if (log := pass_log.get()) is not None:
            attempt(lambda: log.draw_on(self._memory.pass_of(iterator)), _TASK)
        awaited = internals.loaders.number_awaited(iterator)
        data = get_next()
        attempt(lambda: self._memory.remember_batch(iterator, data, awaited), _TASK)
        return data
