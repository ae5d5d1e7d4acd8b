"""What a hook hands over to be checked."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..explain import spelling
from ..explain.invocation import Invocation
from ..runtime.calls import Args, Options
from ..runtime.origin import Traced
from .conditions import Condition
from .value_rule import ValueRule


class Request(NamedTuple):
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
            return spelling.shape_as_passed(condition.argument, values, may_search_the_caller=has_failed)
        return values.shape


class Check(NamedTuple):
    """One condition of one call."""

    request: Request
    condition: Condition

    @property
    def kernel_asserts(self) -> bool:
        """Whether the GPU's kernel stops at every value that violates the condition."""
        rule = self.request.rule
        return self.condition.has_assert and not (rule.keeps_its_wait or rule.is_explicit)
