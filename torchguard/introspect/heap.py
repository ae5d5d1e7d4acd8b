"""Searching the whole heap: for instances of a class, and for garbage. Only an explainer may."""

from __future__ import annotations

import array
import contextlib
import gc
import itertools
import sys
from typing import Any, Iterable, Iterator, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_PIECE = 10_000  # objects
_OWN_REFERENCES = next(map(sys.getrefcount, [object()]))  # while one in a list is counted


def instances_of(*bases: type[T]) -> list[T]:
    """By their types alone, since `isinstance` would wake lazy proxies. The loop over the whole heap stays in C."""
    kinds = {id(kind) for base in bases for kind in _with_subclasses(base)}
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
    objects = gc.get_objects()
    addresses, order = _as_a_tensor(map(id, objects)).sort()

    def places_held_by(holders: list[Any]) -> Tensor:
        held = _as_a_tensor(map(id, filter(gc.is_tracked, _referents_of(holders))))
        nearest = torch.searchsorted(addresses, held).clamp_(max=len(objects) - 1)
        return order[nearest[addresses[nearest] == held]]

    from_within = places_held_by(objects).bincount(minlength=len(objects))
    is_alive = _as_a_tensor(map(sys.getrefcount, objects)) - _OWN_REFERENCES > from_within
    reached = is_alive.nonzero().flatten()
    while len(reached):
        further = places_held_by(list(map(objects.__getitem__, reached.tolist())))
        reached = further[~is_alive[further]].unique()
        is_alive[reached] = True
    return list(map(objects.__getitem__, (~is_alive).nonzero().flatten().tolist()))


def _as_a_tensor(numbers: Iterable[int]) -> Tensor:
    """With millions of objects, dicts take several times as long."""
    packed = array.array("q", itertools.chain(numbers, [0]))  # torch takes no empty buffer
    return torch.frombuffer(packed, dtype=torch.int64)[:-1]


def _referents_of(objects: list[Any]) -> Iterator[Any]:
    pieces = (objects[start : start + _PIECE] for start in range(0, len(objects), _PIECE))
    return itertools.chain.from_iterable(itertools.starmap(gc.get_referents, pieces))
