"""cdist and pdist."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..reroute import cdist as tiled
from ..reroute import pdist as banded
from ..reroute.rule import reroutes
from ..reroute.sizes import Sizes
from ..runtime import device
from ..runtime.tensors import broadcast

WORKSPACE_BYTES = 512 << 20
_SMALLEST_WORKSPACE_BYTES = 1 << 20
_DTYPES = (torch.float32, torch.float64)


class _Distances(Sizes):
    batch = 1
    distances = width = 0
    p = 2.0
    copies_of_each_pair = 1

    @property
    def backward(self) -> bool:
        return self.p != 0 and super().backward

    @property
    def last_offset(self) -> int:
        return (self.distances - self.distances // max(self.batch, 1)) * self.width

    @property
    def backward_bytes(self) -> int:
        """Beside the temporary: the result, its gradient and their transposes."""
        return self.distances * (self.width * self.copies_of_each_pair + 4) * max(self.input.element_size(), 4)

    @property
    def free_bytes(self) -> float:
        return device.free_bytes(self.input.device)

    def has_kernel_for(self, *tensors: Tensor) -> bool:
        """Before torch 2.4 the hook sits above autocast, which is yet to make them float32."""
        autocast = getattr(torch, "is_autocast_enabled", bool)()
        is_cast = [autocast and x.is_floating_point() and x.element_size() == 2 for x in tensors]
        dtypes = {torch.float32 if cast else x.dtype for x, cast in zip(tensors, is_cast)}
        return len(dtypes) == 1 and dtypes.pop() in _DTYPES and all(x.numel() for x in tensors) and self.p >= 0

    def tiling(self) -> tiled.Tiling:
        room = int(self.free_bytes) // 8 if self.input.is_cuda else WORKSPACE_BYTES
        workspace = min(WORKSPACE_BYTES, max(room, _SMALLEST_WORKSPACE_BYTES))
        like = self.input.new_empty(0, self.width)  # the autograd node keeps this closure, and must not keep the input
        bugs = cdist.bugs  # type: ignore[attr-defined]  # a tile is a call of cdist, also for pdist

        def is_safe(*tile: Any) -> bool:
            return not any(bug.is_exceeded(_Tile(like, *tile), by_a_piece=True) for bug in bugs)

        return tiled.Tiling(self.p, is_safe, workspace)


class _Tile(_Distances):
    free_bytes = math.inf  # the workspace bounds its memory

    def __init__(self, like: Tensor, batch: int, distances: int, backward: bool) -> None:
        self.input, self.args, self.width = like, (), like.size(-1)
        self.batch, self.distances, self.is_backward_kernel = batch, distances, backward


class _Cdist(_Distances):
    def __init__(self, x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> None:
        self.input, self.other, self.p, self.mode = x1, x2, p, compute_mode
        first, second = x1.shape, x2.shape
        if min(len(first), len(second)) >= 2 and first[-1] == second[-1]:
            batch_shape = first[:-2] if first[:-2] == second[:-2] else broadcast(first[:-2], second[:-2])
            self.batch, self.width = 0 if batch_shape is None else math.prod(batch_shape), first[-1]
            self.distances = self.batch * first[-2] * second[-2]

    def is_valid(self) -> bool:
        """And on the direct kernel, which the bugs concern."""
        has_many_rows = max(self.input.size(-2), self.other.size(-2)) > 25
        by_matmul = self.p == 2 and (self.mode == 1 or (not self.mode and has_many_rows))
        return not by_matmul and self.mode in (None, 0, 1, 2) and self.has_kernel_for(self.input, self.other)


@reroutes("cdist", "cdist")
class cdist(_Cdist):
    """`cdist`: tiles over the batch and both row counts, forward and backward."""

    def split(self, op: Any, fits: Any) -> Any:
        return tiled.tiled_cdist(self.input, self.other, self.tiling())


@reroutes("cdist", "_cdist_forward", inner=True)
class cdist_forward(_Cdist):
    def split(self, op: Any, fits: Any) -> Any:
        return tiled.forward(self.input, self.other, self.tiling())


@reroutes("cdist", "_cdist_backward", inner=True)
class cdist_backward(_Cdist):
    is_backward_kernel = True

    def __init__(self, grad: Tensor, x1: Tensor, x2: Tensor, p: float, dist: Tensor) -> None:
        super().__init__(x1, x2, p, 2)

    def split(self, op: Any, fits: Any) -> Any:
        grad, x1, x2, _, dist = self.args
        shape = tiled.result_shape(x1, x2)
        x1 = x1.expand(*shape[:-2], *x1.shape[-2:])
        return tiled.gradient(grad.reshape(shape), x1, x2, dist.reshape(shape), self.tiling())


class _Pdist(_Distances):
    copies_of_each_pair = 2

    def __init__(self, input: Tensor, p: float = 2.0) -> None:
        self.input, self.p = input, p
        if input.dim() == 2:
            self.distances, self.width = len(input) * (len(input) - 1) // 2, input.size(1)

    def is_valid(self) -> bool:
        return self.has_kernel_for(self.input)


@reroutes("pdist", "pdist")
class pdist(_Pdist):
    """`pdist`: bands of rows, forward and backward."""

    def split(self, op: Any, fits: Any) -> Any:
        return banded.tiled_pdist(self.input, self.tiling())


@reroutes("pdist", "_pdist_forward", inner=True)
class pdist_forward(_Pdist):
    def split(self, op: Any, fits: Any) -> Any:
        return banded.forward(self.input, self.tiling())


@reroutes("pdist", "_pdist_backward", inner=True)
class pdist_backward(_Pdist):
    is_backward_kernel = True

    def __init__(self, grad: Tensor, input: Tensor, p: float, dist: Tensor) -> None:
        super().__init__(input, p)

    def split(self, op: Any, fits: Any) -> Any:
        return banded.gradient(self.args[0], self.input, self.args[3], self.tiling())
