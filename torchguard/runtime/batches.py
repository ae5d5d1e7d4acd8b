"""The tensors of a batch. This runs for every batch of a correct program, so it is quicker than a walk."""

from __future__ import annotations

import collections
import itertools
from typing import Any, NamedTuple

import torch

from .objects import Path, is_plain, items_of, step_for

NAME_KEYS = ("id", "path", "file_name")  # by which a sample says which one it is
MOST_VISITS = 512
_MOST_NAMES = 4096
_MOST_ITEMS = 128  # of one container


class Contents(NamedTuple):
    tensors: list[tuple[Path, torch.Tensor]]
    is_complete: bool  # or else the batch has parts that were out of bounds, or could not be looked into


def contents_of(batch: Any) -> Contents:
    """The plain tensors nearest the top, within a fixed amount of work, and without running the program's code."""
    waiting: collections.deque[tuple[Path, Any]] = collections.deque([((), batch)])
    tensors, is_complete, visits_left = [], True, MOST_VISITS
    while waiting:
        path, value = waiting.popleft()
        if type(value) is torch.Tensor:
            tensors.append((path, value))
            continue
        stored, most = items_of(value), min(visits_left, _MOST_ITEMS)
        items = [] if stored is None else list(itertools.islice(stored, most + 1))
        is_complete &= stored is not None and len(items) <= most
        del items[most:]
        visits_left -= len(items)
        waiting += [((*path, step_for(key)), item) for key, item in items if not is_plain(item)]
    return Contents(tensors, is_complete)


def names_in(batch: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The first list of strings at the top of a batch that names its rows, after its key."""
    for key in NAME_KEYS if type(batch) is dict else ():
        names = batch.get(key)
        if (type(names) is list or type(names) is tuple) and len(names) <= _MOST_NAMES:
            return (key, tuple(names)) if all(type(name) is str for name in names) else None
    return None
