"""What an op requires of the values in a tensor."""

from __future__ import annotations

import math
import sys
from typing import Callable, NamedTuple

import torch

from ..messages.finding import Requirement
from ..messages.invocation import Invocation
from ..messages.kinds import Kind
from ..runtime.tensors import widened

ABOVE_ZERO = sys.float_info.min  # as a `low`
LONG = (torch.int64,)
INT_OR_LONG = (torch.int32, torch.int64)


class Condition(NamedTuple):
    """Every element of `values` equals `ignore` or lies in [low, high]. NaN does not.

    Give every field after `values` by its name. Most of those after `marked` are read only to explain a failure.
    """

    kind: Kind  # selects the wording and the hints
    argument: str
    values: torch.Tensor
    low: float = 0
    high: float = math.inf
    ignore: int | None = None
    marked: torch.Tensor | None = None  # the bad elements, where a range cannot tell them; replaces the range
    subject: torch.Tensor | None = None  # the tensor whose size sets the range
    dim: int | None = None
    index_error: bool | Callable[[int], bool] = False  # whether the CPU raises IndexError for a bad value
    derived_from: torch.Tensor | None = None  # the argument, where `values` was computed from it
    shown_by: Invocation | None = None  # the call for a reproducer, where this op alone would not fail
    remark: str = ""
    has_assert: bool = True  # False where that depends on the kernel, and this call's has none
    never_read: tuple[int, ...] = ()  # positions in 1-D values that the GPU's kernel passes over

    @property
    def requirement(self) -> Requirement:
        return Requirement(self.kind, self.argument, self.low, self.high, self.ignore, self.dim, self.remark)

    @property
    def culprit(self) -> torch.Tensor:
        return self.values if self.derived_from is None else self.derived_from

    @property
    def described(self) -> torch.Tensor:
        """The tensor whose shape the message shows."""
        return self.culprit if self.subject is None else self.subject

    def is_bad(self, values: torch.Tensor) -> torch.Tensor:
        values = widened(values)
        bad = ~(values > 0 if self.low == ABOVE_ZERO else values >= self.low)
        if self.high != math.inf:
            bad |= values > self.high
        return bad if self.ignore is None else bad & (values != self.ignore)

    def without_ignored(self, values: torch.Tensor) -> torch.Tensor:
        if self.ignore is None:
            return values
        values = values.long()
        return values.masked_fill(values == self.ignore, self.low)


def decreases_in(offsets: torch.Tensor, first_is_zero: bool) -> torch.Tensor:
    """Marks those that are less than the one before. embedding_bag on CUDA reads the first as 0, whatever it holds."""
    start = 2 if first_is_zero else 1
    decreases = torch.zeros_like(offsets, dtype=torch.bool)
    torch.lt(offsets[..., start:], offsets[..., start - 1 : -1], out=decreases[..., start:])
    return decreases
