"""One hook, as the front's C++ reads it."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from ..checks import enforcing
from ..checks.guarded_call import GuardedCall
from ..checks.rule import FastPath, ValueRule
from ..reroute.rule import FallbackRule
from ..reroute.sizes import Factor
from ..runtime import internals
from ..runtime.calls import Rule
from ..state.policy import Policy
from .links import callback

PYTHON_OPS = "torchguard_front"  # the namespace of the ops by which a call gets back into Python


class Hook:
    def __init__(self, op: Any, rule: Rule, key: str) -> None:
        self.op_name, self.op_path, self.key = op.name(), f"torch.ops.{op}", key
        self.python_op_name = op.__name__.replace(".", "__")
        self.python_op = f"{PYTHON_OPS}::{self.python_op_name}"
        self.rule_name, self._parameters = rule.name, rule.argument_names

    def position(self, parameter: str | None) -> int | None:
        return None if parameter is None else self._parameters.index(parameter)


class ValueHook(Hook):
    def __init__(self, op: Any, rule: ValueRule, key: str, fast_path: FastPath) -> None:
        super().__init__(op, rule, key)
        self.ranges, self.unless = fast_path.ranges, tuple(map(callback, fast_path.unless))
        self.cpu_kernel_is_the_check = rule.cpu_checks and not internals.dispatch.writes_to_arguments(op)
        self.kernel_asserts = fast_path.has_assert and enforcing.CAN_ASSERT and not rule.always_syncs
        self.is_reshaped = rule.reshaped
        call = GuardedCall(rule, self.op_path, (), {})

        def could_not_check(policy: Policy, error: Exception) -> None:
            enforcing.could_not_check(policy, call, error)

        self.could_not_check = callback(could_not_check)


class SizeTest(NamedTuple):
    factors: Sequence[Factor]
    below: float  # what their product has to be


class SizeHook(Hook):
    def __init__(self, op: Any, rule: FallbackRule, key: str) -> None:
        super().__init__(op, rule, key)
        self.is_counted, self.is_composite = rule.is_counted, internals.dispatch.is_composite(op)
        self.concerns_cpu, self.concerns_gpu = rule.concerns(on_cpu=True), rule.concerns(on_cpu=False)
        self.tests = [
            SizeTest(bound.factors, threshold / bound.times)
            for measure, threshold in rule.thresholds.items()
            for bound in rule.sizes.upper_bounds[measure]
        ]


def describe(op: Any, rule: Rule, key: str) -> Hook | None:
    """None unless the rule has a fast path."""
    if isinstance(rule, ValueRule):
        return None if rule.fast_path is None else ValueHook(op, rule, key, rule.fast_path)
    assert isinstance(rule, FallbackRule)
    has_bounds = not rule.recovers and rule.thresholds.keys() <= rule.sizes.upper_bounds.keys()
    return SizeHook(op, rule, key) if has_bounds else None
