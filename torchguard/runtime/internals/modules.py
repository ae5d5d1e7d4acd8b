"""`torch.nn.Module`."""

from __future__ import annotations

import torch

from .names import private

CALL_CODE = (private("torch.nn.Module._call_impl", (1, 6)) or torch.nn.Module.__call__).__code__


def is_initialized(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module)
