"""Serves the checks that Python code asks for. Dynamo traces this module, so it holds only what Dynamo can follow."""

from __future__ import annotations

import importlib
import numbers
from types import SimpleNamespace
from typing import Any

import torch

from ...checks.rule import ExplicitRule
from ...rules import assertions
from ...runtime import internals
from ...runtime.calls import current_policy
from ...runtime.installed import BUILD, HAS_DISPATCHER_HOOKS
from ...runtime.tensors import holds_integers
from ...state import policy
from .serving import is_compiling_for_this_process, serve

_SymInt: Any = getattr(torch, "SymInt", int)
# It stands for any value while torch.fx traces. Old torch does not import that package by itself.
_Proxy: Any = importlib.import_module("torch.fx").Proxy if BUILD.release >= (1, 8) else ()
_NUMPY_IN_A_GRAPH = "check_indices in compiled code, where size or ignore is a numpy number and not an int"
_state = SimpleNamespace(is_installed=False)


def install() -> None:
    _state.is_installed = True


def remove() -> None:
    _state.is_installed = False


def check_indices(values: Any, size: Any, ignore: Any, name: Any) -> None:
    if not is_due(assertions.check_indices.name):
        return
    if _is_traced_by_dynamo() and (_may_be_numpys(size) or _may_be_numpys(ignore)):
        count_unchecked(_NUMPY_IN_A_GRAPH)  # Dynamo takes numpy's numbers for arrays, and `int` would break the graph
        return
    if any(isinstance(value, _Proxy) for value in (values, size, ignore)):
        return
    if not isinstance(values, torch.Tensor):
        raise TypeError(f"check_indices: values must be a tensor of integers, not {type(values).__name__}")
    if not holds_integers(values):
        raise TypeError(f"check_indices: values must be a tensor of integers, not of {values.dtype}")
    size = _whole_number("size", size)
    # In a graph a size may depend on data, and comparing it would break the graph. The rule then refuses every value.
    if not _is_traced_by_dynamo() and isinstance(size, int) and size < 0:
        raise ValueError(f"check_indices: size must be 0 or more, not {size}")
    if not isinstance(name, str):
        raise TypeError(f"check_indices: name must be a str, not {type(name).__name__}")
    ask(assertions.check_indices, values, size, None if ignore is None else _whole_number("ignore", ignore), name)


def _may_be_numpys(value: Any) -> bool:
    return value is not None and not isinstance(value, (int, _SymInt, float, str, torch.Tensor))


def _whole_number(argument: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, (numbers.Integral, _SymInt)):
        raise TypeError(f"check_indices: {argument} must be an int, not {type(value).__name__}")
    return value if isinstance(value, (int, _SymInt)) else int(value)


@internals.dynamo.run_while_tracing
def is_due(rule_name: str) -> bool:
    """A graph gets the check whatever the settings are, because it reads those when it runs."""
    if not _state.is_installed:
        return False
    if internals.dynamo.is_compiling():
        if not (HAS_DISPATCHER_HOOKS and is_compiling_for_this_process()):
            return False
        from . import ops  # noqa: F401  it defines the ops that `ask` is about to put into the graph

        return True
    active = current_policy()
    return active is not None and rule_name not in active.skip and not internals.modes.is_tracing()


@internals.dynamo.run_while_tracing
def count_unchecked(reason: str) -> bool:
    policy.enclosing().tell_unchecked(reason)
    return True  # Dynamo takes the result for a constant


def ask(rule: ExplicitRule, *args: Any) -> None:
    """Call this only if `is_due`."""
    if _is_traced_by_dynamo():
        getattr(torch.ops.torchguard, rule.op_name).default(*args)
    else:
        serve(rule, *args)


def _is_traced_by_dynamo() -> bool:
    return HAS_DISPATCHER_HOOKS and torch.compiler.is_dynamo_compiling()
