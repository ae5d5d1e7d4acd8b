"""Putting random generators back as they were, after the guard has run some of the program's code."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from typing import Any, Callable, Iterator

import torch

from ..state.internal_errors import unless_it_fails
from .objects import Found, Walk

Restore = Callable[[], Any]

_MOST_VISITS = 20_000
_MOST_ITEMS = 500  # of one container


@contextlib.contextmanager
def preserved(*owners: Any) -> Iterator[None]:
    """The global generators of Python, numpy and torch, and those that the owners lead to."""
    near = Walk((Found((), owner) for owner in owners), lambda _: True, _MOST_VISITS, _MOST_ITEMS)
    generators = [*_global_generators(), *(found.value for found in near)]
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
