"""`torch.nn.Module`."""

from __future__ import annotations

from typing import Any

import torch

from .names import private

CALL_CODE = (private("torch.nn.Module._call_impl", (1, 6)) or torch.nn.Module.__call__).__code__


def is_initialized(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module)


def buffers_of(module: torch.nn.Module) -> Any:
    """The mapping in which a module keeps its own buffers, some of which may be None."""
    return module._buffers
