"""Signal handlers as the C library sees them."""

from __future__ import annotations

import ctypes
import sys

_SIGACTION_BYTES = 256  # the structure is only saved and put back; its first field is the handler


def action_for(number: int) -> ctypes.Array[ctypes.c_char]:
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    ctypes.CDLL(None).sigaction(number, None, action)
    return action


def handler_for(number: int) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_buffer_copy(action_for(number))


def handle_only_once(number: int) -> None:
    """The present handler gets the next signal, and the one after it has the default effect."""
    if sys.platform == "linux":
        ctypes.CDLL(None).sysv_signal(number, handler_for(number))
