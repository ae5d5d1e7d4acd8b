"""For `quick=True`: whether a batch holds anything unlike those that have passed."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from ..introspect.objects import Path
from ..runtime.tensors import extremes, widened
from ..samples.parts import Part, parts_of

# An ignore_index of 255 or -100 passes, though the values between it and the classes would not. So the values at each
# end count one by one, and only the range within them counts whole.
_END_VALUES = 4


class _Passed:
    """Of one field."""

    def __init__(self, rank: int) -> None:
        self._shortest, self._longest = [math.inf] * rank, [0.0] * rank
        self._last_shape: Sequence[int] | None = None
        self._low, self._high = math.inf, -math.inf
        self._ends: set[int] = set()
        self._is_continuous = False

    def covers(self, values: Tensor) -> bool:
        sizes = zip(self._shortest, values.shape, self._longest)
        if values.shape != self._last_shape and not all(least <= size <= most for least, size, most in sizes):
            return False
        if not values.numel():
            return True
        least, most = extremes(values)
        if self._low <= least and most <= self._high:
            return True
        if not self._ends or math.isnan(least):
            return False
        return self._ends.issuperset(values[(values < self._low) | (values > self._high)].unique().tolist())

    def add(self, values: Tensor) -> None:
        self._last_shape = values.shape
        self._shortest = list(map(min, self._shortest, values.shape))
        self._longest = list(map(max, self._longest, values.shape))
        if not values.numel():
            return
        self._is_continuous |= values.is_floating_point() and not _are_whole(values)
        if self._is_continuous:
            self._ends.clear()
            least, most = extremes(values)
            self._low, self._high = min(self._low, least), max(self._high, most)  # a NaN changes neither
        else:
            self._add_integers(values.long().unique().tolist())

    def _add_integers(self, distinct: list[int]) -> None:
        known = sorted(self._ends.union(distinct[:_END_VALUES], distinct[-_END_VALUES:]))
        self._ends = {*known[:_END_VALUES], *known[-_END_VALUES:]}
        middle = known[len(known) // 2]
        is_few = len(known) < 2 * _END_VALUES
        low, high = (middle, middle) if is_few else (known[_END_VALUES - 1], known[-_END_VALUES])
        while low - 1 in self._ends:
            low -= 1
        while high + 1 in self._ends:
            high += 1
        self._low, self._high = low, high


class Novelty:
    def __init__(self) -> None:
        self._passed: dict[tuple[Path, int, torch.dtype], _Passed] = {}

    def new_parts(self, batch: Any) -> list[Part] | None:
        """None if it is like those that have passed. Otherwise copies, since the step may change the batch."""
        parts = list(parts_of(batch))
        if parts and all(map(self._is_covered, parts)):
            return None
        return [part._replace(values=part.values.clone()) for part in parts]

    def _is_covered(self, part: Part) -> bool:
        passed = self._passed.get(_key(part))
        return passed is not None and passed.covers(_comparable(part.values))

    def add(self, parts: Sequence[Part]) -> None:
        for part in parts:
            self._passed.setdefault(_key(part), _Passed(part.values.dim())).add(_comparable(part.values))


def _key(part: Part) -> tuple[Path, int, torch.dtype]:
    return part.path, part.values.dim(), part.values.dtype


def _comparable(values: Tensor) -> Tensor:
    return values.long() if values.dtype == torch.bool else values


def _are_whole(values: Tensor) -> bool:
    """As labels are that are stored as floats."""
    values = widened(values)
    return bool((torch.isfinite(values) & (values == values.round())).all())
