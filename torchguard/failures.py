"""After a failure: the one place that learns that an error is shown or leaves a block, or that the program is ending.

The error keeps its type, `args` and text, which libraries match on. What the explainers know becomes its notes.
"""

from __future__ import annotations

import atexit
import functools
import multiprocessing.util
import sys
import threading
import time
import traceback
from typing import Callable, Optional

from . import features
from .checks.postmortem import postmortem
from .errors import GuardError
from .introspect import heap
from .messages import kernel_errors, notes, tracebacks
from .runtime.excepthooks import excepthooks, uncaught_error
from .runtime.exits import exits
from .state import policy
from .state.internal_errors import attempt

Explainer = Callable[[BaseException], Optional[str]]

_LOADING = "loading samples again"
_SECONDS_FOR_A_LINE = 0.25  # on all the errors from there that the program may go on from
_ALWAYS_AT_A_BLOCK = 20  # as for a search for the batch size that fits
_MOST_LINES = 10_000
_MOST_IN_A_GROUP = 15  # as many as Python shows

_spent: dict[int, tuple[int, float]] = {}  # errors and seconds, by the hash of an error's type and traceback


class Observer:
    """It hears of a failure, as the report file does."""

    def before_explaining(self, error: BaseException) -> None:
        """An uncaught error, in any thread or in a notebook."""

    def saw_uncaught(self, error: BaseException) -> None:
        """The same, once the explainers have spoken."""

    def saw_abort(self) -> None:
        """The process is about to die of it."""

    def saw_unraised(self, error: BaseException) -> None:
        """A kernel's failure that came to light only at an abort or at exit."""

    def saw_sigterm(self) -> None:
        """A framework is ending the run for it."""


observers: list[Observer] = []


def listen() -> None:
    excepthooks.listen(_FailureHandler())


def listen_for_exit() -> None:
    """For a feature that has something to say if the program exits while it handles an error."""
    exits.watch(_finish_at_exit)


def stop_listening() -> None:
    excepthooks.stop_listening()


def explain(error: BaseException) -> None:
    """In full, for an error that nobody has caught."""
    if not isinstance(error, Exception):
        return
    with heap.collector_off():  # garbage is evidence, and even an import may start a collection
        tracebacks.trim(error)
        _add_notes(error)


def explain_at_a_block(error: BaseException) -> None:
    """Once the block is left, the guard may be off when the error is shown."""
    if isinstance(error, Exception):
        tracebacks.trim(error)
        _explain_within_budget(error, _ALWAYS_AT_A_BLOCK)


def _add_notes(error: BaseException) -> None:
    of_features = [_once(feature) for feature in features.loaded]
    # The general advice comes last, since it speaks only if no other has.
    _ask_each([postmortem.explain_error, *of_features, kernel_errors.general_advice], error)
    for member in notes.members_of(error)[:_MOST_IN_A_GROUP]:
        _add_notes(member)


def _once(feature: features.Feature) -> Explainer:
    """A note on the program's state would read differently each time that it was written."""

    def explain_error(error: BaseException) -> str | None:
        subject = type(feature).__name__
        text = None if notes.has_said(error, subject) else feature.explain_error(error)
        if text:
            notes.mark_as_said(error, subject)
        return text

    return explain_error


def _explain_within_budget(error: BaseException, always: int = 1) -> None:
    """A loop may fail in the same way for ever. The first few errors are explained however long that takes."""
    lines = hash((type(error), *((id(frame.f_code), line) for frame, line in traceback.walk_tb(error.__traceback__))))
    (count, seconds), start = _spent.get(lines, (0, 0.0)), time.monotonic()
    if count < always or seconds < _SECONDS_FOR_A_LINE:
        if len(_spent) >= _MOST_LINES:
            forget()
        with heap.collector_off():
            _add_notes(error)
        _spent[lines] = count + 1, seconds + time.monotonic() - start


def forget() -> None:
    _spent.clear()


