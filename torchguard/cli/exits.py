"""Calls of `sys.exit`. Python shows the status to no hook, and launchers such as Hydra turn an error into one."""

from __future__ import annotations

import builtins
import functools
import opcode
import signal
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable, NoReturn

from ..runtime import stack
from ..state.faults import attempt

_RETURNS = {opcode.opmap.get(name) for name in ("RETURN_VALUE", "RETURN_CONST")}
_TOKEN = "_torchguard_token"


class _Token:
    """It lives as long as its SystemExit, which takes no weak reference, and whose traceback must not be kept."""


class Exits:
    def __init__(self, on_call: Callable[[SystemExit], None]) -> None:
        self._on_call = on_call
        self._outermost: FrameType | None = None  # of the main thread, while the last call may end the program
        self._calls = 0

    def watch(self) -> None:
        """With plain functions, since a program may pickle `sys.exit` as the target of a process."""
        sys.exit = self._watched(sys.exit)
        if hasattr(builtins, "exit"):
            type(builtins.exit).__call__ = self._watched(type(builtins.exit).__call__)  # type: ignore[method-assign]

    def has_ended_the_program(self) -> bool:
        """Whether the last call did, and was not caught."""
        frame = self._outermost
        return frame is not None and frame.f_code.co_code[frame.f_lasti] not in _RETURNS

    def _watched(self, exit: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        @functools.wraps(exit)
        def watched(*args: Any, **kwargs: Any) -> NoReturn:
            try:
                exit(*args, **kwargs)
            except SystemExit as request:
                if threading.current_thread() is threading.main_thread():
                    attempt(functools.partial(self._note, request), "noting an exit")
                raise

        return watched

    def _note(self, request: SystemExit) -> None:
        self._calls += 1
        *_, self._outermost = stack.frames()
        vars(request)[_TOKEN] = token = _Token()
        weakref.finalize(token, self._forget_if_caught, self._calls).atexit = False
        self._on_call(request)

    def _forget_if_caught(self, call: int) -> None:
        callers = [frame for frame in stack.frames() if frame is self._outermost]
        if call == self._calls and callers:
            self._outermost = None


def is_handling_a_signal_to_stop() -> bool:
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in (signal.SIGTERM, signal.SIGINT)]
    return any(frame.f_code in handlers for frame in stack.frames())
