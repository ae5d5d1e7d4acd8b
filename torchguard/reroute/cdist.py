"""cdist in tiles, forward and backward, within a fixed workspace.

Joining differentiable tiles would keep several copies of the result alive, so one autograd node does both passes.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch

from ..runtime import internals
from ..runtime.installed import BUILD
from ..runtime.tensors import Shape, broadcast, needs_grad
from ..state.policy import own_work
from .split import plan, tiles

WIDEST_FOR_ARITHMETIC = 192  # torch's kernel spends a block of threads on each distance, and wins only from here
DIRECT = "donot_use_mm_for_euclid_dist"  # a small tile would otherwise pick another algorithm than the whole


class Tiling(NamedTuple):
    """Fixed in the forward pass, because the backward pass may run on another thread or after the block."""

    p: float
    is_safe: Callable[[int, int, bool], bool]  # (batch, distances, backward)
    workspace_bytes: int

    def pieces(self, x1: torch.Tensor, x2: torch.Tensor, backward: bool) -> list[tuple[slice, ...]]:
        width, element_size = x1.size(-1), max(x1.element_size(), 4)
        per_distance = 1 + width * _is_faster_by_arithmetic(x1)

        def fits(tile: Shape) -> bool:
            batch, rows1, rows2 = math.prod(tile[:-2]), tile[-2], tile[-1]
            distances, inputs = batch * rows1 * rows2, batch * (rows1 + rows2) * width
            elements = distances * (width + 4) + 3 * inputs if backward else distances * per_distance + inputs
            return elements * element_size <= self.workspace_bytes and self.is_safe(batch, distances, backward)

        sizes = result_shape(x1, x2)
        return list(tiles(sizes, plan(sizes, fits)))


def result_shape(x1: torch.Tensor, x2: torch.Tensor) -> Shape:
    return (*(broadcast(x1.shape[:-2], x2.shape[:-2]) or ()), x1.size(-2), x2.size(-2))


def tiled_cdist(x1: torch.Tensor, x2: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    if not needs_grad(x1, x2):
        return forward(x1, x2, tiling)
    shape = result_shape(x1, x2)
    if x1.shape[:-2] == x2.shape[:-2] and x1.is_contiguous() and x2.is_contiguous():
        # Save the shapes that torch saves: activation checkpointing may compare them with an unguarded rerun.
        x1, x2 = (x.view(-1, *x.shape[-2:]) for x in (x1, x2))
    result: torch.Tensor = _TiledCdist.apply(x1, x2, shape, tiling)
    return result


def _operands(piece: Sequence[slice], x1: torch.Tensor, x2: torch.Tensor) -> Iterator[torch.Tensor]:
    """The views of x1 and x2, or of their gradients, that one tile of the result depends on."""
    for x, rows in ((x1, piece[-2]), (x2, piece[-1])):
        batch = piece[len(piece) - x.dim() : -2]
        yield x[(*(cut if size > 1 else slice(None) for cut, size in zip(batch, x.shape)), rows)]


def _is_faster_by_arithmetic(x: torch.Tensor) -> bool:
    return x.is_cuda and x.size(-1) <= WIDEST_FOR_ARITHMETIC and BUILD.release >= (1, 10)


def _distances(a: torch.Tensor, b: torch.Tensor, p: float) -> torch.Tensor:
    if not _is_faster_by_arithmetic(a):
        return torch.cdist(a, b, p, DIRECT)
    # With the features outermost, the reduction adds whole rows of the tile at a time.
    a, b = (x.to(torch.promote_types(x.dtype, torch.float32)).transpose(-1, -2).contiguous() for x in (a, b))
    return torch.linalg.vector_norm(a[..., None] - b[..., None, :], p, dim=-3)  # type: ignore[no-any-return]


def forward(x1: torch.Tensor, x2: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    pieces = tiling.pieces(x1, x2, backward=False)
    result = None
    with torch.no_grad(), own_work():
        for piece in pieces:
            a, b = _operands(piece, x1, x2)
            tile = _distances(a, b, tiling.p)
            if len(pieces) == 1:
                return tile
            if result is None:
                result = tile.new_empty(result_shape(x1, x2))  # autocast decides the dtype
            result[piece] = tile
            del tile
    assert result is not None
    return result


def add_gradient(
    into: torch.Tensor, grad: torch.Tensor, x1: torch.Tensor, x2: torch.Tensor, dist: torch.Tensor, tiling: Tiling
) -> None:
    """Add the gradient for x1. Transposing `grad` and `dist` and swapping the inputs gives that for x2."""
    if tiling.p == 0:
        return
    for piece in tiling.pieces(x1, x2, backward=True):
        batch = dist[piece].shape[:-2]
        a, b = _operands(piece, x1, x2)
        tile_grad, a3, b3, tile_dist = (_as_batch(x.to(dist.dtype), batch) for x in (grad[piece], a, b, dist[piece]))
        gradient = internals.dispatch.cdist_backward(tile_grad, a3, b3, tiling.p, tile_dist)
        target, _ = _operands(piece, into, x2)
        target.add_(gradient.view(*batch, *a.shape[-2:]).sum_to_size(a.shape))


def _as_batch(tensor: torch.Tensor, batch: Sequence[int]) -> torch.Tensor:
    matrix = tensor.shape[-2:]
    return tensor.expand(*batch, *matrix).contiguous().view(math.prod(batch), *matrix)


def gradient(
    grad: torch.Tensor, x1: torch.Tensor, x2: torch.Tensor, dist: torch.Tensor, tiling: Tiling
) -> torch.Tensor:
    total = dist.new_zeros(x1.shape)
    with own_work():
        add_gradient(total, grad, x1, x2, dist, tiling)
    return total.to(x1.dtype)


class _TiledCdist(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x1: torch.Tensor, x2: torch.Tensor, shape: Shape, tiling: Tiling) -> torch.Tensor:
        dist = forward(x1, x2, tiling).view(shape).detach()
        ctx.save_for_backward(x1, x2, dist)
        ctx.tiling = tiling
        return dist

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x1, x2, dist = ctx.saved_tensors
        grad, dist = grad.reshape(result_shape(x1, x2)), dist.view(result_shape(x1, x2))
        grad1 = grad2 = None
        if ctx.needs_input_grad[0]:
            grad1 = gradient(grad, x1, x2, dist, ctx.tiling)
        if ctx.needs_input_grad[1]:
            grad2 = gradient(grad.transpose(-1, -2), x2, x1, dist.transpose(-1, -2), ctx.tiling)
        return grad1, grad2, None, None
