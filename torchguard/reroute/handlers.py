"""Serves each call of an op that has a fallback rule. Those of ordinary size pass straight through."""

from __future__ import annotations

import functools
import math
from typing import Any, Sequence

import torch

from ..messages.invocation import Invocation
from ..runtime import internals, stack
from ..runtime.calls import Args, Call, Handler, Options, Rule, current_policy
from ..runtime.tensors import TensorMeta
from ..state import internal_errors
from .known_bugs import KnownBug, Symptom
from .rule import FallbackRule


class FallbackHandler:
    """For one op on one backend."""

    def __init__(self, rule: FallbackRule, call: Call) -> None:
        self._rule, self._call, self._thresholds = rule, call, rule.thresholds
        self._rows = [row for row in rule.bugs if row.on_cpu == call.on_cpu]

    def handle(self, args: Args, kwargs: Options) -> Any:
        active, rule = current_policy(), self._rule
        if active is None or rule.name in active.skip:
            return self._call(*args, **kwargs)
        if rule.is_counted:
            active.count_check(rule.name)
        if not rule.recovers and self._is_ordinary(args, kwargs):
            return self._call(*args, **kwargs)
        from .fallback_call import FallbackCall

        with internals.modes.no_torch_function():
            return FallbackCall(rule, self._rows, self._call, active, args, kwargs).serve()

    def _is_ordinary(self, args: Args, kwargs: Options) -> bool:
        try:
            sizes = self._rule.sizes(*args, **kwargs)
            return all(getattr(sizes, measure) < threshold for measure, threshold in self._thresholds.items())
        except Exception as error:
            internal_errors.absorb(error, f"measuring a call for {self._rule.name}")
            return True


_SILENT = (Symptom.WRONG, Symptom.WRONG_GRADIENT, Symptom.ERROR_OR_WRONG)


def watcher_for(rule: Rule, op_path: str, is_composite: bool) -> Handler | None:
    """Under `torch.func`, or a backend that generates no code, a call reaches its kernel past the hook.

    This gives the function that warns if its result would be silently wrong, or None if the rule needs none.
    """
    if not (isinstance(rule, FallbackRule) and rule.escapes_in_graphs):
        return None
    # The hook below autograd sees the forward pass of an op that has a kernel of its own.
    rows = [row for row in rule.bugs if row.symptom in _SILENT and (row.backward or is_composite)]
    return functools.partial(_watch, rule, rows, op_path) if rows else None


def _watch(rule: FallbackRule, rows: Sequence[KnownBug], op_path: str, args: Args, kwargs: Options) -> None:
    if not (internals.dispatch.is_traced_by_a_compiler() or internals.modes.transforms_are_active()):
        return
    active = current_policy()
    if active is None or rule.name in active.skip:
        return
    row = internal_errors.attempt(lambda: _exceeded(rule, rows, args, kwargs), f"measuring a call for {rule.name}")
    if row is not None:
        from .fallback_call import warn_of_escape

        warn_of_escape(active, row, Invocation(op_path, rule.argument_names, [_meta_in_this_call(args[0])], {}))


def _exceeded(rule: FallbackRule, rows: Sequence[KnownBug], args: Args, kwargs: Options) -> KnownBug | None:
    meta: Any = _meta_in_this_call(args[0])
    # No measure of these rows exceeds the count of elements.
    rows = [row for row in rows if row.on_cpu == (meta.device.type == "cpu") and math.prod(meta.shape) >= row.at]
    if not rows:
        return None
    sizes = rule.sizes(meta, *args[1:], **kwargs)
    sizes.args = args
    row = next((row for row in rows if row.is_exceeded(sizes)), None)
    # Inductor's own kernel for a loss overflows as torch's does.
    is_at_risk = row is not None and (sizes.is_likely_wrong if row.shows_in_result else _will_run_torchs_kernel())
    return row if is_at_risk else None


def _meta_in_this_call(tensor: torch.Tensor) -> TensorMeta:
    """A size that depends on data counts as 0."""
    shape = [0] if tensor.is_nested else [internals.inductor.value_in_this_call(size) or 0 for size in tensor.shape]
    return TensorMeta(shape, tensor.dtype, tensor.device)


def _will_run_torchs_kernel() -> bool:
    if not internals.dispatch.is_traced_by_a_compiler():
        return True
    modules = {frame.f_globals.get("__name__") for frame in stack.frames()}
    return internals.dynamo.BACKEND_WRAPPER in modules and internals.inductor.MODULE not in modules
