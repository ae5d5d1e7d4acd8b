"""Errors in torchguard's own code. They may neither break the user's call nor pass in silence."""

from __future__ import annotations

import opcode
import signal
from types import FrameType, TracebackType
from typing import Callable, Iterator, TypeVar

from ..frames import variables_of
from . import policy
from .log import tell_once

T = TypeVar("T")

seen: set[str] = set()  # the tasks that failed; the test suite insists that this stays empty


def is_interruption(error: BaseException) -> bool:
    """Whether the program sent this into our code, from a signal handler or another thread. It can be of any type."""
    steps = list(_steps_of(error.__traceback__))
    # Some Pythons leave an IndexError of torch's bare if its text is not UTF-8.
    is_bare = not error.args and not isinstance(error, (MemoryError, AssertionError, StopIteration, IndexError))
    if is_bare and not (steps and is_a_raise_statement(steps[-1])):
        return True  # one thread can raise only a bare class in another
    if all(str(step.tb_frame.f_globals.get("__name__")).startswith("torchguard.") for step in steps[1:]):
        return False
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    frames = [step.tb_frame for step in steps]
    return any(
        frame.f_code in handlers or signal_handed_to(frame, interrupted)
        for interrupted, frame in zip(frames, frames[1:])
    )


def _steps_of(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def is_a_raise_statement(step: TracebackType) -> bool:
    return step.tb_frame.f_code.co_code[step.tb_lasti] == opcode.opmap["RAISE_VARARGS"]


def signal_handed_to(frame: FrameType, interrupted: FrameType) -> int | None:
    """A handler is called with a signal's number and the frame that it interrupts. It may since have been removed."""
    variables = list(variables_of(frame).values())
    values = [item for value in variables for item in (value if type(value) is tuple else [value])]
    handed = (number for number, value in zip(values, values[1:]) if value is interrupted and type(number) is int)
    return next(handed, None)


def absorb(error: Exception, task: str) -> None:
    """Call this from every `except` that does not raise again. It raises what is not ours to catch."""
    if is_interruption(error):
        raise error
    seen.add(task)
    policy.enclosing().count_unchecked(f"a fault in torchguard while {task}")
    tell_once(f"torchguard failed while {task}, and went on without that. Please report this.", error)


def attempt(step: Callable[[], T], task: str = "explaining an error") -> T | None:
    """The step's result, or None after an internal error."""
    try:
        return step()
    except Exception as error:
        absorb(error, task)
        return None


def unless_it_fails(step: Callable[[], T]) -> T | Exception:
    """For a step that is expected to fail at times, through no fault of ours."""
    try:
        return step()
    except Exception as error:
        if is_interruption(error):
            raise
        return error.with_traceback(None)
