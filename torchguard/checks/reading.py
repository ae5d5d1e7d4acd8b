"""The cheap test of a call's conditions, with one wait for the device however many there are."""

from __future__ import annotations

from typing import Sequence, TypeVar

import torch

from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..runtime.tensors import compact
from . import recorder
from .conditions import Condition

T = TypeVar("T")

_FEW = 128  # up to here, Python's min and max beat a reduction and two calls of item()
_HAS_AMINMAX = hasattr(torch, "aminmax")
_CPU = torch.device("cpu")


def suspects(owned: Sequence[tuple[T, Condition]]) -> list[tuple[T, Condition]]:
    """Those whose conditions may be violated. A survey has the last word."""
    if len(owned) == 1:
        condition = owned[0][1]
        return [] if _holds(condition, _evidence(condition)) else [owned[0]]
    evidence = [_evidence(condition) for _, condition in owned]
    on_gpu = [at for at, tensor in enumerate(evidence) if tensor.is_cuda]
    if len(on_gpu) > 1 and HAS_DISPATCHER_HOOKS:
        for at, copy in zip(on_gpu, recorder.fetch([evidence[at] for at in on_gpu])):
            evidence[at] = copy
    return [pair for pair, tensor in zip(owned, evidence) if not _holds(pair[1], tensor)]


def _evidence(condition: Condition) -> torch.Tensor:
    """What has to reach the host: a small tensor as it is, and of a large one its extremes."""
    marked = condition.marked
    if marked is not None:
        return marked if marked.numel() <= recorder.SMALL else marked.any()
    values = compact(condition.values)
    if values.numel() <= recorder.SMALL or values.device == _CPU:
        return values
    if not _HAS_AMINMAX:  # on these releases `min` and `max` may each wait for the device
        return condition.low - condition.is_bad(values).any().long()
    return torch.stack(torch.aminmax(condition.without_ignored(values)))


def _holds(condition: Condition, evidence: torch.Tensor) -> bool:
    if condition.marked is not None:
        return not evidence.cpu().any()
    low, high = condition.low, condition.high
    if evidence.dim() == 1 and evidence.numel() <= _FEW and not evidence.is_floating_point():
        distinct = set(evidence.tolist())
        distinct.discard(condition.ignore)
        return not distinct or (low <= min(distinct) and max(distinct) <= high)
    evidence = evidence.cpu()
    return _within(evidence, low, high) or (
        condition.ignore is not None and _within(condition.without_ignored(evidence), low, high)
    )


def _within(values: torch.Tensor, low: float, high: float) -> bool:
    least, most = torch.aminmax(values) if _HAS_AMINMAX else (values.min(), values.max())
    return low <= least.item() and most.item() <= high
