"""Calls of `sys.exit`. Python shows the status to no hook, and launchers such as Hydra turn an error into one."""

from __future__ import annotations

import builtins
import functools
import multiprocessing
import opcode
import signal
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable, NoReturn

from ..state.internal_errors import attempt, signal_handed_to
from . import stack

_RETURNS = {opcode.opmap.get(name) for name in ("RETURN_VALUE", "RETURN_CONST")}
_TOKEN = "_torchguard_token"


class _Token:
    """It lives as long as its SystemExit, which takes no weak reference, and whose traceback must not be kept."""


class _Watched:
    """Like the function that it stands for, it does not become a method in a class, and it can be pickled."""

    def __init__(self, exit: Callable[..., NoReturn], path: str, note: Callable[[SystemExit], None]) -> None:
        functools.update_wrapper(self, exit, updated=())
        self._exit, self._note = exit, note
        self.__module__, self.__name__ = path.split(".")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        try:
            self._exit(*args, **kwargs)
        except SystemExit as request:
            if threading.current_thread() is threading.main_thread():
                attempt(functools.partial(self._note, request), "noting an exit")
            raise

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self._exit)


class Exits:
    def __init__(self) -> None:
        self._listeners: list[Callable[[SystemExit], None]] = []
        self._outermost: FrameType | None = None  # of the main thread, while the last call may end the program
        self._handled: Exception | None = None  # while that call was made, with a status that is a failure
        self._calls = 0

    def watch(self, on_call: Callable[[SystemExit], None]) -> None:
        for module, name in () if self._listeners else ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if hasattr(module, name):
                setattr(module, name, _Watched(getattr(module, name), f"{module.__name__}.{name}", self._note))
        if on_call not in self._listeners:
            self._listeners.append(on_call)

    def has_ended_the_program(self) -> bool:
        """Whether the last call did, and was not caught."""
        frame = self._outermost
        return frame is not None and frame.f_code.co_code[frame.f_lasti] not in _RETURNS

    def error_behind_it(self) -> Exception | None:
        return self._handled if self.has_ended_the_program() else None

    def _note(self, request: SystemExit) -> None:
        self._calls += 1
        *_, self._outermost = stack.frames()
        if is_a_success(request) or is_handling_a_signal_to_stop():
            self._handled = None
        elif isinstance(request.__context__, Exception):
            self._handled = request.__context__
        elif not is_repeated():
            self._handled = None
        vars(request)[_TOKEN] = token = _Token()
        weakref.finalize(token, self._forget_if_caught, self._calls).atexit = False
        for listener in self._listeners:
            listener(request)

    def _forget_if_caught(self, call: int) -> None:
        callers = [frame for frame in stack.frames() if frame is self._outermost]
        if call == self._calls and callers:
            self._outermost, self._handled = None, self._handled if is_repeated() else None


exits = Exits()


def is_a_success(request: SystemExit) -> bool:
    return request.code is None or (isinstance(request.code, int) and request.code == 0)


def is_repeated() -> bool:
    """multiprocessing catches a child's exit, and then exits with the same status."""
    return multiprocessing.parent_process() is not None


def is_handling_a_signal_to_stop() -> bool:
    frames = list(stack.frames())
    handed = [signal_handed_to(frame, interrupted) for frame, interrupted in zip(frames, frames[1:])]
    return signal.SIGTERM in handed or signal.SIGINT in handed
