"""Calls that reach a kernel past its hook, under `torch.func` or a compiler backend that generates no code."""

from __future__ import annotations

import functools
import math
from typing import Any, Sequence

import torch

from ..explain.invocation import Invocation
from ..runtime import internals, stack
from ..runtime.calls import Args, Handler, Options, Rule, current_policy
from ..runtime.tensors import Outline
from ..state import faults
from .limit_rule import LimitRule
from .limits import Limit, Outcome

_SILENT = (Outcome.WRONG, Outcome.WRONG_GRADIENT, Outcome.ERROR_OR_WRONG)


def watcher_for(rule: Rule, op_path: str, is_composite: bool) -> Handler | None:
    """The function that warns of such a call if its result would be silently wrong. None if the rule needs none."""
    if not (isinstance(rule, LimitRule) and rule.escapes_in_graphs):
        return None
    # The hook below autograd sees the forward pass of an op that has a kernel of its own.
    rows = [row for row in rule.limits if row.outcome in _SILENT and (row.backward or is_composite)]
    return functools.partial(_watch, rule, rows, op_path) if rows else None


def _watch(rule: LimitRule, rows: Sequence[Limit], op_path: str, args: Args, kwargs: Options) -> None:
    if not (internals.dispatch.is_traced_by_a_compiler() or internals.modes.transforms_are_active()):
        return
    active = current_policy()
    if active is None or rule.name in active.skip:
        return
    row = faults.attempt(lambda: _exceeded(rule, rows, args, kwargs), f"measuring a call for {rule.name}")
    if row is not None:
        from .detour import warn_of_escape

        warn_of_escape(active, row, Invocation(op_path, rule.argument_names, [_outline_in_this_call(args[0])], {}))


def _exceeded(rule: LimitRule, rows: Sequence[Limit], args: Args, kwargs: Options) -> Limit | None:
    outline: Any = _outline_in_this_call(args[0])
    # No measure of these rows exceeds the count of elements.
    if math.prod(outline.shape) < min(row.at for row in rows) or not _will_run_torchs_kernel():
        return None
    sizes = rule.sizes(outline, *args[1:], **kwargs)
    sizes.args = args
    return next((row for row in rows if row.is_exceeded(sizes)), None)


def _outline_in_this_call(tensor: torch.Tensor) -> Outline:
    """A size that depends on data counts as 0."""
    shape = [0] if tensor.is_nested else [internals.inductor.value_in_this_call(size) or 0 for size in tensor.shape]
    return Outline(shape, tensor.dtype, tensor.device)


def _will_run_torchs_kernel() -> bool:
    if not internals.dispatch.is_traced_by_a_compiler():
        return True
    modules = {frame.f_globals.get("__name__") for frame in stack.frames()}
    return internals.dynamo.BACKEND_WRAPPER in modules and internals.inductor.MODULE not in modules
