"""Cutting a box of sizes into tiles. Plain arithmetic: no tensors."""

from __future__ import annotations

import itertools
from typing import Callable, Iterator, Sequence

from ..runtime.tensors import Shape

TileFits = Callable[[Shape], bool]  # must stay true when any size shrinks


def plan(sizes: Sequence[int], fits: TileFits) -> Shape:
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
