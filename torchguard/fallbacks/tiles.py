"""Cutting a box of sizes into tiles. Plain arithmetic: no tensors."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Callable, Iterable, Iterator, Sequence, Tuple

Shape = Tuple[int, ...]
Fits = Callable[[Shape], bool]  # must stay true when any size shrinks


def product(sizes: Iterable[int]) -> int:
    return functools.reduce(operator.mul, sizes, 1)


def broadcast(*shapes: Sequence[int]) -> Shape | None:
    """The shape that all of them broadcast to, or None if there is none."""
    result = []
    for sizes in itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        distinct = set(sizes) - {1}
        if len(distinct) > 1:
            return None
        result.append(distinct.pop() if distinct else 1)
    return tuple(reversed(result))


def plan(sizes: Sequence[int], fits: Fits) -> Shape:
    """A large tile that fits, grown from the innermost dimension outwards. All ones if nothing fits."""
    tile = [1] * len(sizes)
    for dim, size in reversed(list(enumerate(sizes))):
        low, high = 1, size
        while low < high:
            tile[dim] = (low + high + 1) // 2
            low, high = (tile[dim], high) if fits(tuple(tile)) else (low, tile[dim] - 1)
        pieces = -(-size // low)
        tile[dim] = -(-size // pieces)  # even pieces: the same count, with a lower peak
    return tuple(tile)


def tiles(sizes: Sequence[int], tile: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Index tuples that cover the box exactly once."""
    cuts = [[slice(at, min(at + step, size)) for at in range(0, size, step)] for size, step in zip(sizes, tile)]
    return itertools.product(*cuts)
