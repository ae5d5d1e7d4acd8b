"""Ends the traceback of the guard's errors at the program's own line, where a debugger should open."""

from __future__ import annotations

import sys
from typing import Any

from ..errors import GuardError
from ..frames import hide_from_pytest
from ..runtime import stack
from ..runtime.excepthooks import excepthooks


def trim(error: BaseException | None) -> None:
    """Cut off the last frames, which are torch's and ours."""
    traceback, last_of_the_programs = error.__traceback__ if isinstance(error, GuardError) else None, None
    while traceback is not None:
        if not stack.is_plumbing(traceback.tb_frame.f_code.co_filename):
            last_of_the_programs = traceback
        traceback = traceback.tb_next
    if last_of_the_programs is not None:
        last_of_the_programs.tb_next = None


def prepare_to_raise() -> None:
    """Python adds each frame as the error passes through it, so they can only be marked now, and cut later."""
    excepthooks.renew()
    frame = sys._getframe(1)
    while frame.f_back is not None and stack.is_plumbing(frame.f_code.co_filename):
        if stack.is_own(frame.f_code.co_filename):  # reading its variables would tie the error into a cycle
            frame.f_globals["__tracebackhide__"] = _is_the_guards  # for pytest
        elif stack.is_torchs(frame.f_code.co_filename) and frame.f_code.co_name != "<module>":
            hide_from_pytest(frame)
        frame = frame.f_back


def _is_the_guards(caught: Any) -> bool:
    return caught is not None and isinstance(caught.value, GuardError)
