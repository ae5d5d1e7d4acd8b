"""Lets the calls of ordinary size through, and hands the others to a detour."""

from __future__ import annotations

from typing import Any

from ..runtime import internals
from ..runtime.calls import Args, Call, Options, current_policy
from ..state import faults
from .limit_rule import LimitRule


class Gate:
    """For one op on one backend."""

    def __init__(self, rule: LimitRule, call: Call) -> None:
        self._rule, self._call, self._rows = rule, call, rule.limits
        self._floors = rule.floors

    def handle(self, args: Args, kwargs: Options) -> Any:
        active, rule = current_policy(), self._rule
        if active is None or rule.name in active.skip:
            return self._call(*args, **kwargs)
        if not rule.inner:
            active.count_check(rule.name)
        if not rule.recovers and self._is_ordinary(args, kwargs):
            return self._call(*args, **kwargs)
        from .detour import Detour

        with internals.modes.no_torch_function():
            return Detour(rule, self._rows, self._call, active, args, kwargs).serve()

    def _is_ordinary(self, args: Args, kwargs: Options) -> bool:
        try:
            sizes = self._rule.sizes(*args, **kwargs)
            return all(getattr(sizes, measure) < floor for measure, floor in self._floors.items())
        except Exception as error:
            faults.absorb(error, f"measuring a call for {self._rule.name}")
            return True
