"""Grouped matmuls, as in a mixture of experts."""

from __future__ import annotations

import functools
from typing import Any, Iterator

import torch
from torch import Tensor

from ..checks.conditions import Condition
from ..checks.rule import value_rule
from ..messages.kinds import Kind
from ..runtime.installed import BUILD
from .segments import offsets_conditions

_BFLOAT16_IN_16_BYTES = 8


def _grouped_size(a: Tensor, b: Tensor) -> int | None:
    """Of the dimension that the offsets divide. None if the operands' ranks take no offsets."""
    ranks = a.dim(), b.dim()
    if ranks == (2, 2):
        return a.size(1) * (2 if "float4" in str(a.dtype) else 1)  # two of those to an element
    return a.size(0) if ranks == (2, 3) else b.size(1) if ranks == (3, 2) else None


def _group_offsets(a: Tensor, b: Tensor, offs: Tensor | None, is_fused: bool) -> list[Condition]:
    size = _grouped_size(a, b)
    if offs is None or offs.dim() != 1 or offs.dtype != torch.int32 or size is None:
        return []
    return [condition._replace(has_assert=is_fused) for condition in offsets_conditions(offs, size, "offs")]


def _has_fused_kernel(a: Tensor) -> bool:
    """On other cards torch reads the offsets itself, and multiplies one group at a time, whatever its size."""
    return a.is_cuda and torch.version.hip is None and _capability(a.device) in (9, 10)


@functools.lru_cache(maxsize=None)
def _capability(device: torch.device) -> int:
    return int(torch.cuda.get_device_capability(device)[0])


def _needs_aligned_groups(a: Tensor, b: Tensor) -> bool:
    """The fused kernel asserts it where a group begins within a row of memory: of an operand, or of the result."""
    if not isinstance(a, Tensor) or BUILD.release < (2, 11):  # Inductor's own kernel; or asserts that are not known
        return False
    a_is_row_major, b_is_row_major = a.stride(-1) == 1, b.stride(-1) == 1
    if a.dim() == b.dim():
        return a_is_row_major or not b_is_row_major
    return a.dim() == 3 or not a_is_row_major


@value_rule("grouped_mm", "_grouped_mm", "offs")
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None, *_: Any, **__: Any
) -> Iterator[Condition]:
    """`grouped_mm`, `scaled_grouped_mm`: offsets stay within the grouped dimension and do not decrease. Each group but
    the last is a multiple of 16 bytes, for the layouts and cards whose kernel needs that."""
    is_fused = a.dtype == b.dtype == (out_dtype or a.dtype) == torch.bfloat16 and _has_fused_kernel(a)
    conditions = _group_offsets(a, b, offs, is_fused)
    yield from conditions
    if offs is not None and conditions and is_fused and _needs_aligned_groups(a, b):
        is_misaligned = offs % _BFLOAT16_IN_16_BYTES != 0
        is_misaligned[-1:].zero_()  # nothing begins where the last group ends
        yield Condition(Kind.ALIGNMENT, "offs", offs, high=_BFLOAT16_IN_16_BYTES, marked=is_misaligned)


@value_rule("grouped_mm", "_scaled_grouped_mm", "offs")
def scaled_grouped_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any
) -> Iterator[Condition]:
    yield from _group_offsets(a, b, offs, is_fused=_has_fused_kernel(a))
