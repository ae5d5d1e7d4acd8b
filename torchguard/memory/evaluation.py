"""Whether a forward pass was saving activations for a backward pass that would never come."""

from __future__ import annotations

import ast
import re
import types
from inspect import getattr_static
from typing import Sequence

from ..introspect import objects, source
from ..introspect.model_tree import trained_by
from ..introspect.source import Place
from .allocator import amount
from .breakdown import OomContext, Role

_NOTABLE = 0.25  # of the memory
_USES_GRADIENTS = re.compile(r"(?i)backward|^grad$|jacobian|hessian|vjp|^attribute$|^step$|minimize")
_DEEPEST_HELPER = 2
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef)


def cause(oom: OomContext) -> str | None:
    size = oom.breakdown.of_activations
    if oom.call.backward_frame is not None or oom.share(size + oom.breakdown.held_as(Role.GRAPHS)) < _NOTABLE:
        return None
    sign = _sign_of_evaluation(oom)
    if sign is None or _may_call_backward(oom):
        return None
    return (
        f"This looks like evaluation with gradients on: {sign}, and the code around this line calls no backward(). "
        f"Put it under `with torch.no_grad():`, and the {amount(size)} of activations will not be kept."
    )


def _is_in_eval_mode(oom: OomContext) -> bool:
    return bool(oom.models) and not any(model.training for model in oom.models)


def _sign_of_evaluation(oom: OomContext) -> str | None:
    """Neither is enough alone: `from_pretrained` leaves a model in eval mode, and people train it so."""
    if _is_in_eval_mode(oom):
        return f"{type(oom.models[0]).__name__} is in eval mode"
    return None if any(map(trained_by, oom.optimizers)) else "there is no optimizer"


def _may_call_backward(oom: OomContext) -> bool:
    """In the functions that called the model, out to the nearest loop."""
    for place in oom.call.programs_places:
        if place.frame not in oom.call.forward_frames or "step" in place.frame.f_code.co_name:
            loop = _loop_around(place)
            if _uses_gradients(place.frame.f_code.co_names if loop is None else _names_in(loop), place):
                return True
            if loop is not None:
                return False
    return False


def _uses_gradients(names: Sequence[str], place: Place, depth: int = _DEEPEST_HELPER) -> bool:
    """Also in the functions and the methods that have those names."""
    if any(map(_USES_GRADIENTS.search, names)):
        return True
    owner = type(objects.named(place.frame, "self"))
    named = [
        *(objects.named(place.frame, name) for name in names),
        *(getattr_static(owner, name, None) for name in names),
    ]
    helpers = (value.__code__ for value in named if type(value) is types.FunctionType) if depth else ()
    return any(_uses_gradients(code.co_names, place, depth - 1) for code in helpers)


def reminder(oom: OomContext) -> str:
    """Where the evidence is too weak for more."""
    if not _is_in_eval_mode(oom) or oom.call.backward_frame is not None or not oom.breakdown.of_activations:
        return ""
    return " The model is in eval mode: if this line needs no gradients, put it under `with torch.no_grad():`."


def _loop_around(place: Place) -> ast.stmt | None:
    nearest = next(
        (node for node in source.enclosing_statements(place)[::-1] if isinstance(node, _LOOPS + _SCOPES)), None
    )
    return nearest if isinstance(nearest, _LOOPS) else None


def _names_in(loop: ast.stmt) -> list[str]:
    return [getattr(node, "attr", None) or getattr(node, "id", "") for node in ast.walk(loop)]
