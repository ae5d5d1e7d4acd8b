"""What a NaN has to do with the data: the samples behind it, or that the batch is clean."""

from __future__ import annotations

from types import FrameType
from typing import Sequence

import torch
from torch import Tensor

from ...explain.non_finite import CHECK_THE_DATA, DATA_OR_NO_GRADIENT, TO_FIND_THE_OP, Phase, Source
from ...runtime import internals
from ...runtime.batches import spelled
from ...runtime.installed import HAS_DISPATCHER_HOOKS
from ..samples import Samples
from ..samples.memory import Field
from . import ops
from .values import is_bad

_LEAST_EVIDENCE = 4  # finite values that agree
_ROUNDING = 1e-2  # autocast may have narrowed them
_OWN_DATA = "The other samples of the batch do not have it. Look at what this op is given for those that do."


def add_samples(source: Source, samples: Samples, frames: Sequence[FrameType]) -> None:
    if source.ignored_labels is not None:
        source.samples, facts = samples.holding(source.ignored_labels, frames, among=None, whole_rows=True)
        source.more += facts if source.samples else []
    elif source.rows is not None:
        _add_rows(source, *source.rows, samples, frames)
    elif source.phase is Phase.INPUT and source.tensor is not None:
        _add_holders(source, internals.tensors.local_part(source.tensor), samples, frames)


def _add_rows(
    source: Source, tensors: Sequence[Tensor], rows: Sequence[int], samples: Samples, frames: Sequence[FrameType]
) -> None:
    """Each of the tensors has to be a field of the batch."""
    named = []
    for tensor in tensors:
        among = torch.zeros(tensor.shape, dtype=torch.bool)
        among[list(rows)] = True
        named.append(samples.holding(tensor, frames, among, whole_rows=True))
    if len({found for found, _ in named}) == 1 and named[0][0]:
        source.samples, source.advice = named[0][0], _OWN_DATA
        source.more += named[0][1]


def _add_holders(source: Source, tensor: Tensor, samples: Samples, frames: Sequence[FrameType]) -> None:
    found, facts = samples.holding(tensor, frames, among=source.used)
    if found and (source.is_all_guilty or len(found) == 1):
        source.samples, source.advice = found, CHECK_THE_DATA
        source.more += facts
    elif not found and source.advice == DATA_OR_NO_GRADIENT and _are_finite(fields := samples.fields(frames)):
        source.phase, source.advice = Phase.FORWARD, TO_FIND_THE_OP
        source.what += ". The batch is finite, so it was probably made by an op that needs no gradient"
        if HAS_DISPATCHER_HOOKS:
            _find_the_op(source, tensor, fields or (), samples, frames)
    elif not found:
        source.more += facts


def _are_finite(fields: Sequence[Field] | None) -> bool:
    floating = [field for field in fields or () if field.dtype.is_floating_point]
    return fields is not None and all(field.values is not None and not is_bad(field.values) for field in floating)


def _find_the_op(
    source: Source, tensor: Tensor, fields: Sequence[Field], samples: Samples, frames: Sequence[FrameType]
) -> None:
    """An experiment, for a tensor that is simply the log, the root or the like of a field."""
    made = tensor.detach().cpu().double()
    is_good = made.isfinite()
    if made[is_good].unique().numel() < _LEAST_EVIDENCE:
        return
    for field in fields:
        if field.values is None or not made.dim() or field.shape != made.shape:
            continue
        for name in sorted(ops.OF_ONE_ARGUMENT):
            again = getattr(torch, name)(field.values.double())
            if again.isfinite().equal(is_good) and again[is_good].allclose(made[is_good], rtol=_ROUNDING):
                source.what = (
                    source.what.partition(". The batch")[0] + f". It is the {name} of batch{spelled(field.path)}"
                )
                source.op, source.module, source.advice = name, None, None
                rows = (~is_good).reshape(len(made), -1).any(1).nonzero().flatten().tolist()
                if 2 * len(rows) <= len(made):
                    _add_rows(source, [field.values], rows, samples, frames)
                return
