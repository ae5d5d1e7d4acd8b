"""One hook, as the front's C++ reads it."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from ...checks import enforcing
from ...checks.request import Request
from ...checks.screens import Screen
from ...checks.value_rule import ValueRule
from ...reroute.ceilings import Factor
from ...reroute.limit_rule import LimitRule
from ...runtime import internals
from ...runtime.calls import Rule
from ...state.policy import Policy
from .links import callback

TWINS = "torchguard_front"  # the namespace of the ops by which a call gets back into Python


class Hook:
    def __init__(self, op: Any, rule: Rule, key: str) -> None:
        self.op_name, self.op_path, self.key = op.name(), f"torch.ops.{op}", key
        self.twin_name = op.__name__.replace(".", "__")
        self.twin = f"{TWINS}::{self.twin_name}"
        self.rule_name, self._parameters = rule.name, rule.argument_names

    def position(self, parameter: str | None) -> int | None:
        return None if parameter is None else self._parameters.index(parameter)


class ValueHook(Hook):
    def __init__(self, op: Any, rule: ValueRule, key: str, screen: Screen) -> None:
        super().__init__(op, rule, key)
        self.ranges, self.unless = screen.ranges, tuple(map(callback, screen.unless))
        self.cpu_kernel_is_the_check = rule.cpu_checks and not internals.dispatch.writes_to_arguments(op)
        self.kernel_asserts = screen.has_assert and enforcing.CAN_ASSERT and not rule.keeps_its_wait
        self.is_reshaped = rule.reshaped
        request = Request(rule, self.op_path, (), {})

        def could_not_screen(policy: Policy, error: Exception) -> None:
            enforcing.could_not_screen(policy, request, error)

        self.could_not_screen = callback(could_not_screen)


class SizeTest(NamedTuple):
    factors: Sequence[Factor]
    below: float  # what their product has to be


class SizeHook(Hook):
    def __init__(self, op: Any, rule: LimitRule, key: str) -> None:
        super().__init__(op, rule, key)
        self.is_counted, self.is_composite = not rule.inner, internals.dispatch.is_composite(op)
        self.tests = [
            SizeTest(ceiling.factors, floor / ceiling.times)
            for measure, floor in rule.floors.items()
            for ceiling in rule.sizes.ceilings[measure]
        ]


def describe(op: Any, rule: Rule, key: str) -> Hook | None:
    """None unless the rule has a screen."""
    if isinstance(rule, ValueRule):
        return None if rule.screen is None else ValueHook(op, rule, key, rule.screen)
    assert isinstance(rule, LimitRule)
    has_ceilings = not rule.recovers and rule.floors.keys() <= rule.sizes.ceilings.keys()
    return SizeHook(op, rule, key) if has_ceilings else None
