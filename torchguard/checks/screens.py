"""What a rule on values tells the compiled front: which argument holds its indices, and where their bound comes from.

A screen may only be stricter than its rule. What it does not pass goes to the rule.
"""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

from ..explain.kinds import Kind


class Range(NamedTuple):
    """It stands for one condition, on int32 or int64 values. The strings but `argument` are the rule's parameters."""

    kind: Kind
    argument: str  # as the message calls it
    values: str  # a tensor, or a list that has a tensor, a mask or None for each dimension
    size_of: str | None = None  # the values lie in [0, n), where n is a size of this tensor
    dim: int = 0
    dim_in: str | None = None  # in place of `dim`
    wraps: bool = False  # in [-n, n)
    may_equal_the_size: bool = False
    ignore_in: str | None = None
    ascends: bool = False
    # The rest goes only into a record, which has to be the one that the condition would give.
    shows_subject: bool = True
    shows_dim: bool = False
    never_read: tuple[int, ...] = ()
    last_is_unread_if: str | None = None


class Screen(NamedTuple):
    ranges: Sequence[Range]  # in the order of the rule's conditions
    unless: Sequence[Callable[[], bool]] = ()  # if one is true, the conditions on a GPU may be others than these
    has_assert: bool = True
