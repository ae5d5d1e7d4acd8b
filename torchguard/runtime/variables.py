"""Reading the variables of the program's frames and objects, without running its code or keeping them alive."""

from __future__ import annotations

import inspect
import sys
import types
from types import FrameType
from typing import Any, Iterable

from torch.nn import Module

from ..state.faults import unless_it_fails
from . import internals

MISSING: Any = object()
_REFERENCES_WHEN_UNSHARED = 3  # the frame's, our variable's, and that of the call which counts them


def named(frame: FrameType, name: str) -> Any:
    variables = frame.f_locals
    return variables[name] if name in variables else frame.f_globals.get(name, MISSING)


def attributes_of(value: Any) -> dict[str, Any]:
    """Its own `__dict__`, unless its class computes that, as a proxy's does."""
    descriptor = next((vars(kind)["__dict__"] for kind in type.mro(type(value)) if "__dict__" in vars(kind)), None)
    if type(descriptor) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
        return {}
    own = unless_it_fails(lambda: object.__getattribute__(value, "__dict__"))  # a proxy in C may have none to give
    return own if type(own) is dict else {}


def attribute(value: Any, name: str) -> Any:
    """One that is stored, and not computed."""
    stores = [attributes_of(value)]
    if issubclass(type(value), Module) and internals.modules.is_initialized(value):
        stores += internals.modules.registries_of(value)
    return next((store[name] for store in stores if name in store), MISSING)


def let_go_of(frames: Iterable[FrameType]) -> None:
    """Before Python 3.13, `f_locals` leaves a copy in the frame, and a later `del` there would then free nothing."""
    for frame in frames:
        code, copy = frame.f_code, frame.f_locals
        is_a_copy = type(copy) is dict and code.co_flags & inspect.CO_OPTIMIZED
        if is_a_copy and sys.getrefcount(copy) <= _REFERENCES_WHEN_UNSHARED:  # or else the program has it from locals()
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                copy.pop(name, None)
