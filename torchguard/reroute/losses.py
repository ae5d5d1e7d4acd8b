"""cross_entropy and nll_loss, with a reduction of our own."""

from __future__ import annotations

from typing import Any, Callable

import torch

from .split import Axis, first_piece, split

NONE, MEAN, SUM = range(3)  # how aten spells `reduction`


def loss_by_rows(
    loss: Callable[..., torch.Tensor],
    fits: Callable[..., bool],
    logits: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    *options: Any,
) -> torch.Tensor:
    """Compute the loss of each position in pieces, and reduce once: a mean of means would weigh them wrongly."""
    holds_probabilities = target.is_floating_point()
    dims = [0, *range(2, logits.dim())]
    axes = [Axis(logits.size(dim), (dim, dim if holds_probabilities else at, None), at) for at, dim in enumerate(dims)]

    def unreduced(*piece: torch.Tensor | None) -> torch.Tensor:
        return loss(*piece, NONE, ignore_index, *options)

    inputs = logits, target, weight
    losses: torch.Tensor = split(unreduced, inputs, axes, lambda shape: fits(*first_piece(inputs, axes, shape)))
    return losses if reduction == NONE else reduced(losses, target, weight, reduction, ignore_index)


def reduced(
    losses: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, reduction: int, ignore_index: int
) -> torch.Tensor:
    precise = torch.promote_types(losses.dtype, torch.float32)  # a half-precision sum overflows
    total = losses.sum(dtype=precise)
    if reduction == MEAN:
        total = total / (
            losses.numel() if target.is_floating_point() else total_weight(target, weight, ignore_index, precise)
        )
    return total.to(losses.dtype)


def total_weight(
    target: torch.Tensor, weight: torch.Tensor | None, ignore_index: int, dtype: torch.dtype
) -> torch.Tensor:
    target = target.long()
    ignored = target == ignore_index
    if weight is None:
        return (~ignored).sum().to(dtype)
    return weight[target.masked_fill(ignored, 0)].masked_fill(ignored, 0).sum(dtype=dtype)
