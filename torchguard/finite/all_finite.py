"""Whether any of many tensors holds NaN or inf, for one sync on each device and a few launches if none does."""

from __future__ import annotations

import collections
import math
from typing import Any, Sequence

import torch
from torch import Tensor

from ..runtime import device, internals, job, stack
from ..runtime.tensors import holds_its_data
from ..state.internal_errors import absorb
from ..state.policy import Policy

RULE = "finite"  # as the report calls it
ELSEWHERE = -1  # in place of a position: another rank has one
HIDDEN_VALUES = "losses and gradients under finite that are tensor subclasses with a dispatch of their own"


def not_finite(
    active: Policy, tensors: Sequence[Any], groups: Sequence[Any] = (), is_bad_here: bool = False
) -> list[int]:
    """Their positions. Ranks that hold only shards vote in `groups`, because each sees different values."""
    readable = {at: values for at, tensor in enumerate(tensors) if (values := _values_of(active, tensor)) is not None}
    totals = _totals_by_device(list(readable.values()))
    if groups:
        return _voted(readable, totals, groups, is_bad_here)
    for place in totals:
        if place.type != "cpu":
            active.count_wait(RULE, str(stack.site()))
    return [] if all(math.isfinite(total.item()) for total in totals.values()) else _exactly(readable)


def _values_of(active: Policy, tensor: Tensor) -> Tensor | None:
    tensor = internals.tensors.local_part(tensor)
    if internals.tensors.is_a_wrapper(tensor):
        if not internals.tensors.is_fake(tensor):
            active.count_unchecked(HIDDEN_VALUES)
        return None
    if tensor.is_nested:
        tensor = tensor.values()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided:
        tensor = internals.tensors.parts_of_sparse(tensor)[-1]
    return tensor if holds_its_data(tensor) and (tensor.is_floating_point() or tensor.is_complex()) else None


def _totals_by_device(tensors: Sequence[Tensor]) -> dict[torch.device, Tensor]:
    """For each device, one number that is finite if all the values there are, and their norms do not overflow."""
    alike = collections.defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, tensor.dtype].append(tensor)
    totals: dict[torch.device, Tensor] = {}
    for (place, dtype), some in alike.items():
        some = [tensor.float() for tensor in some] if dtype.itemsize == 1 else some  # float8 has no norm
        options = {"dtype": torch.float32} if dtype.itemsize == 2 else {}  # autocast may refuse to stack halves
        norms = some if len(some) == 1 and not some[0].dim() else internals.dispatch.foreach("norm")(some, **options)
        total = (norms[0] if len(norms) == 1 else torch.stack(norms).sum(dtype=torch.float32)).abs()
        totals[place] = total + totals[place] if place in totals else total
    return totals


def _exactly(readable: dict[int, Tensor]) -> list[int]:
    return [at for at, tensor in readable.items() if not tensor.isfinite().all()]


def _voted(
    readable: dict[int, Tensor], totals: dict[torch.device, Tensor], groups: Sequence[Any], is_bad_here: bool
) -> list[int]:
    """The vote has to be exact, since a false alarm would stop the other ranks."""
    suspicions = [~total.isfinite() for total in totals.values()]
    try:
        if not job.any_rank([*suspicions, torch.tensor(is_bad_here)], groups):
            return []
        bad = _exactly(readable)
        return (bad or [ELSEWHERE]) if job.any_rank([torch.tensor(bool(bad) or is_bad_here)], groups) else []
    except Exception as error:
        if device.is_kernel_failure(error):
            raise
        absorb(error, "asking the other ranks for NaN")
        return _exactly(readable)  # this rank at least must not step on it
