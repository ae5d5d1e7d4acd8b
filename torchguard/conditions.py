"""What an op requires of the values in a tensor, and the cheap test of it."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence

import torch


class Condition(NamedTuple):
    """Every element of `values` equals `ignore` or lies in [low, high]. NaN does not.

    The fields after `ignore` are read only to explain a failure.
    """

    kind: str  # selects the wording and the hints
    argument: str
    values: torch.Tensor
    low: float = 0
    high: float = math.inf
    marked: torch.Tensor | None = None  # the bad elements, where a range cannot tell them; replaces the range
    ignore: int | None = None
    subject: torch.Tensor | None = None  # the tensor whose size sets the range
    dim: int | None = None
    origin: torch.Tensor | None = None  # the argument, where `values` was computed from it
    index_error: bool | Callable[[int], bool] = False  # whether the CPU raises IndexError for a bad value

    def is_bad(self, values: torch.Tensor) -> torch.Tensor:
        values = widened(values)
        bad = ~(values >= self.low)
        if self.high != math.inf:
            bad |= values > self.high
        return bad if self.ignore is None else bad & (values != self.ignore)


def widened(values: torch.Tensor) -> torch.Tensor:
    """Comparing a narrow integer tensor with a number would wrap the number: -100 would match 156."""
    if values.is_floating_point():
        return values if values.element_size() >= 4 else values.float()
    return values.long()


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """Undo `expand`, so that an index broadcast over 32 features is read once and not 32 times."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]


def _extremes(condition: Condition) -> Sequence[torch.Tensor]:
    if condition.marked is not None:
        any_marked = condition.marked.any()
        return any_marked, any_marked
    values = compact(condition.values)
    if not hasattr(torch, "aminmax"):  # on these releases `min` and `max` may each wait for the device
        out_of_range_if_bad = condition.low - condition.is_bad(values).any().long()
        return out_of_range_if_bad, out_of_range_if_bad
    if condition.ignore is not None:
        values = values.long()
        values = values.masked_fill(values == condition.ignore, condition.low)
    return torch.aminmax(values)


def suspects(conditions: Sequence[Condition]) -> list[Condition]:
    """The conditions that may be violated, found with one read from the device for all of them."""
    on_host = [condition for condition in conditions if condition.values.device.type == "cpu"]
    on_device = [condition for condition in conditions if condition.values.device.type != "cpu"]
    extremes = [extreme.item() for condition in on_host for extreme in _extremes(condition)]
    if on_device:
        extremes += torch.stack([extreme for condition in on_device for extreme in _extremes(condition)]).tolist()
    return [
        condition
        for condition, least, most in zip(on_host + on_device, extremes[::2], extremes[1::2])
        if (most if condition.marked is not None else not condition.low <= least <= most <= condition.high)
    ]
