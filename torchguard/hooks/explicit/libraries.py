"""Wraps the fused losses of libraries that the program has imported. Dynamo traces the wrappers."""

from __future__ import annotations

import functools
import inspect
import numbers
import sys
import weakref
from types import ModuleType
from typing import Any, Callable, NamedTuple

import torch
import wrapt

from ...checks.rule import LibraryFunction
from ...rules.fused_losses import LIBRARIES
from ...runtime.calls import Args, Options
from ...runtime.patching import Patches
from ...state import policy
from . import ask, count_unchecked, is_due

Function = Callable[..., Any]

_PLACES = {tuple(place.split(":")): entry for entry in LIBRARIES for place in entry.places.split()}
MODULES = {module for module, _ in _PLACES} | {entry.imported_by for entry in LIBRARIES if entry.imported_by}
# What the op of an explicit rule takes for an argument, by the first word of its type.
_TYPES = {"Tensor": torch.Tensor, "Tensor?": (torch.Tensor, type(None)), "SymInt": int, "bool": bool, "str": str}

_patches = Patches()
_wrappers: weakref.WeakSet[Function] = weakref.WeakSet()
_seen: set[str] = set()  # modules


def install(module: ModuleType, active: policy.Policy) -> None:
    if module.__name__ in _seen:
        return
    _seen.add(module.__name__)
    for (home, path), entry in _PLACES.items():
        if module.__name__ not in (home, entry.imported_by):
            continue
        if module.__name__ == home and hasattr(sys.modules.get(entry.imported_by), path):
            continue  # the program may hold the original by now, and pickle finds a function by its name
        try:
            owner, name, original = wrapt.resolve_path(module, path)
        except AttributeError:
            if module.__name__ == home:
                active.tell_unchecked(f"the labels of the loss in {home}, where it did not find {path}")
            continue
        function = getattr(owner, name)
        if inspect.isfunction(function) and function not in _wrappers:
            wrapper = _checking(function, entry, f"{home}.{path}")
            _wrappers.add(wrapper)
            _patches.replace(owner, name, staticmethod(wrapper) if inspect.isclass(owner) else wrapper, original)


def remove() -> None:
    _patches.undo()
    _seen.clear()


class _ArgumentPlace(NamedTuple):
    """Where a call has one argument of the rule. `Signature.bind` would do, but Dynamo cannot follow it everywhere."""

    types: Any
    default: Any
    position: int = -1
    name: str = ""


def _checking(function: Function, entry: LibraryFunction, title: str) -> Function:
    """A plain function, since Dynamo would break the graph at one of wrapt's."""
    rule, places = entry.rule, _places_of(entry, inspect.signature(function))
    unknown = f"the labels of {title}, whose arguments are not those that it knows"

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if is_due(rule.name):
            arguments = _arguments(places, args, kwargs)
            if arguments:
                ask(rule, *arguments)
            else:
                count_unchecked(unknown)
        return function(*args, **kwargs)

    return checked


def _places_of(entry: LibraryFunction, signature: inspect.Signature) -> list[_ArgumentPlace]:
    """Empty for a signature that is not known."""
    parameters, needed = signature.parameters, set(entry.passes.values())
    is_plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters.values())
    if not (is_plain and needed <= set(parameters) <= needed | set(entry.others.split())):
        return []
    places, own_parameters = [], inspect.signature(entry.rule.definition).parameters
    for declaration in entry.rule.schema.split(","):
        kind, argument = declaration.split()
        if argument in entry.passes:
            name = entry.passes[argument]
            places.append(_ArgumentPlace(_TYPES[kind], parameters[name].default, list(parameters).index(name), name))
        else:
            fixed = entry.passes["target"] if argument == "name" else own_parameters[argument].default
            places.append(_ArgumentPlace(_TYPES[kind], fixed))
    return places


def _arguments(places: list[_ArgumentPlace], args: Args, kwargs: Options) -> list[Any]:
    values = []
    for place in places:
        value = args[place.position] if 0 <= place.position < len(args) else kwargs.get(place.name, place.default)
        if isinstance(value, numbers.Integral):
            value = bool(value) if isinstance(place.default, bool) else int(value)
        if not isinstance(value, place.types):
            return []
        values.append(value)
    return values
