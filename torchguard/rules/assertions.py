"""The program's own asserts on the device."""

from __future__ import annotations

from typing import Iterator

from torch import Tensor

from ..checks.conditions import Condition
from ..checks.value_rule import value_rule
from ..explain.kinds import Kind


@value_rule("assert_async", "", "input", cpu_checks=True)
def assert_async(input: Tensor, assert_msg: str = "") -> Iterator[Condition]:
    """The asynchronous assert, in eager code: its one element is not 0."""
    if input.numel() == 1:
        yield Condition(Kind.ASSERTION, "input", input, marked=input == 0, remark=assert_msg)
