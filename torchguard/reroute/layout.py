"""Giving a rerouted call's results and gradients the strides of the whole call's, since programs `view` them."""

from __future__ import annotations

from typing import Any, List, Sequence

import torch
from torch import Tensor

Order = List[int]  # a tensor's dimensions as they lie in memory, outermost first


def order_of(piece: Tensor, tie_strides: Sequence[int]) -> Order:
    """Between dimensions of size 1 the strides cannot tell. They go by `tie_strides`, or else by number."""
    strides, sizes = piece.stride(), piece.shape
    ties = tie_strides if len(tie_strides) == piece.dim() else [0] * piece.dim()
    return sorted(range(piece.dim()), key=lambda dim: (-strides[dim], sizes[dim] == 1, -ties[dim]))


def inverse(order: Order) -> Order:
    return [order.index(dim) for dim in range(len(order))]


def join_gradients_in_their_layout(pieces: Sequence[Tensor], tie_strides: Sequence[int]) -> None:
    """For the pieces of one `split`, whose backward pass would make a contiguous whole of their gradients."""

    def lay_out(wholes: Sequence[Any], gradients: Sequence[Any]) -> tuple[Tensor] | None:
        (whole,), piece = wholes, next((gradient for gradient in gradients if gradient is not None), None)
        if whole is None or piece is None:
            return None
        order = order_of(piece, tie_strides)
        in_order = whole.permute(order)
        # Through one dimension, because `contiguous()` would leave the strides of those of size 1 as they are.
        return (in_order.reshape(-1).view(in_order.shape).permute(inverse(order)),)

    if pieces[0].grad_fn is not None:
        pieces[0].grad_fn.register_hook(lay_out)


def channels_last(tensor: Any) -> Any:
    """`contiguous` would leave the strides of one channel or one pixel, by which the next op picks its layout."""
    return tensor if tensor is None else tensor.clone(memory_format=torch.channels_last)
