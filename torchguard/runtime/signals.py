"""Signal handlers as the C library sees them, and a callback at `abort()`."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import sys
from typing import Any, Callable

_SIGACTION_BYTES = 256  # the structure is only saved and put back; its first field is the handler


def action_for(number: int) -> ctypes.Array[ctypes.c_char]:
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    ctypes.CDLL(None).sigaction(number, None, action)
    return action


def handler_for(number: int) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_buffer_copy(action_for(number))


def set_action(number: int, action: ctypes.Array[ctypes.c_char]) -> None:
    ctypes.CDLL(None).sigaction(number, action, None)


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)
_handler: Any = None
_previous: Any = None


def listen_for_abort(last_words: Callable[[], None]) -> None:
    """NCCL's watchdog aborts from a thread of its own, where no Python handler can run."""
    global _handler, _previous
    if sys.platform != "linux":
        return
    libc, process = ctypes.PyDLL(None), os.getpid()  # it keeps the GIL, so that the program does not go on meanwhile

    def on_abort(number: int) -> None:
        try:
            last_words()
        finally:
            libc.sigaction(number, _previous, None)
            getattr(libc, "raise")(number)  # for faulthandler, or whoever was there before

    _handler = _HANDLER(on_abort)
    _previous = action_for(signal.SIGABRT)
    # It resets itself on entry, so a second abort ends the process even if this one never gets the GIL.
    libc.sysv_signal(signal.SIGABRT, _handler)
    os.register_at_fork(after_in_child=lambda: stop_listening_for_abort() if os.getpid() != process else None)


def stop_listening_for_abort() -> None:
    """A handler written in Python must be gone before the interpreter is."""
    if _handler is None:
        return
    was_enabled_later = not _is_listening() and faulthandler.is_enabled()
    if was_enabled_later:  # it would hand the signal on to us
        faulthandler.disable()
    if _is_listening():
        ctypes.CDLL(None).sigaction(signal.SIGABRT, _previous, None)
    if was_enabled_later and sys.__stderr__ and not sys.__stderr__.closed:
        faulthandler.enable(sys.__stderr__)


def _is_listening() -> bool:
    return handler_for(signal.SIGABRT).value == ctypes.cast(_handler, ctypes.c_void_p).value
