"""The program's own asserts."""

from __future__ import annotations

from typing import Iterator

from torch import Tensor

from ..checks.conditions import Condition
from ..checks.rule import explicit_rule, value_rule
from ..messages.invocation import Invocation
from ..messages.kinds import Kind


@value_rule("assert_async", "", "input", cpu_checks=True)
def assert_async(input: Tensor, assert_msg: str = "") -> Iterator[Condition]:
    """The asynchronous assert, in eager code: its one element is not 0."""
    if input.numel() == 1:
        yield Condition(Kind.ASSERTION, "input", input, marked=input == 0, remark=assert_msg)


@explicit_rule("check_indices", "Tensor values, SymInt size, SymInt? ignore, str name", "values")
def check_indices(values: Tensor, size: int, ignore: int | None, name: str) -> Iterator[Condition]:
    """`torchguard.check_indices`: each value equals `ignore` or lies in [0, size)."""
    call, given = as_check_indices(values, size, ignore, name), None
    if not values.dtype.is_signed and values.element_size() > 1:
        given, values = values, values.long()  # torch has few kernels for these
        ignore = None if ignore is not None and ignore < 0 else ignore  # which a huge value would now equal
    high = min(size, 2**63) - 1 if isinstance(size, int) else size - 1
    yield Condition(Kind.STATED_INDEX, name, values, low=0, high=high, ignore=ignore, derived_from=given, shown_by=call)


def as_check_indices(values: Tensor, size: int, ignore: int | None, name: str) -> Invocation:
    return Invocation("torchguard.check_indices", ("values", "size"), (values, size), {"ignore": ignore, "name": name})
