"""Finding objects that nothing has told us of."""

from __future__ import annotations

import gc
import itertools
from typing import Iterator, TypeVar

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
