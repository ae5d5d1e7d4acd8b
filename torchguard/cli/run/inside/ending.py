"""What only the process itself can know of its end: the error, and whether it is leaving for a signal."""

from __future__ import annotations

import inspect
import sys
import threading
import traceback
from typing import Any

from .... import failures
from ....messages import notes
from ....messages.text import text_without_secrets, without_secrets
from ....runtime import exits, internals, stack
from ....runtime.excepthooks import uncaught_error
from ....state.internal_errors import is_a_raise_statement, unless_it_fails
from .snapshots import frames_of

_FOR_A_SIGNAL = ("KeyboardInterrupt", "SignalException", "SIGTERMException")  # Python's, torchrun's and Lightning's


def is_for_a_signal(error: BaseException | None) -> bool:
    return error is not None and type(error).__name__ in _FOR_A_SIGNAL


def being_handled() -> dict[str, Any] | None:
    """By the main thread, in an `except` or a `finally`. Only words leave here, since the error holds its frames."""
    by_thread: dict[int | None, Any] = getattr(sys, "_current_exceptions", dict)()  # from Python 3.10
    handled = by_thread.get(threading.main_thread().ident)
    error = handled[1] if type(handled) is tuple else handled  # a tuple before Python 3.12
    return in_brief(error) if isinstance(error, Exception) and not isinstance(error, StopIteration) else None


def in_brief(error: BaseException) -> dict[str, Any]:
    """For the verdict. A collective that fails in a `finally` hides the error that led there."""
    brief = _words_for(error)
    earlier = map(_words_for, list(notes.chain_of(error))[1:]) if brief["is_about_a_peer"] else ()
    return {**brief, "during": next((each for each in earlier if not each["is_about_a_peer"]), None)}


def _words_for(error: BaseException) -> dict[str, Any]:
    text = text_without_secrets(_text_of(error).strip().partition("\n")[0][:300])
    of_torch = [link for link in notes.causes_of(error) if _is_from_torch(link)]
    return {
        "text": type(error).__name__ + f": {text}" * bool(text),
        "frames": frames_of(traceback.walk_tb(error.__traceback__))[::-1],
        "is_about_a_peer": any(map(internals.collectives.is_about_a_peer, of_torch)),
        "is_about_a_worker": any(map(internals.loaders.has_lost_a_worker, of_torch)),
    }


def _text_of(error: BaseException) -> str:
    """Without running the program's code, which a handled error must not cause."""
    is_plain = all(type(each) in (str, int) for each in error.args) and not inspect.isfunction(type(error).__str__)
    return str(error) if is_plain else next((each for each in error.args if type(each) is str), "")


def _is_from_torch(error: BaseException) -> bool:
    """The program's own `raise` may use any words."""
    step = error.__traceback__
    while step is not None and step.tb_next is not None:
        step = step.tb_next
    return step is not None and (stack.is_plumbing(step.tb_frame.f_code.co_filename) or not is_a_raise_statement(step))


def in_full(error: BaseException) -> dict[str, Any]:
    """For the report file."""
    message = unless_it_fails(lambda: str(error))
    said = [str(note) for link in notes.causes_of(error) for note in notes.notes_of(link)]
    return {
        "type": type(error).__name__,
        "message": message if isinstance(message, str) else "",
        "note": "\n".join(said) or None,
        "samples": list(without_secrets(tuple(notes.samples_named_in(error)))),
    }


class Ending:
    """It keeps words, and no error. The exit status is for the watcher to learn."""

    def __init__(self, has_a_report_file: bool) -> None:
        self._has_a_report_file = has_a_report_file
        self._exits_for_a_signal = False
        self._complaint: str | None = None  # given to `sys.exit`
        self.was_told_to_stop = False
        self.of_a_kernel: dict[str, Any] | None = None  # that failed with no error to show for it

    def watch_exits(self) -> None:
        exits.exits.watch(self._note_an_exit)

    def error(self) -> BaseException | None:
        return uncaught_error() or exits.exits.error_behind_it()

    def is_for_a_signal(self, error: BaseException | None) -> bool:
        by_an_exit = self._exits_for_a_signal and exits.exits.has_ended_the_program()
        return is_for_a_signal(error) if error is not None else by_an_exit or self.was_told_to_stop

    def complaint(self) -> str | None:
        return self._complaint if self._has_a_report_file and exits.exits.has_ended_the_program() else None

    def _note_an_exit(self, request: SystemExit) -> None:
        if exits.is_handling_a_signal_to_stop() or is_for_a_signal(request.__context__):
            self._exits_for_a_signal = True
        elif not exits.is_repeated():
            self._exits_for_a_signal = False
        if isinstance(request.code, str) or not exits.is_repeated():
            self._complaint = request.code if isinstance(request.code, str) else None
        if self._has_a_report_file and not exits.is_a_success(request) and isinstance(request.__context__, Exception):
            failures.explain(request.__context__)
