"""One call of an explicit rule. It comes from above the dispatcher, so its tensors may still be wrapped or fake."""

from __future__ import annotations

from typing import Any

import torch

from ...checks.handlers import enforce_on
from ...checks.rule import ExplicitRule
from ...runtime import internals
from ...runtime.calls import Args, current_policy
from ...runtime.tensors import is_dense
from ...state.internal_errors import attempt
from .. import inductor

UNREADABLE = "values in a sparse or nested tensor, or in a tensor subclass that hides them"


def is_compiling_for_this_process() -> bool:
    """An exported graph has to load where there is no torchguard."""
    return internals.dynamo.is_compiling() and not internals.dynamo.is_exporting()


@internals.dynamo.never_compiled
def serve(rule: ExplicitRule, *args: Any) -> None:
    with internals.modes.no_torch_function():
        readable = attempt(lambda: _readable_arguments(rule, args), f"checking {rule.name}")
        if readable is not None:
            with internals.modes.unobserved():
                enforce_on(rule, rule.op_path, readable, {})


def _readable_arguments(rule: ExplicitRule, args: Args) -> Args | None:
    """None if there are no values to read now. The check then goes into the graph that is being compiled, if any."""
    to_read = {
        name: internals.tensors.innermost(value)
        for name, value in zip(rule.argument_names, args)
        if name in rule.reads and isinstance(value, torch.Tensor)
    }
    args = tuple(to_read.get(name, value) for name, value in zip(rule.argument_names, args))
    if any(map(internals.tensors.is_fake, to_read.values())):
        if is_compiling_for_this_process():
            inductor.trace_explicit(rule, args)
    elif all(map(is_dense, to_read.values())):
        return args
    elif (active := current_policy()) and not any(tensor.device.type == "meta" for tensor in to_read.values()):
        active.tell_unchecked(UNREADABLE)
    return None
