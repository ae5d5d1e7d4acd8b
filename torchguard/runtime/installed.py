"""The torch that is installed."""

from __future__ import annotations

import torch

from .releases import parse_build

BUILD = parse_build(str(torch.__version__), torch.version.cuda, getattr(torch.version, "hip", None))
HAS_DISPATCHER_HOOKS = BUILD.release >= (2, 4)


def require_dispatcher_hooks(feature: str) -> None:
    if not HAS_DISPATCHER_HOOKS:
        raise RuntimeError(f"{feature} needs torch 2.4 or later, and this is torch {torch.__version__}.")
