"""Putting random generators back as they were, after the guard has run some of the program's code."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import random
import sys
from types import FrameType, FunctionType, ModuleType
from typing import Any, Callable, Iterable, Iterator

import torch

from ..state.faults import unless_it_fails
from . import stack

Restore = Callable[[], Any]

_MOST_VISITS = 20_000
_MOST_ITEMS = 500  # of one container


@contextlib.contextmanager
def preserved(*owners: Any) -> Iterator[None]:
    """The global generators of Python, numpy and torch, and those that the owners lead to."""
    generators = [*_global_generators(), *_objects_near(owners)]
    # The generator of a GPU that is lost has no state to read.
    restores = [unless_it_fails(functools.partial(_saved, generator)) for generator in generators]
    try:
        yield
    finally:
        for restore in filter(callable, restores):
            restore()


def _global_generators() -> list[Any]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    numpys = [sys.modules["numpy"].random.get_state.__self__] if "numpy" in sys.modules else []
    return [random.getstate.__self__, torch.default_generator, *on_gpus, *numpys]  # type: ignore[attr-defined]


def _saved(value: Any) -> Restore | None:
    kind, numpys = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    if kind is torch.Generator or (numpys and issubclass(kind, numpys.RandomState)):
        return functools.partial(value.set_state, value.get_state())
    if numpys and issubclass(kind, numpys.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _objects_near(owners: Iterable[Any]) -> list[Any]:
    waiting = collections.deque(owners)
    found: dict[int, Any] = {}
    while waiting and len(found) < _MOST_VISITS:
        value = waiting.popleft()
        if id(value) not in found:
            found[id(value)] = value
            waiting.extend(_held_by(value))
    return list(found.values())


def _held_by(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, (ModuleType, FrameType, torch.Tensor)):
        return ()
    if kind is list or kind is tuple or kind is dict:
        return list(itertools.islice(value.values() if kind is dict else value, _MOST_ITEMS))
    if kind is FunctionType:
        is_the_users = stack.roles[value.__code__.co_filename] == stack.USER
        return value.__closure__, value.__defaults__, value.__globals__ if is_the_users else None
    if issubclass(kind, type):
        file = getattr(sys.modules.get(value.__module__), "__file__", None)
        is_the_users = value.__module__ == "__main__" or (file is not None and stack.roles[file] == stack.USER)
        return [*vars(value).values(), *value.__bases__] if is_the_users else ()
    return gc.get_referents(value)[:_MOST_ITEMS]
