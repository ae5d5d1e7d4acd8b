"""How the process has ended, for the report file."""

from __future__ import annotations

from typing import Any, NamedTuple

from ... import failures
from ...messages import notes
from ...messages.text import without_secrets
from ...runtime import exits
from ...runtime.excepthooks import uncaught_error
from ...state.internal_errors import unless_it_fails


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
        "samples": list(without_secrets(tuple(notes.samples_named_in(error)))),
    }
    return Outcome("failed", failure)


class Outcomes:
    """It keeps words, and no error."""

    def __init__(self) -> None:
        self._of_exit: Outcome | None = None
        self.of_a_kernel: Outcome | None = None  # that failed with no error to show for it
        self.of_a_signal: Outcome | None = None

    def watch_exits(self) -> None:
        exits.exits.watch(self._note_an_exit)

    def known(self) -> Outcome | None:
        if (error := uncaught_error() or exits.exits.error_behind_it()) is not None:
            return failed_with(error)
        return (self._of_exit if exits.exits.has_ended_the_program() else None) or self.of_a_kernel or self.of_a_signal

    def _note_an_exit(self, request: SystemExit) -> None:
        handled = request.__context__
        if exits.is_handling_a_signal_to_stop() or isinstance(handled, KeyboardInterrupt):
            self._of_exit = TERMINATED
        elif exits.is_a_success(request):
            self._of_exit = self._of_exit if self._of_exit is TERMINATED and exits.is_repeated() else None
        elif isinstance(handled, Exception):
            failures.explain(handled)
        elif self._of_exit is None or not exits.is_repeated():
            self._of_exit = failed_with(request)
