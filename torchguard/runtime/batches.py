"""The parts of a batch, and how a program would reach each."""

from __future__ import annotations

import collections
import enum
import itertools
import json
from collections.abc import Mapping
from typing import Any, Iterable, NamedTuple, Tuple

import torch

from . import internals

Path = Tuple[Any, ...]

NAME_KEYS = ("id", "path", "file_name")  # by which a sample says which one it is
MOST_VISITS = 512
_MOST_NAMES = 4096
_MOST_ITEMS = 128  # of one container
_PLAIN_VALUES = {str, bytes, int, float, bool, type(None)}


class Contents(NamedTuple):
    tensors: list[tuple[Path, torch.Tensor]]
    is_complete: bool  # or else the batch has parts that were out of bounds, or could not be looked into


class _Unnamed:
    """In a path, for a key that might hold on to the program's data."""

    def __repr__(self) -> str:
        return "..."


def contents_of(batch: Any) -> Contents:
    """The plain tensors nearest the top, within a fixed amount of work, and without running the program's code."""
    waiting: collections.deque[tuple[Path, Any]] = collections.deque([((), batch)])
    tensors, is_complete, visits_left = [], True, MOST_VISITS
    while waiting:
        path, value = waiting.popleft()
        if type(value) is torch.Tensor:
            tensors.append((path, value))
            continue
        stored, most = _stored_items(value), min(visits_left, _MOST_ITEMS)
        items = [] if stored is None else list(itertools.islice(stored, most + 1))
        is_complete &= stored is not None and len(items) <= most
        del items[most:]
        visits_left -= len(items)
        waiting += [((*path, _name_of(key)), item) for key, item in items if not _is_plain(item)]
    return Contents(tensors, is_complete)


def names_in(batch: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The first list of strings at the top of a batch that names its rows, after its key."""
    for key in NAME_KEYS if type(batch) is dict else ():
        names = batch.get(key)
        if (type(names) is list or type(names) is tuple) and len(names) <= _MOST_NAMES:
            return (key, tuple(names)) if all(type(name) is str for name in names) else None
    return None


def _stored_items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Through the built-in types' own methods, since a subclass may compute, or use up, what it hands out."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, list):
        return enumerate(list.__iter__(value))
    if issubclass(kind, tuple):
        return enumerate(tuple.__iter__(value))
    fields = None
    if type.__subclasscheck__(collections.UserDict, kind):  # as the batches of transformers are
        fields = object.__getattribute__(value, "__dict__").get("data")
    elif type(kind).__module__ == "torch_geometric.data.batch":
        fields = internals.loaders.fields_of_graph_batch(object.__getattribute__(value, "__dict__"))
    return dict.items(fields) if issubclass(type(fields), dict) else None  # type: ignore[arg-type]


def _name_of(key: Any) -> Any:
    is_a_name = _is_plain(key) or issubclass(type(key), enum.Enum) or (type(key) is tuple and all(map(_is_plain, key)))
    return key if is_a_name else _Unnamed()


def _is_plain(value: Any) -> bool:
    return type(type(value)) is type and type(value) in _PLAIN_VALUES  # a metaclass may have a hash of its own


def leaves(value: Any) -> list[tuple[Path, Any]]:
    """All the parts of a batch that the program has asked about. A list of plain values, such as names, is one leaf."""
    found: list[tuple[Path, Any]] = []
    opened: dict[int, Any] = {}

    def visit(path: Path, part: Any) -> None:
        if isinstance(part, Mapping) and id(part) not in opened:
            items: Iterable[tuple[Any, Any]] = part.items()
        elif isinstance(part, (list, tuple)) and id(part) not in opened and not all(map(_is_plain, part)):
            items = enumerate(part)
        else:
            found.append((path, part))
            return
        opened[id(part)] = part  # a container may hold itself
        for key, item in items:
            visit((*path, key), item)

    visit((), value)
    return found


class Attribute(str):
    """In a path, a step that is taken with a dot."""


def spelled(path: Path) -> str:
    return "".join(f".{key}" if isinstance(key, Attribute) else f"[{literal(key)}]" for key in path)


def literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
