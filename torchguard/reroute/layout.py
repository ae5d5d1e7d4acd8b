"""Giving a rerouted call's results and gradients the strides of the whole call's, since programs `view` them."""

from __future__ import annotations

from typing import Any, List, Sequence

import torch
from torch import Tensor

from ..runtime.tensors import compact, needs_grad

Order = List[int]  # a tensor's dimensions as they lie in memory, outermost first

# Up to four dimensions, `cat` has a kernel that some releases get wrong for large or for many parts. With five it may
# choose channels_last. From six on it copies one part after the other.
_PLAIN_CAT_RANK = 6


def order_of(piece: Tensor, tie_strides: Sequence[int]) -> Order:
    """Between dimensions of size 1 the strides cannot tell. They go by `tie_strides`, or else by number."""
    strides, sizes = piece.stride(), piece.shape
    ties = tie_strides if len(tie_strides) == piece.dim() else [0] * piece.dim()
    return sorted(range(piece.dim()), key=lambda dim: (-strides[dim], sizes[dim] == 1, -ties[dim]))


def inverse(order: Order) -> Order:
    return [order.index(dim) for dim in range(len(order))]


def concatenate(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat`, for contiguous parts and a `dim` that is not negative."""
    extra = _extra_dims(parts[0])
    return _lowered(torch.cat([part[(None,) * extra] for part in parts], dim + extra), extra)


def cut(tensor: Tensor, size: int, dim: int, tie_strides: Sequence[int]) -> list[Tensor]:
    """`tensor.split`, whose backward pass would join the gradients by `cat`, and into a contiguous whole."""
    extra = _extra_dims(tensor)

    def lay_out(wholes: Sequence[Any], gradients: Sequence[Any]) -> tuple[Tensor] | None:
        (whole,), piece = wholes, next((gradient for gradient in gradients if gradient is not None), None)
        if whole is None or piece is None:
            return None
        order = [*range(extra), *(extra + dim for dim in order_of(_lowered(piece, extra), tie_strides))]
        in_order = whole.permute(order)
        # Through one dimension, because `contiguous()` would leave the strides of those of size 1 as they are.
        return (in_order.reshape(-1).view(in_order.shape).permute(inverse(order)),)

    pieces = tensor[(None,) * extra].split(size, dim % tensor.dim() + extra)
    if pieces[0].grad_fn is not None:
        pieces[0].grad_fn.register_hook(lay_out)
    return [_lowered(piece, extra) for piece in pieces]


def _extra_dims(tensor: Tensor) -> int:
    return max(0, _PLAIN_CAT_RANK - tensor.dim())


def _lowered(tensor: Tensor, extra: int) -> Tensor:
    for _ in range(extra):
        tensor = tensor.squeeze(0)  # indexing would copy the gradient
    return tensor


def reach(tensor: Tensor) -> int:
    """How many elements the last one lies past the first."""
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def within_reach(tensor: Tensor, limit: float) -> Tensor:
    """A piece is a view with the whole's strides, and a kernel's 32-bit offsets go by those. Close its gaps."""
    if reach(tensor) < limit:
        return tensor
    # An expanded tensor that needs a gradient is copied in full, since each of its elements has its own.
    stored = tensor if needs_grad(tensor) else compact(tensor)
    if stored.numel() > limit:
        return tensor
    order = order_of(stored, tensor.stride())
    return stored.permute(order).contiguous().permute(inverse(order)).expand(tensor.shape)


def is_taken_for_channels_last(tensor: Tensor) -> bool:
    """As torch's kernels decide it: by the order of the strides, even if there are gaps or a size is 1."""
    if tensor.dim() not in (4, 5) or not tensor.numel():
        return False
    strides, inside_out = tensor.stride(), [1, *range(tensor.dim() - 1, 1, -1)]
    ends = [strides[dim] * tensor.size(dim) for dim in inside_out]
    return 0 < strides[1] != ends[-1] and all(end <= strides[dim] for end, dim in zip(ends, [*inside_out[1:], 0]))


def channels_last(tensor: Any) -> Any:
    """`contiguous` would leave the strides of one channel or one pixel, by which the next op picks its layout."""
    return tensor if tensor is None else tensor.clone(memory_format=torch.channels_last)


def contiguous(tensor: Any) -> Any:
    return tensor if tensor is None else tensor.clone(memory_format=torch.contiguous_format)
