"""Ops that divide a tensor into runs, by counts or by offsets."""

from __future__ import annotations

from typing import Any, Iterator

from torch import Tensor

from ..checks.conditions import INT_OR_LONG, Condition, decreases_in
from ..checks.rule import value_rule
from ..messages.kinds import Kind


def offsets_conditions(
    offsets: Tensor, entries: int, name: str = "offsets", first_is_zero: bool = False
) -> Iterator[Condition]:
    yield Condition(Kind.OFFSET, name, offsets, low=0, high=entries)
    yield Condition(Kind.ORDER, name, offsets, marked=decreases_in(offsets, first_is_zero))


@value_rule("segment_reduce", "segment_reduce segment_reduce.out", "lengths offsets", always_syncs=True)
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
        yield Condition(Kind.NOT_NEGATIVE, "lengths", runs)
        yield Condition(
            Kind.LENGTH_TOTAL,
            "lengths",
            runs.sum(-1),
            low=0,
            high=data.size(axis),
            subject=data,
            dim=axis,
            derived_from=runs,
        )


def _repeats_conditions(repeats: Tensor, copies: int, output_size: int | None) -> Iterator[Condition]:
    if output_size is not None and repeats.dtype in INT_OR_LONG and repeats.numel() * copies:
        yield Condition(Kind.NOT_NEGATIVE, "repeats", repeats)
        yield Condition(
            Kind.REPEAT_TOTAL,
            "repeats",
            repeats.sum() * copies,
            low=output_size,
            high=output_size,
            derived_from=repeats,
        )


@value_rule("repeat_interleave", "repeat_interleave.self_Tensor", "repeats", above_autograd=True, calls="index_select")
def repeat_interleave(
    input: Tensor, repeats: Tensor, dim: int | None = None, *, output_size: int | None = None
) -> Iterator[Condition]:
    """`repeat_interleave` with `output_size`: repeats are not negative and add up to it."""
    if repeats.dim() <= 1 and (dim is None or -input.dim() <= dim < input.dim()):
        size = input.numel() if dim is None else input.size(dim)
        if repeats.numel() in (1, size):
            yield from _repeats_conditions(repeats, size if repeats.numel() == 1 else 1, output_size)


@value_rule("repeat_interleave", "repeat_interleave.Tensor repeat_interleave.Tensor_out", "repeats")
def repeated_positions(repeats: Tensor, *, output_size: int | None = None, **out: Any) -> Iterator[Condition]:
    if repeats.dim() == 1:
        yield from _repeats_conditions(repeats, 1, output_size)
