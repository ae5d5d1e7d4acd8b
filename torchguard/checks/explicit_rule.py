"""Declaring a rule that Python code asks for, ahead of a kernel that torch's dispatcher never sees."""

from __future__ import annotations

from typing import Callable

from .value_rule import Conditions, ValueRule


def explicit_rule(name: str, schema: str, reads: str) -> Callable[[Conditions], ExplicitRule]:
    """As `value_rule`. `schema` lists the function's arguments for the op that stands for it in a compiled graph."""
    return lambda conditions: ExplicitRule(name, schema, conditions, reads)


class ExplicitRule(ValueRule):
    is_explicit = True

    def __init__(self, name: str, schema: str, conditions: Conditions, reads: str) -> None:
        self.op_name = conditions.__name__  # also in messages
        self.schema, self.op_path = schema, f"torch.ops.torchguard.{self.op_name}.default"
        super().__init__(name, f"torchguard::{self.op_name}", conditions, reads)
