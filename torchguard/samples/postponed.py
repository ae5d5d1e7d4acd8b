"""Loading samples again is put off until its error has ended the program, and dropped if the program goes on."""

from __future__ import annotations

import atexit
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any, Callable, Sequence

from .. import failures
from ..messages import notes
from ..messages.notes import SampleInfo
from ..messages.text import compose
from ..runtime import stack
from ..runtime.exits import exits
from ..runtime.internals.loaders import LoaderFacts
from ..state.internal_errors import attempt
from .batches import Batch

if TYPE_CHECKING:
    from .failing_tensor import BadValues
    from .reloading import Loads

_LOADED_AGAIN = "the batch's samples were loaded again, to find the one behind this error"


def note_for(found: SampleInfo) -> str:
    return compose(_LOADED_AGAIN, found.facts)


class Postponed:
    """Only its error holds it."""

    def __init__(self, work: Callable[[], SampleInfo | None]) -> None:
        self.work: Callable[[], SampleInfo | None] | None = work
        self.thread = threading.get_ident()
        self._files = {site.file for site in stack.sites() if not stack.is_installed(site.file)}
        self.refused_in_collation: tuple[BadValues, Any] | None = None  # with the indices, for a worker to send

    def __call__(self) -> SampleInfo | None:
        work, self.work = self.work, None
        return work() if work else None

    def __del__(self) -> None:
        """No hook sees a `raise SystemExit`. But then the error that it was handling lives until no frame is left."""
        if self.work and sys._getframe().f_back is None and not sys.is_finalizing():
            is_main = threading.get_ident() == threading.main_thread().ident
            if is_main and not exits.has_ended_the_program():
                atexit.register(_print_what_is_found, self.work, self._files)


def _print_what_is_found(load_again: Callable[[], SampleInfo | None], files: set[str]) -> None:
    from ..introspect.source import raises_only_failing_exits

    found = attempt(load_again) if raises_only_failing_exits(files) else None  # no hook sees the status either
    if found is not None and found.samples:
        print(notes.PREFIX + note_for(found), file=sys.stderr)


class Postponements:
    def __init__(self) -> None:
        self._open: weakref.WeakSet[Postponed] = weakref.WeakSet()

    def for_batches(self, suspects: Sequence[Batch], work: Callable[[Loads, Any], SampleInfo | None]) -> Postponed:
        """`work` is given the means to load, and a function that gives the loader of a batch."""
        passes = {batch.loader_pass for batch in suspects if batch.loader_pass.can_load_here()}
        # A loader that is in no variable goes as the error leaves its loop, and takes its dataset with it.
        held = {each: each.facts() for each in passes if each.loader() is None}

        def facts_of(batch: Batch) -> LoaderFacts | None:
            return (held.get(batch.loader_pass) or batch.loader_pass.facts()) if batch.loader_pass in passes else None

        return self._keep(lambda: list(map(facts_of, suspects)), lambda loads: work(loads, facts_of))

    def for_collation(self, facts: LoaderFacts, bad: BadValues, indices: Any) -> Postponed:
        from . import naming, search

        def work(loads: Loads) -> SampleInfo:
            return naming.in_words(search.in_collation(bad, facts, indices, loads), facts, indices)

        later = self._keep(lambda: [facts], work)
        later.refused_in_collation = bad, indices
        return later

    def drop_this_threads(self) -> None:
        """As it fetches another batch. An error that is being handled, as in a `finally`, may still end the program."""
        for later in list(self._open) if self._open and sys.exc_info()[1] is None else ():
            if later.thread == threading.get_ident():
                later.work = None
                self._open.discard(later)

    def _keep(self, owners: Callable[[], Any], work: Callable[[Loads], SampleInfo | None]) -> Postponed:
        from .reloading import in_bounded_time

        later = Postponed(lambda: in_bounded_time(owners(), work))
        self._open.add(later)
        failures.listen_for_exit()
        return later
