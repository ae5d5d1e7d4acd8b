"""An exact account of the bad values in a tensor, taken on the CPU a chunk at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Sequence

import torch

from ..conditions import Condition, compact, widened

CHUNK = 1 << 20
FEW = 5  # distinct values worth listing


@dataclass
class Survey:
    value: float = 0  # the first bad one
    position: tuple[int, ...] = ()
    count: int = 0
    not_finite: int = 0
    least: float = math.inf  # of the finite bad values
    most: float = -math.inf
    distinct: set[float] = field(default_factory=set)  # of the finite bad values; stops growing beyond FEW
    least_valid: float = math.inf
    most_valid: float = -math.inf

    @property
    def few(self) -> list[float]:
        """The distinct bad values, or nothing if they are many or not all finite."""
        return sorted(self.distinct) if len(self.distinct) <= FEW and not self.not_finite else []

    def add(self, bad: torch.Tensor, valid: torch.Tensor) -> None:
        self.count += len(bad)
        if bad.is_floating_point():
            finite = bad[torch.isfinite(bad)]
            self.not_finite += len(bad) - len(finite)
            bad = finite
        if len(bad):
            least, most = bad.min().item(), bad.max().item()
            self.least, self.most = min(self.least, least), max(self.most, most)
            if len(self.distinct) <= FEW:
                self.distinct.update([least] if least == most else bad.unique()[: FEW + 1].tolist())
        if len(valid):
            self.least_valid = min(self.least_valid, valid.min().item())
            self.most_valid = max(self.most_valid, valid.max().item())


def unravel(flat: int, shape: Sequence[int]) -> tuple[int, ...]:
    position = []
    for size in reversed(shape):
        flat, coordinate = divmod(flat, size)
        position.append(coordinate)
    return tuple(reversed(position))


def ravel(position: Sequence[int], shape: Sequence[int]) -> int:
    flat = 0
    for coordinate, size in zip(position, shape):
        flat = flat * size + coordinate
    return flat


def take_survey(condition: Condition) -> Survey:
    values = condition.values.detach()
    if condition.marked is None:
        values = compact(values)
    flat = values.reshape(-1)
    marked = None if condition.marked is None else condition.marked.reshape(-1)
    survey = Survey()
    for start in range(0, len(flat), CHUNK):
        chunk = widened(flat[start : start + CHUNK].cpu())
        bad = condition.is_bad(chunk) if marked is None else marked[start : start + CHUNK].cpu()
        if not survey.count and bad.any():
            first = int(torch.nonzero(bad, as_tuple=True)[0][0])
            survey.value, survey.position = chunk[first].item(), unravel(start + first, values.shape)
        valid = ~bad if condition.ignore is None else ~bad & (chunk != condition.ignore)
        survey.add(chunk[bad], chunk[valid])
    copies = condition.values.numel() // len(flat)
    survey.count *= copies
    survey.not_finite *= copies
    return survey
