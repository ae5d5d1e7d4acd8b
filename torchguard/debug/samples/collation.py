"""Whether row i of a batch is the i-th sample asked for. A collate function that sorts by length breaks that."""

from __future__ import annotations

import dis
import functools
import inspect
import re
from types import CodeType, FunctionType, MethodType
from typing import Any, Iterator

_REORDERS = r"(?i)sort|shuffle|perm(?!ute)|revers|flip|roll|mix|choice|^sample$|^pop$|^set$|topk"
_KNOWN_TO_KEEP_IT = ("torch.utils.data.", "torch.nn.", "transformers.", "torch_geometric.", "builtins", "numpy")
_DEEPEST = 4


def keeps_the_order(collate: Any, depth: int = 0) -> bool:
    """Judged by the names that its code, and the code that it calls, uses. None of that code is run."""
    kind = type(collate)
    if kind is functools.partial:
        parts = collate.func, *_callables(collate.keywords.values())
        return all(keeps_the_order(part, depth) for part in parts)
    owner, function = (collate.__self__, collate.__func__) if kind is MethodType else (collate, collate)
    if type(function) is not FunctionType:
        function = inspect.getattr_static(kind, "__call__", None)
    held = list(_callables(_attributes(owner).values()))  # a wrapper, such as Trainer's
    if type(function) is FunctionType and not (function.__module__ or "builtins").startswith(_KNOWN_TO_KEEP_IT):
        names = set(_names(function.__code__))
        if any(re.search(_REORDERS, name) for name in names) or _steps_backwards(function.__code__):
            return False
        held += _callables(function.__globals__.get(name) for name in names)
        held += _callables(inspect.getattr_static(type(owner), name, None) for name in names)
        held += _callables(_contents(function.__closure__ or ()))
    if re.search(_REORDERS, type(owner).__name__):
        return False
    return depth >= _DEEPEST or all(keeps_the_order(callee, depth + 1) for callee in held)


def _attributes(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _callables(values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) is staticmethod or type(value) is classmethod:
            yield value.__func__
        elif callable(value) and not issubclass(type(value), type):
            yield value


def _contents(cells: Any) -> Iterator[Any]:
    for cell in cells:
        try:
            yield cell.cell_contents
        except ValueError:  # not yet bound
            continue


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _steps_backwards(code: CodeType) -> bool:
    """As in `batch[::-1]`."""
    steps = any(step.opname == "BUILD_SLICE" and step.arg == 3 for step in dis.get_instructions(code))
    return steps or any(isinstance(constant, slice) and constant.step for constant in code.co_consts)
