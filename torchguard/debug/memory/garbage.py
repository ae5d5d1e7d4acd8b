"""What the garbage collector would free."""

from __future__ import annotations

import contextlib
import gc
from typing import Any, Iterator


@contextlib.contextmanager
def left_alone() -> Iterator[None]:
    """A collection in the middle of the count would free what is being counted."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def unreachable_objects() -> list[Any]:
    """They are found and not freed, since whether to free memory is the program's decision."""
    flags, known = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        gc.collect()
    finally:
        gc.set_debug(flags)
    found = gc.garbage[known:]
    if not flags & gc.DEBUG_SAVEALL:
        del gc.garbage[known:]
    return found
