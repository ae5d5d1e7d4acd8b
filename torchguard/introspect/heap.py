"""Searching the whole heap: for instances of a class, and for garbage. Only an explainer may."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import operator
import sys
from typing import Any, Iterable, Iterator, TypeVar

T = TypeVar("T")

_PIECE = 10_000  # objects
_OWN_REFERENCES = next(map(sys.getrefcount, {0: object()}.values()))  # while one in a dict is counted
_is_something = functools.partial(operator.is_not, None)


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
    """What a collection would free. A real one would run finalizers and clear weak references, so this only counts.

    An object is alive if it has more references than the heap's objects hold, or if such a one leads to it.
    """
    waiting = _by_id(gc.get_objects())
    held = collections.Counter(map(id, filter(gc.is_tracked, _referents_of(list(waiting.values())))))
    counts = map(sys.getrefcount, waiting.values())
    from_outside = map(operator.sub, counts, map(held.get, waiting, itertools.repeat(0)))
    reached: Iterable[int] = list(itertools.compress(waiting, map(_OWN_REFERENCES.__lt__, from_outside)))
    del held
    while alive := list(filter(_is_something, map(waiting.pop, reached, itertools.repeat(None)))):
        reached = map(id, _referents_of(alive))
    return list(waiting.values())


def _by_id(objects: list[Any]) -> dict[int, Any]:
    return dict(zip(map(id, objects), objects))


def _referents_of(objects: list[Any]) -> Iterator[Any]:
    pieces = (objects[start : start + _PIECE] for start in range(0, len(objects), _PIECE))
    return itertools.chain.from_iterable(itertools.starmap(gc.get_referents, pieces))
