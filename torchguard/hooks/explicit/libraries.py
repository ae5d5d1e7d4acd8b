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
from ...frames import variables_of
from ...rules.fused_losses import LIBRARIES
from ...runtime.calls import Args, Options
from ...runtime.patching import Patches
from ...state import policy
from . import ask, count_unchecked, is_due

Function = Callable[..., Any]

_PLACES = {tuple(place.split(":")): entry for entry in LIBRARIES for place in entry.places.split()}
MODULES = {module for module, _ in _PLACES} | {entry.imported_by for entry in LIBRARIES if entry.imported_by}
# What the op of an explicit rule takes for an argument, by the first word of its type.
_TYPES = {"Tensor": torch.Tensor, "Tensor?": (torch.Tensor, type(None)), "SymInt": int, "str": str}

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
            if module.__name__ == home and not entry.is_optional:
                active.tell_unchecked(f"the labels of the loss in {home}, where it did not find {path}")
            continue
        _wrap(owner, name, original, entry, f"{home}.{path}")


def _wrap(owner: Any, name: str, original: Any, entry: LibraryFunction, title: str) -> None:
    function = getattr(owner, name)
    if hasattr(function, "pre_run_hooks"):  # a Triton kernel
        hook = _checking(functools.wraps(function.fn)(lambda *args, **kwargs: None), entry, title)
        _patches.replace(function, "pre_run_hooks", [*function.pre_run_hooks, hook], function.pre_run_hooks)
    elif inspect.isfunction(function) and function not in _wrappers:
        wrapper = (_checking_its_caller if entry.if_false_in else _checking)(function, entry, title)
        _wrappers.add(wrapper)
        _patches.replace(
            owner, name, staticmethod(wrapper) if isinstance(original, staticmethod) else wrapper, original
        )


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
    signature = inspect.signature(function)
    rule, places, split = entry.rule, _places_of(entry, signature), _place_of(entry.split_by, signature, object)
    unknown = f"the labels of {title}, whose arguments are not those that it knows"
    over_ranks = f"the labels of {title}, whose vocabulary is split over ranks"

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if is_due(rule.name):
            arguments = _arguments(places, args, kwargs)
            if _value_at(split, args, kwargs) is not None:
                count_unchecked(over_ranks)
            elif arguments:
                ask(rule, *arguments)
            else:
                count_unchecked(unknown)
        return function(*args, **kwargs)

    return checked


def _checking_its_caller(function: Function, entry: LibraryFunction, title: str) -> Function:
    """For labels that a closure is about to change, before any function that could be wrapped sees them."""
    unseen = f"negative labels where {title} is false, in compiled code or in a release that it does not know"

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if result or not is_due(entry.rule.name):
            return result
        if torch.compiler.is_compiling():
            count_unchecked(unseen)
        elif (caller := sys._getframe(1)).f_code.co_name == entry.if_false_in:
            tensors = list(map(variables_of(caller).get, entry.passes.values()))
            if all(map(torch.is_tensor, tensors)):
                ask(entry.rule, *tensors, "targets")
            else:
                count_unchecked(unseen)
        return result

    return checked


def _places_of(entry: LibraryFunction, signature: inspect.Signature) -> list[_ArgumentPlace]:
    """Empty for a signature that is not known."""
    parameters, needed = signature.parameters, set(entry.passes.values())
    is_plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters.values())
    if not (is_plain and needed <= set(parameters) <= {*needed, *entry.others.split(), entry.split_by}):
        return []
    places, own_parameters = [], inspect.signature(entry.rule.definition).parameters
    for declaration in entry.rule.schema.split(","):
        kind, argument = declaration.split()
        if argument in entry.passes:
            places.append(_place_of(entry.passes[argument], signature, _TYPES[kind]))
        else:
            fixed = entry.passes["target"] if argument == "name" else own_parameters[argument].default
            places.append(_ArgumentPlace(_TYPES[kind], fixed))
    return places


def _place_of(name: str, signature: inspect.Signature, types: Any) -> _ArgumentPlace:
    parameters = signature.parameters
    if name not in parameters:
        return _ArgumentPlace(types, None)
    return _ArgumentPlace(types, parameters[name].default, list(parameters).index(name), name)


def _value_at(place: _ArgumentPlace, args: Args, kwargs: Options) -> Any:
    return args[place.position] if 0 <= place.position < len(args) else kwargs.get(place.name, place.default)


def _arguments(places: list[_ArgumentPlace], args: Args, kwargs: Options) -> list[Any]:
    values = []
    for place in places:
        value = _value_at(place, args, kwargs)
        if isinstance(value, numbers.Integral):
            value = int(bool(value) if isinstance(place.default, bool) else value)  # `shift` began as a flag
        if not isinstance(value, place.types):
            return []
        values.append(value)
    return values
