"""Embedding tables."""

from __future__ import annotations

from typing import Any, Iterator

from torch import Tensor

from .. import callers
from ..conditions import Condition
from .checking import INT_OR_LONG, checks
from .segments import offsets_conditions


def _looks_up(weight: Tensor, ids: Tensor) -> bool:
    return weight.dim() == 2 and ids.dtype in INT_OR_LONG and ids.device == weight.device


def _ids(weight: Tensor, ids: Tensor, **details: Any) -> Condition:
    return Condition("id", "input", ids, 0, weight.size(0) - 1, subject=weight)._replace(**details)


def _checked_before_renorm() -> bool:
    frame = callers.functional_frame()
    return frame is not None and frame.f_code.co_name == "embedding" and frame.f_locals["max_norm"] is not None


@checks("embedding", "embedding embedding.out", cpu_checks=True)
def embedding(weight: Tensor, input: Tensor, *_: Any, **out: Any) -> Iterator[Condition]:
    """`embedding`: each id lies in [0, rows). -1 is refused even when it is the `padding_idx`."""
    if _looks_up(weight, input) and weight.size(1) and not _checked_before_renorm():
        yield _ids(weight, input, index_error=True)


@checks("embedding", "embedding_renorm_")
def embedding_renorm(weight: Tensor, input: Tensor, *_: Any) -> Iterator[Condition]:
    """With `max_norm`, the ids are checked before any weight is rewritten."""
    if _looks_up(weight, input):
        rows, lookup = weight.size(0), callers.functional_name()
        low = 0 if lookup else -rows  # on its own it counts from the end; the lookup that follows does not
        yield _ids(weight, input, low=low, index_error=lambda id: lookup != "embedding_bag" or not -rows <= id < rows)


@checks("embedding_bag", "_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    input: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    *_: Any,
) -> Iterator[Condition]:
    """`embedding_bag`: each id lies in [0, rows); offsets stay within the input and do not decrease."""
    if not _looks_up(weight, input) or offsets.dim() != 1 or offsets.dtype not in INT_OR_LONG:
        return
    if input.dim() != 1 or offsets.device != input.device or len(offsets) <= include_last_offset:
        return
    yield from offsets_conditions(offsets, len(input), first_is_zero=True)
    ids = _ids(weight, input)
    if include_last_offset and input.device.type == "cpu" and 0 <= int(offsets[-1]) < len(input):
        ids = ids._replace(values=input[: int(offsets[-1])], origin=input)  # the CPU stops at the last offset
    yield ids
