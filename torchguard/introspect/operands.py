"""The tensors that a line of source names. They are looked up, and nothing is evaluated."""

from __future__ import annotations

import ast
import collections
import sys
from types import FrameType
from typing import Any, Iterable, Iterator, NamedTuple

from torch import Tensor

from . import objects, source
from .objects import MISSING, literal
from .source import Place

_MOST_IN_A_LIST = 4
_CONVERSIONS = ("to", "cuda", "cpu", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool")
_QUESTIONS = ("shape", "size", "device", "dtype", "ndim", "dim", "numel")


class Operand(NamedTuple):
    name: str
    tensor: Tensor
    is_used_as_it_is: bool = True  # or else the line converts it, only asks about it, or indexes with it


class _Value(NamedTuple):
    name: str
    value: Any


def arguments_of(frame: FrameType) -> list[Operand]:
    names = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount]
    return distinct(operand for name in names for operand in _tensors_of(_Value(name, objects.named(frame, name))))


def on_the_line(place: Place) -> list[Operand]:
    return distinct(operand for node in source.running_at(place).expressions for operand in _within(node, place.frame))


def of_operation(place: Place) -> list[Operand]:
    """Those of the call or the operator that was running, or else all on the line."""
    operation = source.running_at(place).operation
    return on_the_line(place) if operation is None else distinct(_within(operation, place.frame))


def value_of(node: ast.AST, frame: FrameType) -> Any:
    """Of a name, an attribute or an item. MISSING if it would have to be computed."""
    return _looked_up(node, frame).value


def distinct(operands: Iterable[Operand]) -> list[Operand]:
    """One for each tensor, by preference where it is used as it is."""
    found: dict[int, Operand] = {}
    for operand in operands:
        known = found.setdefault(id(operand.tensor), operand)
        if operand.is_used_as_it_is and not known.is_used_as_it_is:
            found[id(operand.tensor)] = operand
    return list(found.values())


def _within(node: ast.AST, frame: FrameType) -> Iterator[Operand]:
    if isinstance(node, ast.Attribute) and node.attr in (*_CONVERSIONS, *_QUESTIONS):
        yield from _not_as_they_are(_within(node.value, frame))
    elif (found := _looked_up(node, frame)).value is not MISSING:
        yield from _tensors_of(found)
    elif isinstance(node, ast.Subscript):
        yield from _within(node.value, frame)
        yield from _not_as_they_are(_within(node.slice, frame))
    elif not source.has_its_own_names(node):
        for child in ast.iter_child_nodes(node):
            yield from _within(child, frame)


def _not_as_they_are(operands: Iterable[Operand]) -> Iterator[Operand]:
    return (operand._replace(is_used_as_it_is=False) for operand in operands)


def _tensors_of(found: _Value) -> Iterator[Operand]:
    name, value = found
    if issubclass(type(value), Tensor):
        yield Operand(name, value)
    elif type(value) in (list, tuple, dict):
        items = value.items() if type(value) is dict else enumerate(value)
        kinds: dict[Any, Operand] = {}  # a long list is shown by one tensor of each kind
        for key, item in items:
            if issubclass(type(item), Tensor) and len(kinds) < _MOST_IN_A_LIST and type(key) in (int, str):
                is_one_of_many = len(value) > _MOST_IN_A_LIST and not getattr(item, "is_nested", False)
                kind = (item.shape, item.dtype, item.device) if is_one_of_many else key
                kinds.setdefault(kind, Operand(f"{name}[{literal(key)}]", item))
        yield from kinds.values()


def _looked_up(node: ast.AST, frame: FrameType) -> _Value:
    if isinstance(node, ast.Name):
        return _Value(node.id, objects.named(frame, node.id))
    if isinstance(node, ast.Constant):
        return _Value("", node.value)
    if isinstance(node, (ast.Attribute, ast.Subscript)):
        outer = _looked_up(node.value, frame)
        if outer.value is MISSING or issubclass(type(outer.value), Tensor):
            return _Value("", MISSING)
        if isinstance(node, ast.Attribute):
            return _Value(f"{outer.name}.{node.attr}", objects.attribute(outer.value, node.attr))
        index: Any = node.slice
        key = _looked_up(
            index.value if sys.version_info < (3, 9) and isinstance(index, ast.Index) else index, frame
        ).value
        if type(key) in (int, str):
            return _Value(f"{outer.name}[{literal(key)}]", _item(outer.value, key))
    return _Value("", MISSING)


def _item(container: Any, key: int | str) -> Any:
    kind = type(container)
    if type.__subclasscheck__(collections.UserDict, kind):
        return _item(objects.attribute(container, "data"), key)
    if issubclass(kind, dict):
        return dict.get(container, key, MISSING)
    if kind in (list, tuple) and isinstance(key, int) and -len(container) <= key < len(container):
        return container[key]
    return MISSING
