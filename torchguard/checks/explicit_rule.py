"""Declaring a rule that Python code asks for, ahead of a kernel that torch's dispatcher never sees."""

from __future__ import annotations

from typing import Callable, NamedTuple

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


class LibraryFunction(NamedTuple):
    """A function of someone else's, ahead of which an explicit rule is asked for."""

    rule: ExplicitRule
    places: str  # each is module:path
    passes: dict[str, str]  # for an argument of the rule, the function's parameter
    others: str  # its other parameters. One that is not listed might change what is valid, so the call goes unchecked
    imported_by: str = ""  # a module that calls the function through a name of its own
