"""A record: what is copied of a condition's values, and all that it takes to explain them later."""

from __future__ import annotations

import math
from typing import Iterable, NamedTuple

import torch

from ..messages.finding import Finding, Requirement, ValueStats
from ..runtime.call_sites import CallSite
from ..runtime.tensors import Shape, TensorMeta, compact, unravel, widened
from . import findings
from .conditions import Condition, decreases_in
from .findings import value_stats
from .guarded_call import Check
from .ring import Slot

SMALL = 1 << 16  # elements; up to here, copying a tensor whole costs less than reducing it
_INT32 = 2**31


class Packing(NamedTuple):
    """How the values were copied."""

    digested_shape: Shape | None  # of values that were too many to copy
    is_marked: bool
    never_read: tuple[int, ...]
    must_ascend: bool = False  # the reader marks those that do not


class Record(NamedTuple):
    """It holds no tensor and no frame. The compiled front makes these too, and gives the fields in this order."""

    op_path: str
    requirement: Requirement
    shape: Shape  # of the values
    passed_shape: Shape  # of the argument, before the op reshaped it
    described_shape: Shape  # of the subject, or else of the argument, as are the next two
    described_dtype: torch.dtype
    described_device: torch.device
    has_subject: bool
    call_site: CallSite
    packing: Packing


_WHOLE = Packing(digested_shape=None, is_marked=False, never_read=())


def make(check: Check, call_site: CallSite, must_be_small: bool) -> tuple[Record, torch.Tensor]:
    """The record, and the tensor whose copy belongs to it."""
    call, condition = check
    packing, to_copy = _pack(condition, must_be_small)
    record = Record(
        op_path=call.op_path,
        requirement=condition.requirement,
        shape=condition.values.shape,
        passed_shape=call.passed_shape(condition),
        described_shape=condition.described.shape,
        described_dtype=condition.described.dtype,
        described_device=condition.described.device,
        has_subject=condition.subject is not None,
        call_site=call_site,
        packing=packing,
    )
    return record, to_copy


def _pack(condition: Condition, must_be_small: bool) -> tuple[Packing, torch.Tensor]:
    marked, never_read = condition.marked, condition.never_read
    values = compact(condition.values) if marked is None else condition.values
    if must_be_small or values.numel() > SMALL:
        return Packing(values.shape, is_marked=marked is not None, never_read=never_read), _digest(condition, values)
    if marked is not None:
        side_by_side = torch.stack([values.to(_widest(values)), marked.to(_widest(values))])
        return Packing(digested_shape=None, is_marked=True, never_read=never_read), side_by_side
    if values.element_size() < 4:  # so few bits could equal those of the slot's stamp
        values = widened(values)
    return _WHOLE._replace(never_read=never_read) if never_read else _WHOLE, values


def _widest(values: torch.Tensor) -> torch.dtype:
    return torch.float64 if values.is_floating_point() else torch.int64


def _digest(condition: Condition, values: torch.Tensor) -> torch.Tensor:
    """Two values, each followed by its flat position: the extremes, or a marked one and whether it is."""
    if condition.marked is None:
        flat = condition.without_ignored(values).reshape(-1)
        parts = [*flat.min(0), *flat.max(0)]
    else:
        is_marked, at = condition.marked.reshape(-1).to(torch.uint8).max(0)
        parts = [values.reshape(-1).gather(0, at), at, is_marked, at]
    return torch.stack([part.to(_widest(values)) for part in parts])


def finding_in(slot: Slot) -> Finding | None:
    """Read a record, with CPU ops alone. None if it is valid, withdrawn, or never arrived."""
    record: Record | None = slot.record
    if record is None or not slot.has_arrived():
        return None
    if record.packing.digested_shape is None:
        condition = _condition_of_copy(record, slot.read())
        values, stats = condition.values, value_stats(condition) if _is_violated(condition) else None
    else:
        values, stats = None, _stats_of_digest(record, slot.read())
    if stats is None:
        return None
    return findings.assemble(
        record.op_path,
        record.requirement,
        stats,
        shape=torch.Size(record.shape),
        passed_shape=record.passed_shape,
        described=TensorMeta(record.described_shape, record.described_dtype, record.described_device),
        has_subject=record.has_subject,
        call_site=record.call_site,
        values=values,
    )


def _condition_of_copy(record: Record, copy: torch.Tensor) -> Condition:
    values, marked = (copy[0], copy[1].bool()) if record.packing.is_marked else (copy.expand(record.shape), None)
    required = record.requirement
    condition = Condition(
        required.kind, required.argument, values, low=required.low, high=required.high, ignore=required.ignore
    )
    if record.packing.must_ascend:
        marked = decreases_in(values, first_is_zero=0 in record.packing.never_read)
    if record.packing.never_read:  # no assert came of these, so they must not take the blame for another
        marked = condition.is_bad(values) if marked is None else marked
        for position in record.packing.never_read:
            marked[position] = False
    return condition._replace(marked=marked)


def _is_violated(condition: Condition) -> bool:
    return bool((condition.is_bad(compact(condition.values)) if condition.marked is None else condition.marked).any())


def _stats_of_digest(record: Record, digest: torch.Tensor) -> ValueStats | None:
    if record.packing.is_marked:
        value, at, is_marked, _ = digest.tolist()
        bad = [(value, at)] if is_marked else []
    else:
        least, least_at, most, most_at = digest.tolist()
        low, high = record.requirement.low, record.requirement.high
        bad = [(value, at) for value, at in ((most, most_at), (least, least_at)) if not low <= value <= high]
    bad = [(value, at) for value, at in bad if at not in record.packing.never_read]
    if not bad:
        return None
    value, at = bad[0]
    finite = {value for value, _ in bad if math.isfinite(value)}
    return ValueStats(
        value=value,
        position=unravel(int(at), record.packing.digested_shape or ()),
        count=None,
        not_finite=sum(not math.isfinite(value) for value, _ in bad),
        least=min(finite, default=math.inf),
        most=max(finite, default=-math.inf),
        distinct=finite,
    )


def first_narrowed(slots: Iterable[Slot]) -> Finding | None:
    """The device has passed these, so they are valid, unless a kernel cut an index to 32 bits before its assert."""
    wide = (slot for slot in slots if slot.record and slot.dtype is torch.int64 and not fits_32_bits(slot.read()))
    return next(filter(None, map(finding_in, wide)), None)


def fits_32_bits(values: torch.Tensor) -> bool:
    least, most = torch.aminmax(values)
    return least.item() > -_INT32 and most.item() < _INT32
