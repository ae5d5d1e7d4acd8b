"""Private attributes of tensors."""

from __future__ import annotations

import torch

from .names import private

private("torch.Tensor._base", (1, 5))
private("torch.Tensor._version", (1, 5))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, with no collective."""
    return getattr(tensor, "_local_tensor", tensor)


def version_of(tensor: torch.Tensor) -> int | None:
    """It changes with each write in place."""
    return None if hasattr(tensor, "is_inference") and tensor.is_inference() else tensor._version


def is_flattened_by_fsdp(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def parts_of_sparse(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The index tensors and the values, in the constructor's order, without coalescing."""
    if tensor.is_sparse:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
