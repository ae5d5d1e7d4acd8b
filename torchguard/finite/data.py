"""What a NaN has to do with the data: the samples behind it, or that the batch is clean."""

from __future__ import annotations

import math
from types import FrameType
from typing import Sequence

import torch
from torch import Tensor

from ..introspect.objects import spelled
from ..introspect.values import is_bad
from ..messages.hints import TO_FIND_THE_OP, WAS_LOADED
from ..messages.notes import SampleInfo
from ..runtime import internals
from ..samples import Samples
from ..samples.batches import Field
from . import ops
from .source import DATA_OR_NO_GRADIENT, Phase, Source

_LEAST_EVIDENCE = 4  # finite values that agree
_ROUNDING = 1e-2  # autocast may have narrowed them
_OWN_DATA = "The other samples of the batch do not have it. Look at what this op is given for those that do."


def add_samples(source: Source, samples: Samples, frames: Sequence[FrameType]) -> None:
    if source.ignored_labels is not None:
        _accept(source, [samples.holding(source.ignored_labels, frames, among=None, whole_rows=True)])
    elif source.rows is not None:
        _add_rows(source, *source.rows, samples, frames)
    elif source.phase is Phase.INPUT and source.tensor is not None:
        _add_holders(source, internals.tensors.local_part(source.tensor), samples, frames)
    elif source.candidates and all(each.phase is Phase.INPUT for each in source.candidates):
        answers = [
            SampleInfo()
            if each.tensor is None
            else samples.holding(internals.tensors.local_part(each.tensor), frames, each.used)
            for each in source.candidates
        ]
        if _accept(source, answers, most=1):
            source.advice = WAS_LOADED  # whichever of them it was


def _accept(source: Source, answers: Sequence[SampleInfo], most: float = math.inf) -> bool:
    """If they all name the same samples, and not too many. Otherwise they are asked again when the program ends."""

    def agreed(answers: Sequence[SampleInfo | None]) -> SampleInfo | None:
        named = {answer.samples if answer else () for answer in answers}
        return answers[0] if len(named) == 1 and 0 < len(named.pop()) <= most else None

    def load_again() -> SampleInfo | None:
        return agreed([answer.load_again() if answer.load_again else answer for answer in answers])

    found = agreed(answers)
    source.add_samples(found or SampleInfo(load_again=load_again if any(each.load_again for each in answers) else None))
    return found is not None


def _add_rows(
    source: Source, tensors: Sequence[Tensor], rows: Sequence[int], samples: Samples, frames: Sequence[FrameType]
) -> None:
    """Each of the tensors has to be a field of the batch."""
    answers = []
    for tensor in tensors:
        among = torch.zeros(tensor.shape, dtype=torch.bool)
        among[list(rows)] = True
        answers.append(samples.holding(tensor, frames, among, whole_rows=True))
    if _accept(source, answers):
        source.advice = _OWN_DATA


def _add_holders(source: Source, tensor: Tensor, samples: Samples, frames: Sequence[FrameType]) -> None:
    answer = samples.holding(tensor, frames, among=source.used)
    if _accept(source, [answer], most=math.inf if source.is_all_guilty else 1):
        source.advice = WAS_LOADED
    elif answer.samples:
        return
    elif source.advice == DATA_OR_NO_GRADIENT and _are_finite(fields := samples.fields(frames)):
        source.phase, source.advice = Phase.FORWARD, TO_FIND_THE_OP
        if not _find_the_op(source, tensor, fields or (), samples, frames):
            source.what += ". The batch is finite, so it was probably made by an op that needs no gradient"
    else:
        source.add_samples(SampleInfo(facts=answer.facts))


def _are_finite(fields: Sequence[Field] | None) -> bool:
    floating = [field for field in fields or () if field.dtype.is_floating_point]
    return fields is not None and all(field.values is not None and not is_bad(field.values) for field in floating)


def _find_the_op(
    source: Source, tensor: Tensor, fields: Sequence[Field], samples: Samples, frames: Sequence[FrameType]
) -> bool:
    """An experiment, for a tensor that is simply the log, the root or the like of a field."""
    made = tensor.detach().cpu().double()
    is_good = made.isfinite()
    if made[is_good].unique().numel() < _LEAST_EVIDENCE:
        return False
    for field in fields:
        if field.values is None or not made.dim() or field.shape != made.shape:
            continue
        for name in sorted(ops.OF_ONE_ARGUMENT):
            again = getattr(torch, name)(field.values.double())
            if again.isfinite().equal(is_good) and again[is_good].allclose(made[is_good], rtol=_ROUNDING):
                source.what += f". It is the {name} of batch{spelled(field.path)}"
                source.op, source.module, source.advice = name, None, None
                rows = (~is_good).reshape(len(made), -1).any(1).nonzero().flatten().tolist()
                if 2 * len(rows) <= len(made):
                    _add_rows(source, [field.values], rows, samples, frames)
                return True
    return False
