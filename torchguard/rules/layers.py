"""Layers whose kernels put the batch or the channels on a grid axis that ends at 65,535."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from .. import internals
from ..calls import Call, needs_grad
from ..fallbacks.split import Axis, split
from ..fallbacks.tiles import Shape
from ..limits import Limit
from ..policy import Policy
from .rerouting import Detour, exceeded, reroutes


def _in_pieces(
    function: Callable[..., Any],
    inputs: Sequence[Tensor | None],
    axes: Sequence[Axis],
    limit_at: Callable[[Shape], Limit | None],
) -> Detour | None:
    limit = limit_at(tuple(axis.size for axis in axes))
    return (
        Detour(limit, lambda: split(function, inputs, axes, lambda piece: limit_at(piece) is None)) if limit else None
    )


@reroutes("attention", "scaled_dot_product_attention")
def attention(
    call: Call,
    policy: Policy,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Detour | None:
    """`scaled_dot_product_attention`: split by batch and by heads, or groups of heads."""
    if not (query.dim() == key.dim() == value.dim() in (3, 4) and query.numel() and key.numel()):
        return None  # the fused kernels take nothing else; recent ones read 3-D input as the heads of one sample
    groups = key.size(-3) if options.get("enable_gqa") and key.size(-3) > 1 else query.size(-3)
    kernel = functools.partial(
        internals.attention_backend, query, key, value, attn_mask, dropout_p, is_causal, **options
    )

    def limit_at(piece: Shape) -> Limit | None:
        batch, heads = (1, *piece)[-2], piece[-1] * query.size(-3) // groups
        return exceeded("attention", batch=batch, heads=heads, dropout=dropout_p > 0, kernel=kernel)

    def attend(*piece: Tensor | None) -> Any:
        return call(*piece, dropout_p, is_causal, **options)

    axes = [Axis(query.size(0), [-4] * 4, -4), Axis(groups, [-3] * 4, -3)][4 - query.dim() :]
    return _in_pieces(attend, (query, key, value, attn_mask), axes, limit_at)


def _by_planes(
    rule: str, function: Callable[..., Any], spatial_dims: int, input: Tensor, *others: Tensor
) -> Detour | None:
    """For input of shape ([batch,] channels, *spatial). The other tensors lead with (batch, channels)."""
    leading = input.dim() - spatial_dims
    if leading not in (1, 2):
        return None
    axes = [Axis(input.size(dim), [dim] + [dim + 2 - leading] * len(others), dim) for dim in range(leading)]

    def limit_at(piece: Shape) -> Limit | None:
        return exceeded(rule, batch=(1, *piece)[-2], channels=piece[-1], backward=needs_grad(input))

    return _in_pieces(function, (input, *others), axes, limit_at)


@reroutes("reflection_pad", "reflection_pad1d")
def reflection_pad(call: Call, policy: Policy, input: Tensor, padding: Sequence[int], *rest: Any) -> Detour | None:
    """`pad(mode="reflect")` in 1-D, and so `stft`: split by batch and channels."""
    return _by_planes("reflection_pad", lambda piece: call(piece, padding, *rest), 1, input)


@reroutes("fractional_max_pool", "fractional_max_pool2d fractional_max_pool3d")
def fractional_max_pool(
    call: Call, policy: Policy, input: Tensor, kernel_size: Any, output_size: Any, random_samples: Tensor
) -> Detour | None:
    """`fractional_max_pool2d`, `3d`: split by batch and channels."""
    spatial_dims = 3 if "3d" in call.source else 2
    planes = (1, *input.shape[:-spatial_dims])[-2:]
    if (
        random_samples.dim() != 3
        or random_samples.shape[1:] != (planes[-1], spatial_dims)
        or len(random_samples) < planes[0]
    ):
        return None

    def pool(piece: Tensor, samples: Tensor) -> Any:
        return call(piece, kernel_size, output_size, samples.contiguous())

    return _by_planes("fractional_max_pool", pool, spatial_dims, input, random_samples)


@reroutes("grid_sample", "grid_sampler")
def grid_sample(
    call: Call, policy: Policy, input: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool
) -> Detour | None:
    """`grid_sample`: split by batch."""
    if not (input.dim() == grid.dim() == 4 and len(input) == len(grid)):
        return None

    def through_cudnn() -> bool:
        suits = interpolation == padding == 0 and align_corners and input.size(1) <= 1024
        return suits and input.numel() < 2**31 and grid.numel() < 2**31 and torch.backends.cudnn.is_acceptable(input)

    def sample(*piece: Tensor) -> Any:
        return call(*piece, interpolation, padding, align_corners)

    axes = [Axis(len(input), (0, 0), 0)]
    return _in_pieces(
        sample, (input, grid), axes, lambda piece: exceeded("grid_sample", batch=piece[0], cudnn=through_cudnn)
    )
