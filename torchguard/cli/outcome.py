"""How the process has ended, for the report file."""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any, NamedTuple

from .. import aftermath
from ..explain import notes
from ..state.faults import unless_it_fails
from . import exits

_OUTERMOST_CODE = ("<module>", "_run_module_as_main")


class Outcome(NamedTuple):
    name: str
    failure: dict[str, Any] | None = None


RUNNING, FINISHED, TERMINATED = Outcome("running"), Outcome("finished"), Outcome("terminated")


def failed_with(error: BaseException) -> Outcome:
    if isinstance(error, KeyboardInterrupt):
        return TERMINATED
    message = unless_it_fails(lambda: str(error))
    said = [str(note) for link in notes.causes_of(error) for note in notes.notes_of(link)]
    failure = {
        "type": type(error).__name__,
        "message": message if isinstance(message, str) else "",
        "note": "\n".join(said) or None,
        "samples": list(notes.samples_named_in(error)),
    }
    return Outcome("failed", failure)


def uncaught_error() -> BaseException | None:
    """The one that has ended the main thread. pytest and interactive shells also set `last_value`, and go on."""
    error = getattr(sys, "last_value", None)
    if not isinstance(error, BaseException) or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    frame = error.__traceback__.tb_frame
    return error if frame.f_back is None and frame.f_code.co_name in _OUTERMOST_CODE else None


class Outcomes:
    """It keeps words, and no error."""

    def __init__(self) -> None:
        self._exits = exits.Exits(self._note_an_exit)
        self._of_exit: Outcome | None = None
        self.of_a_kernel: Outcome | None = None  # that failed with no error to show for it
        self.of_a_signal: Outcome | None = None

    def watch_exits(self) -> None:
        self._exits.watch()

    def known(self) -> Outcome | None:
        if (error := uncaught_error()) is not None:
            return failed_with(error)
        return (self._of_exit if self._exits.has_ended_the_program() else None) or self.of_a_kernel or self.of_a_signal

    def _note_an_exit(self, request: SystemExit) -> None:
        handled = request.__context__
        if exits.is_handling_a_signal_to_stop() or isinstance(handled, KeyboardInterrupt):
            self._of_exit = TERMINATED
        elif request.code is None or (isinstance(request.code, int) and request.code == 0):
            self._of_exit = self._of_exit if self._of_exit is TERMINATED and _repeats_its_exit() else None
        elif isinstance(handled, Exception):
            aftermath.explain(handled)
            self._of_exit = failed_with(handled)
        elif self._of_exit is None or not _repeats_its_exit():
            self._of_exit = failed_with(request)


def _repeats_its_exit() -> bool:
    """multiprocessing catches a child's exit, and then exits with the same status."""
    return multiprocessing.parent_process() is not None
