"""Private ops."""

from __future__ import annotations

from typing import Any

import torch

from .names import private

choose_attention_backend = private("torch._fused_sdp_choice", (2, 0))  # returns a number of SDPBackend
cdist_backward = private("torch.ops.aten._cdist_backward", (1, 5))


def foreach(name: str) -> Any:
    """The op that does this to a list of tensors in a few launches."""
    return getattr(torch, f"_foreach_{name}")


def path_of(name: str) -> str:
    """Where a function lives that is named as in `torch`, or as "_nn.name" for the inner functions of `torch.nn`."""
    return f"torch._C.{name}" if name.startswith("_nn.") else f"torch.{name}"
