"""Searching the whole heap: for instances of a class, and for garbage. Only an explainer may."""

from __future__ import annotations

import contextlib
import gc
import itertools
from typing import Any, Iterator, TypeVar

T = TypeVar("T")


def instances_of(base: type[T]) -> list[T]:
    """By their types alone, since `isinstance` would wake lazy proxies. The loop over the whole heap stays in C."""
    kinds = {id(kind) for kind in _with_subclasses(base)}
    everything = gc.get_objects()
    return list(itertools.compress(everything, map(kinds.__contains__, map(id, map(type, everything)))))


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


@contextlib.contextmanager
def collector_off() -> Iterator[None]:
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
