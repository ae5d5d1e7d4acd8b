"""Ops that divide a tensor into runs, by counts or by offsets."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

from ..conditions import Condition
from .checking import INT_OR_LONG, checks


def offsets_conditions(offsets: Tensor, entries: int, first_is_zero: bool = False) -> Iterator[Condition]:
    yield Condition("offset", "offsets", offsets, 0, entries)
    start = 2 if first_is_zero else 1  # embedding_bag on CUDA reads its first offset as 0, whatever it holds
    decreases = torch.zeros_like(offsets, dtype=torch.bool)
    decreases[..., start:] = offsets[..., start:] < offsets[..., start - 1 : -1]
    yield Condition("order", "offsets", offsets, marked=decreases)


@checks("segment_reduce", "segment_reduce segment_reduce.out")
def segment_reduce(
    data: Tensor, reduce: str, *, lengths: Tensor | None = None, offsets: Tensor | None = None, axis: int = 0, **_: Any
) -> Iterator[Condition]:
    """`segment_reduce`: lengths are not negative and stay within the data; so do offsets, which do not decrease."""
    runs = lengths if offsets is None else offsets
    if runs is None or runs.dtype not in INT_OR_LONG or not -data.dim() <= axis < data.dim():
        return
    if runs.dim() != axis % data.dim() + 1 or runs.device != data.device:
        return
    if offsets is not None:
        yield from offsets_conditions(offsets, data.size(axis))
    else:
        yield Condition("not_negative", "lengths", runs)
        yield Condition(
            "length_total", "lengths", runs.sum(-1), 0, data.size(axis), subject=data, dim=axis, origin=runs
        )


def _repeats_conditions(repeats: Tensor, copies: int, output_size: int | None) -> Iterator[Condition]:
    if output_size is not None and repeats.dtype in INT_OR_LONG and repeats.numel() * copies:
        yield Condition("not_negative", "repeats", repeats)
        yield Condition("repeat_total", "repeats", repeats.sum() * copies, output_size, output_size, origin=repeats)


@checks("repeat_interleave", "repeat_interleave.self_Tensor", above_autograd=True)
def repeat_interleave(
    input: Tensor, repeats: Tensor, dim: int | None = None, *, output_size: int | None = None
) -> Iterator[Condition]:
    """`repeat_interleave` with `output_size`: repeats are not negative and add up to it."""
    if repeats.dim() <= 1 and (dim is None or -input.dim() <= dim < input.dim()):
        size = input.numel() if dim is None else input.size(dim)
        if repeats.numel() in (1, size):
            yield from _repeats_conditions(repeats, size if repeats.numel() == 1 else 1, output_size)


@checks("repeat_interleave", "repeat_interleave.Tensor repeat_interleave.Tensor_out")
def repeated_positions(repeats: Tensor, *, output_size: int | None = None, **out: Any) -> Iterator[Condition]:
    if repeats.dim() == 1:
        yield from _repeats_conditions(repeats, 1, output_size)
