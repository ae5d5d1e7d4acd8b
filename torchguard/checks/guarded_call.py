"""What a hook hands over to be checked."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..messages.invocation import Invocation, shape_as_passed
from ..runtime.call_sites import Traced
from ..runtime.calls import Args, Options
from .conditions import Condition
from .rule import ValueRule


class GuardedCall(NamedTuple):
    """One call of an op that has a value rule."""

    rule: ValueRule
    op_path: str
    args: Args
    kwargs: Options
    traced: Traced | None = None  # for a call that Inductor has fused
    passed_shapes: dict[int, torch.Size] | None = None  # there, by the id of a tensor that the op reshaped

    def invocation(self) -> Invocation:
        return Invocation(self.op_path, self.rule.argument_names, self.args, self.kwargs)

    def passed_shape(self, condition: Condition, has_failed: bool = False) -> torch.Size:
        """Of the argument as the program passed it. Until a call has failed, only the ops that need it look."""
        values = condition.values
        if self.passed_shapes is not None:
            return self.passed_shapes.get(id(values), values.shape)
        if has_failed or self.rule.reshaped:
            return shape_as_passed(condition.argument, values, may_search_the_caller=has_failed)
        return values.shape


class Check(NamedTuple):
    """One condition of one call."""

    call: GuardedCall
    condition: Condition

    @property
    def kernel_asserts(self) -> bool:
        """Whether the GPU's kernel stops at every value that violates the condition."""
        rule = self.call.rule
        return self.condition.has_assert and not (rule.always_syncs or rule.is_explicit)
