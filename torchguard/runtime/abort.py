"""Last words before `abort()`. NCCL's watchdog aborts from a thread of its own, where no Python handler can run."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import sys
from typing import Any, Callable

from . import signals

_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)
_handler: Any = None
_previous: Any = None


def listen(last_words: Callable[[], None]) -> None:
    global _handler, _previous
    if sys.platform != "linux":
        return
    libc, process = ctypes.CDLL(None), os.getpid()

    def on_abort(number: int) -> None:
        try:
            last_words()
        finally:
            libc.sigaction(number, _previous, None)
            getattr(libc, "raise")(number)  # for faulthandler, or whoever was there before

    _handler = _HANDLER(on_abort)
    _previous = signals.action_for(signal.SIGABRT)
    # It resets itself on entry, so a second abort ends the process even if this one never gets the GIL.
    libc.sysv_signal(signal.SIGABRT, _handler)
    os.register_at_fork(after_in_child=lambda: stop_listening() if os.getpid() != process else None)


def stop_listening() -> None:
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
    return signals.handler_for(signal.SIGABRT).value == ctypes.cast(_handler, ctypes.c_void_p).value
