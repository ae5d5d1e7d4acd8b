"""From a rule and an op to the function that serves its calls."""

from __future__ import annotations

from ..checks import handlers as value_handlers
from ..checks.value_rule import ValueRule
from ..reroute.gate import Gate
from ..reroute.limit_rule import LimitRule
from ..runtime.calls import Call, Handler, Rule


def handler_for(rule: Rule, call: Call) -> Handler:
    if isinstance(rule, ValueRule):
        return value_handlers.handler_for(rule, call)
    assert isinstance(rule, LimitRule)
    return Gate(rule, call).handle
