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

    def passed_shape(self, condition: Condition) -> torch.Size | None:
        if self.passed_shapes is not None:
            return self.passed_shapes.get(id(condition.values), condition.values.shape)
        return spelling.shape_as_passed(condition.argument, condition.values) if self.rule.reshaped else None


class Check(NamedTuple):
    """One condition of one call."""

    request: Request
    condition: Condition
