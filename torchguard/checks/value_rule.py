"""Declaring a rule on values: a function that lists an op's conditions."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from ..runtime.calls import Rule
from .conditions import Condition
from .screens import Screen

Conditions = Callable[..., Iterable[Condition]]


def value_rule(name: str, ops: str, reads: str, **options: Any) -> Callable[[Conditions], ValueRule]:
    """Declare a rule on values. The function takes the op's arguments, and yields nothing if torch would reject their
    rank, shape or dtype. `reads` names those whose values it reads; in compiled code the others arrive as outlines.
    """
    return lambda conditions: ValueRule(name, ops, conditions, reads, **options)


class ValueRule(Rule):
    """Its options:

    cpu_checks: the CPU kernel safely rejects every bad value. Unless it writes to an argument, that kernel then is
        the check, and the conditions only explain its error.
    keeps_its_wait: the GPU kernel has no assert for some bad value, so a record of it would never be read.
    reshaped: the op gets a reshaped view of what the user passed.
    calls: rules whose ops this op calls. Where it is skipped, its hook keeps them from checking in its place.
    above_autograd: the op is made of others, so it is hooked before torch takes it apart.
    takes_sparse: it also concerns sparse COO tensors.
    waits_for_import: the library whose ops these are.
    behind: a limit rule for the same ops. An op has one hook, so that rule is served by this one's.
    screen: its conditions as data, by which the compiled front passes the ordinary calls.
    """

    checks_values = True

    def __init__(
        self,
        name: str,
        ops: str,
        conditions: Conditions,
        reads: str,
        *,
        cpu_checks: bool = False,
        keeps_its_wait: bool = False,
        reshaped: bool = False,
        above_autograd: bool = False,
        takes_sparse: bool = False,
        calls: str = "",
        waits_for_import: str = "",
        behind: Any = None,
        screen: Screen | None = None,
    ) -> None:
        super().__init__(name, ops, conditions)
        self.reads, self.calls = reads.split(), frozenset(calls.split())
        self.cpu_checks, self.keeps_its_wait, self.reshaped = cpu_checks, keeps_its_wait, reshaped
        self.above_autograd, self.takes_sparse = above_autograd, takes_sparse
        self.waits_for_import = tuple(waits_for_import.split())
        self.behind: Rule | None = behind
        self.screen = screen
