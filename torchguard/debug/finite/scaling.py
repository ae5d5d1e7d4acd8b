"""A GradScaler: an overflow that only its scale has caused is no fault, and one that no scale can cure is."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

from ...runtime import internals
from . import graph

HOPELESS_SCALE = 2.0**-24  # the least float16, so that with any less even the loss's own gradient is 0
_MOST_NODES = 4  # the program may divide the scaled loss, or add to it


def may_be_scaled_too_far(loss: Tensor, scalers: Iterable[Any]) -> bool:
    """A float16 loss of 1 overflows at the usual first scale. The scaler then skips the step, and lowers its scale."""
    if loss.dtype != torch.float16 or not loss.isinf().all():
        return False
    products = (node for node in graph.nodes_behind(loss, _MOST_NODES) if graph.op_of(node) == "mul")
    factors = [tensor for node in products for _, tensor in internals.autograd.saved_tensors(node)]
    scales = (internals.scalers.scale_of(scaler) for scaler in scalers)
    return any(scale is not None and scale.data_ptr() == factor.data_ptr() for scale in scales for factor in factors)


def has_given_up(scaler: Any, optimizer: Any) -> bool:
    """After a `step` that may have been skipped. It waits once."""
    flags, scale = internals.scalers.overflow_flags(scaler, optimizer), internals.scalers.scale_of(scaler)
    if not flags or scale is None:
        return False
    has_overflowed = torch.stack([flag.to(scale.device).reshape(()) for flag in flags]).any()
    return bool(has_overflowed & (scale <= HOPELESS_SCALE))
