"""cdist and pdist."""

from __future__ import annotations

import functools
import math
from typing import Callable

import torch
from torch import Tensor

from .. import device
from ..calls import Call, needs_grad
from ..fallbacks import cdist as tiled
from ..fallbacks.pdist import tiled_pdist
from ..fallbacks.tiles import broadcast, product
from ..limits import Limit
from ..policy import Policy
from .rerouting import Detour, exceeded, reroutes

WORKSPACE_BYTES = 512 << 20
_SMALLEST_WORKSPACE_BYTES = 1 << 20
_DTYPES = (torch.float32, torch.float64)


def _limit(rule: str, x: Tensor, batch: int, distances: int, backward: bool, free: Callable[[], float]) -> Limit | None:
    width = x.size(-1)
    # Beside the temporary: the result, its gradient and their transposes. pdist's holds each pair twice.
    backward_bytes = distances * (width * (2 if rule == "pdist" else 1) + 4) * max(x.element_size(), 4)
    sizes = {"batch": batch, "distances": distances, "width": width, "backward_bytes": backward_bytes}
    return exceeded(rule, backward=backward, free_bytes=free, **sizes)


def _tiling(x: Tensor, p: float) -> tiled.Tiling:
    def is_safe(batch: int, distances: int, backward: bool) -> bool:
        return _limit("cdist", x_like, batch, distances, backward, lambda: math.inf) is None

    x_like = x.new_empty(0, x.size(-1))  # the autograd node keeps this closure, and must not keep x
    room = device.free_bytes(x.device) // 8 if x.is_cuda else WORKSPACE_BYTES
    return tiled.Tiling(p, is_safe, min(WORKSPACE_BYTES, max(room, _SMALLEST_WORKSPACE_BYTES)))


def _has_kernel_for(*tensors: Tensor) -> bool:
    """Before torch 2.4 the hook sits above autocast, which is yet to make them float32."""
    autocast = getattr(torch, "is_autocast_enabled", lambda: False)()
    dtypes = {
        torch.float32 if autocast and x.is_floating_point() and x.element_size() == 2 else x.dtype for x in tensors
    }
    return len(dtypes) == 1 and dtypes.pop() in _DTYPES and all(x.numel() for x in tensors)


def _cdist_limit(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None, backward: bool) -> Limit | None:
    if min(x1.dim(), x2.dim()) < 2 or x1.size(-1) != x2.size(-1) or not p >= 0 or not _has_kernel_for(x1, x2):
        return None
    batch_shape = broadcast(x1.shape[:-2], x2.shape[:-2])
    by_matmul = p == 2 and (compute_mode == 1 or (not compute_mode and max(x1.size(-2), x2.size(-2)) > 25))
    if batch_shape is None or by_matmul or compute_mode not in (None, 0, 1, 2):
        return None
    batch, free = product(batch_shape), functools.partial(device.free_bytes, x1.device)
    return _limit("cdist", x1, batch, batch * x1.size(-2) * x2.size(-2), backward and p != 0, free)


@reroutes("cdist", "cdist")
def cdist(
    call: Call, policy: Policy, x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None
) -> Detour | None:
    """`cdist`: tiles over the batch and both row counts, forward and backward."""
    limit = _cdist_limit(x1, x2, p, compute_mode, needs_grad(x1, x2))
    return Detour(limit, lambda: tiled.tiled_cdist(x1, x2, _tiling(x1, p))) if limit else None


# Compiled code, vmap and dispatch modes go round the composite op and call these two directly.


@reroutes("cdist", "_cdist_forward", above_autograd=False)
def cdist_forward(
    call: Call, policy: Policy, x1: Tensor, x2: Tensor, p: float, compute_mode: int | None
) -> Detour | None:
    limit = _cdist_limit(x1, x2, p, compute_mode, backward=False)
    return Detour(limit, lambda: tiled.forward(x1, x2, _tiling(x1, p))) if limit else None


@reroutes("cdist", "_cdist_backward", above_autograd=False)
def cdist_backward(
    call: Call, policy: Policy, grad: Tensor, x1: Tensor, x2: Tensor, p: float, dist: Tensor
) -> Detour | None:
    limit = _cdist_limit(x1, x2, p, 2, backward=True)
    if limit is None:
        return None
    shape = tiled.result_shape(x1, x2)
    a = x1.expand(*shape[:-2], *x1.shape[-2:])
    return Detour(limit, lambda: tiled.gradient(grad.reshape(shape), a, x2, dist.reshape(shape), _tiling(x1, p)))


@reroutes("pdist", "pdist")
def pdist(call: Call, policy: Policy, input: Tensor, p: float = 2.0) -> Detour | None:
    """`pdist`: bands of rows, forward and backward."""
    if input.dim() != 2 or len(input) < 2 or not p >= 0 or not _has_kernel_for(input):
        return None
    pairs, free = len(input) * (len(input) - 1) // 2, functools.partial(device.free_bytes, input.device)
    limit = _limit("pdist", input, 1, pairs, needs_grad(input) and p != 0, free)
    return Detour(limit, lambda: tiled_pdist(input, _tiling(input, p))) if limit else None
