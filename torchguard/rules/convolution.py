"""Convolution."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from ..reroute import layout
from ..reroute.rule import reroutes
from ..reroute.sizes import Sizes


@reroutes("conv3d", "conv3d conv3d.padding", escapes_in_graphs=True)
class conv3d(Sizes):
    """`conv3d`: in channels_last layout."""

    @property
    def cudnn_version(self) -> int:
        """0 unless the call reaches cuDNN's kernels for half precision and contiguous layout."""
        input, weight = self.args[:2]
        is_half = input.dtype in (torch.float16, torch.bfloat16)
        goes_there = is_half and math.prod(weight.shape[2:]) > 1 and torch.backends.cudnn.enabled
        if not goes_there or any(map(_is_channels_last, (input, weight))):
            return 0
        return torch.backends.cudnn.version() or 0

    def is_valid(self) -> bool:
        return self.input.dim() in (4, 5) and self.args[1].dim() == 5

    def rearranged(self, op: Callable[..., Any]) -> Any:
        input, *rest = self.args
        copy = (input if input.dim() == 5 else input[None]).clone(memory_format=torch.channels_last_3d)
        if copy.requires_grad:
            copy.register_hook(layout.contiguous)
        result = layout.contiguous(op(copy, *rest))
        return result if input.dim() == 5 else result.squeeze(0)


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() == 5 and tensor.stride(1) == 1 < tensor.stride(4)
