"""Lets the calls of ordinary size through, and hands the others to a detour."""

from __future__ import annotations

from typing import Any, Hashable

from ..runtime import internals
from ..runtime.calls import Args, Call, Options, current_policy
from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..state import faults
from .limit_rule import LimitRule
from .sizes import Sizes

_MOST_KEYS = 1024  # for each op; a cache that grows with every token gives new ones without end


class Gate:
    """For one op on one backend."""

    def __init__(self, rule: LimitRule, call: Call) -> None:
        self._rule, self._call, self._rows = rule, call, rule.limits
        self._floors: dict[str, float] = {}  # for each measure, the least value at which some row applies
        for row in self._rows:
            self._floors[row.measure] = min(row.at, self._floors.get(row.measure, row.at))
        bounded = {*rule.sizes.bounded_by_elements, *(["elements"] if rule.sizes.elements is Sizes.elements else [])}
        self._least_size = min(self._floors.values()) if self._floors and bounded >= set(self._floors) else None
        self._key_of = rule.sizes.key_of if HAS_DISPATCHER_HOOKS else None  # only the dispatcher has checked the types
        self._ordinary_keys: set[Hashable] = set()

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
        if self._least_size is not None:
            return bool(args[0].numel() < self._least_size)
        if self._key_of is None:
            return self._is_below_every_floor(args, kwargs)
        key = self._key_of(*args)
        if key in self._ordinary_keys:
            return True
        if not self._is_below_every_floor(args, kwargs):
            return False
        if len(self._ordinary_keys) >= _MOST_KEYS:
            self._ordinary_keys.clear()
        self._ordinary_keys.add(key)
        return True

    def _is_below_every_floor(self, args: Args, kwargs: Options) -> bool:
        try:
            sizes = self._rule.sizes(*args, **kwargs)
            return all(getattr(sizes, measure) < floor for measure, floor in self._floors.items())
        except Exception as error:
            faults.absorb(error, f"measuring a call for {self._rule.name}")
            return True
