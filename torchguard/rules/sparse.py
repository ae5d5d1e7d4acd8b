"""Sparse tensors, where the user builds them. Those that torch builds for itself go through other ops."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from ..checks.conditions import INT_OR_LONG, Condition
from ..checks.rule import value_rule
from ..messages.kinds import Kind
from .segments import offsets_conditions


@value_rule("sparse", "", "indices", always_syncs=True)
def coo(indices: Tensor, values: Tensor, size: Sequence[int], **_: Any) -> Iterator[Condition]:
    """`sparse_coo_tensor`: each index lies within its dimension."""
    if indices.dim() == 2 and len(indices) <= len(size):
        dims = torch.arange(len(indices), device=indices.device)[:, None]
        for dim, length in enumerate(size[: len(indices)]):
            condition = Condition(Kind.SPARSE_INDEX, "indices", indices, low=0, high=length - 1, dim=dim)
            yield condition._replace(marked=condition.is_bad(indices) & (dims == dim))


@value_rule("sparse", "", "compressed plain", always_syncs=True)
def compressed(
    compressed: Tensor, plain: Tensor, values: Tensor, size: Sequence[int], *, layout: torch.layout, **_: Any
) -> Iterator[Condition]:
    """The compressed layouts: offsets do not decrease or pass the values, and each index lies within its dimension."""
    by_rows, batch_dims = layout in (torch.sparse_csr, torch.sparse_bsr), compressed.dim() - 1
    is_blocked = layout in (torch.sparse_bsr, torch.sparse_bsc)
    if plain.dtype not in INT_OR_LONG or plain.dim() != compressed.dim() or len(size) < batch_dims + 2:
        return
    if not plain.dim() or values.dim() < batch_dims + 1 + 2 * is_blocked:
        return
    dim = batch_dims + by_rows
    length = size[dim] // (values.size(dim + 1) or 1) if is_blocked else size[dim]
    offsets_name, index_name = ("crow_indices", "col_indices") if by_rows else ("ccol_indices", "row_indices")
    yield from offsets_conditions(compressed, plain.size(-1), offsets_name)
    yield Condition(Kind.SPARSE_INDEX, index_name, plain, low=0, high=length - 1, dim=dim)
