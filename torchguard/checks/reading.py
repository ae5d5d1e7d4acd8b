"""The cheap test of a call's conditions, with one wait for the device however many there are."""

from __future__ import annotations

import torch

from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..runtime.tensors import compact
from .conditions import Condition
from .recorder import recorder
from .records import SMALL
from .request import Check

_FEW = 128  # up to here, Python's min and max beat a reduction and two calls of item()
_HAS_AMINMAX = hasattr(torch, "aminmax")
_CPU = torch.device("cpu")


def suspects(checks: list[Check]) -> list[Check]:
    """Those whose conditions may be violated. A survey has the last word."""
    excerpts = [_excerpt(check.condition) for check in checks]
    on_gpu = [at for at, excerpt in enumerate(excerpts) if excerpt.is_cuda]
    if len(on_gpu) > 1 and HAS_DISPATCHER_HOOKS:
        for at, copy in zip(on_gpu, recorder.fetch([excerpts[at] for at in on_gpu])):
            excerpts[at] = copy
    return [check for check, excerpt in zip(checks, excerpts) if not _holds(check.condition, excerpt)]


def _excerpt(condition: Condition) -> torch.Tensor:
    """What has to reach the host: a small tensor as it is, and of a large one its extremes."""
    marked = condition.marked
    if marked is not None:
        return marked if marked.numel() <= SMALL else marked.any()
    values = compact(condition.values)
    if values.numel() <= SMALL or values.device == _CPU:
        return values
    if not _HAS_AMINMAX:  # on these releases `min` and `max` may each wait for the device
        return condition.low - condition.is_bad(values).any().long()
    return torch.stack(torch.aminmax(condition.without_ignored(values)))


def _holds(condition: Condition, excerpt: torch.Tensor) -> bool:
    if condition.marked is not None:
        return not excerpt.cpu().any()
    low, high = condition.low, condition.high
    if excerpt.dim() == 1 and excerpt.numel() <= _FEW and not excerpt.is_floating_point():
        distinct = set(excerpt.tolist())
        distinct.discard(condition.ignore)
        return not distinct or (low <= min(distinct) and max(distinct) <= high)
    excerpt = excerpt.cpu()
    return _within(excerpt, low, high) or (
        condition.ignore is not None and _within(condition.without_ignored(excerpt), low, high)
    )


def _within(values: torch.Tensor, low: float, high: float) -> bool:
    least, most = torch.aminmax(values) if _HAS_AMINMAX else (values.min(), values.max())
    return low <= least.item() and most.item() <= high