def load_again(error: BaseException) -> list[str]:
    """The new notes. Only for an error that has ended the program or the cell, since this runs the program's code."""
    known = notes.own_notes(error)
    if isinstance(error, Exception) and not notes.has_said(error, _LOADING):
        notes.mark_as_said(error, _LOADING)
        _ask_each([feature.explain_ending for feature in features.loaded], error)
    return [note for note in notes.own_notes(error) if note not in known]


def finish() -> None:
    """At exit. The program may have printed the error itself, as Hydra does, or have had other threads to wait for."""
    error = uncaught_error() or exits.error_behind_it()
    if error is not None:
        for note in load_again(error):
            _say(note)


def _finish_at_exit(*_: object) -> None:
    """Ahead of what the program has registered so far, which may close its files."""
    atexit.unregister(finish)
    atexit.register(finish)
    if multiprocessing.parent_process() is not None:  # a forked child runs only these
        multiprocessing.util.Finalize(None, finish, exitpriority=100)


def _has_other_threads() -> bool:
    return any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate())


def _ask_each(explainers: list[Explainer], error: BaseException) -> None:
    with policy.own_work():
        for explainer in explainers:
            attempt(functools.partial(_ask, explainer, error))


def _ask(explainer: Explainer, error: BaseException) -> None:
    text = explainer(error)
    if text and not any(text in said for said in _texts_of(error)):
        notes.add_note(error, notes.PREFIX + text)


def _texts_of(error: BaseException) -> list[str]:
    """What we have already said in this error, or in one behind it."""
    links = list(notes.chain_of(error))
    return [
        *(str(link) for link in links if isinstance(link, GuardError)),
        *(note for link in links for note in notes.own_notes(link)),
    ]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _FailureHandler:
    def __init__(self) -> None:
        self._of_loading: list[str] = []  # the note, until it is known to have been printed

    def before_cleanup(self, error: BaseException) -> None:
        with heap.collector_off():
            _ask_each([_once(feature) for feature in features.loaded if feature.reads_live_state], error)
        if type(error).__name__ == "SIGTERMException":  # Lightning's, with which the process exits with status 0
            for observer in observers:
                observer.saw_sigterm()

    def before_formatting(self, error: BaseException) -> list[str]:
        if policy.current() is not None and error.__traceback__ is not None:
            attempt(functools.partial(_explain_within_budget, error))
        return notes.own_notes(error)

    def before_traceback(self, error: BaseException, has_ended: bool) -> None:
        for observer in observers:
            attempt(functools.partial(observer.before_explaining, error), "writing the report")
        explain(error)
        if has_ended and error is uncaught_error() and _has_other_threads():
            _finish_at_exit()
        elif has_ended:
            self._of_loading = load_again(error)
        for observer in observers:
            attempt(functools.partial(observer.saw_uncaught, error), "writing the report")

    def after_traceback(self, error: BaseException, had_notes: bool) -> None:
        links = list(notes.chain_of(error))
        of_loading, self._of_loading = self._of_loading, []
        if sys.version_info < (3, 11):  # no traceback has notes there
            for note in (note for link in links for note in notes.own_notes(link)):
                _say(note)
        elif not had_notes:  # the program's own hook may have left them out
            for note in of_loading:
                _say(note)
            postmortem.mark_as_shown(str(link) for link in links if isinstance(link, GuardError))
            return _say_what_was_never_shown()
        postmortem.mark_as_shown(_texts_of(error))

    def at_abort(self) -> None:
        for observer in observers:
            attempt(observer.saw_abort, "writing the report")
        with policy.own_work():
            attempt(postmortem.examine_at_abort)
        _say_the_last_words()

    def at_exit(self) -> None:
        with policy.own_work():
            attempt(postmortem.examine_at_exit)
        _say_the_last_words()


def _say_the_last_words() -> None:
    error = postmortem.known_failure()
    _say_what_was_never_shown()
    if error is not None:
        for observer in observers:
            attempt(functools.partial(observer.saw_unraised, error), "writing the report")


def _say_what_was_never_shown() -> None:
    for text in postmortem.take_unshown():
        _say(f"torchguard.KernelError: {text}")
