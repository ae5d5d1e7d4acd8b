"""Records: a condition's values on their way to the host, with all that it takes to explain them later."""

from __future__ import annotations

import math
import os
import threading
from typing import Callable, Dict, NamedTuple, Sequence, TypeVar

import torch

from ..explain.finding import Finding, Requirement, Survey
from ..explain.kinds import Kind
from ..runtime.origin import Origin
from ..runtime.tensors import Outline, compact, unravel
from . import findings
from .conditions import Condition
from .ring import Entry, Kept, Ring, Store
from .survey import take_survey

T = TypeVar("T")

SMALL = 1 << 16  # elements; up to here, copying a tensor whole costs less than reducing it
_INT32 = 2**31


class Record(NamedTuple):
    """Flat, because thousands are alive at once and the garbage collector visits each object."""

    kind: Kind  # the fields of a Requirement come first
    argument: str
    low: float
    high: float
    ignore: int | None
    dim: int | None
    remark: str
    op_path: str  # the op
    shape: torch.Size  # of the values
    passed_shape: torch.Size | None
    described_shape: torch.Size  # of the subject, or else of the argument
    described_dtype: torch.dtype
    device: int
    has_subject: bool
    digested: torch.Size | None  # the shape of what was too large to copy
    is_marked: bool
    origin: Origin


class SilentlyPassed(Exception):
    """A kernel has run on bad data without asserting."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class _ByDevice(Dict[int, T]):
    def __init__(self, make: Callable[[int], T]) -> None:
        self._make, self._lock = make, threading.Lock()

    def __missing__(self, index: int) -> T:
        with self._lock:  # pinned memory is never freed, so two threads may not both allocate it
            return self[index] if index in self else self.setdefault(index, self._make(index))


def first_narrowed(entries: list[Entry]) -> Finding | None:
    """The device has passed these, so they are valid, unless a kernel cut an index to 32 bits before its assert."""
    for entry in entries:
        is_wide = entry.note and entry.dtype is torch.int64
        if is_wide and not _fits_32_bits(entry.read()) and (finding := finding_in(entry)):
            return finding
    return None


def _fits_32_bits(values: torch.Tensor) -> bool:
    least, most = torch.aminmax(values)
    return least.item() > -_INT32 and most.item() < _INT32


def _retire(entries: list[Entry]) -> None:
    whole_segment = entries[0].store.memory[entries[0].first : entries[-1].last + 1]
    if not _fits_32_bits(whole_segment) and (finding := first_narrowed(entries)):
        raise SilentlyPassed(finding)


rings: _ByDevice[Ring] = _ByDevice(lambda index: Ring(index, _retire))
kept: _ByDevice[Kept] = _ByDevice(lambda index: Kept())
if hasattr(os, "register_at_fork"):  # a child cannot use the parent's GPU, and may not see its pinned memory
    os.register_at_fork(after_in_child=rings.clear)
    os.register_at_fork(after_in_child=kept.clear)


def fetch(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Small GPU tensors on the host, for one wait on each device."""
    last = {tensor.get_device(): at for at, tensor in enumerate(tensors)}.values()
    queued = [None if at in last else rings[x.get_device()].add(x, x.shape, None) for at, x in enumerate(tensors)]
    waited_for = {at: tensors[at].cpu() for at in last}
    return [entry.read() if entry else waited_for[at] for at, entry in enumerate(queued)]


def record(
    op_path: str, condition: Condition, shape: torch.Size, passed: torch.Size | None, origin: Origin, capturing: bool
) -> Entry | None:
    """Queue the copy. None if the slots for CUDA graphs have run out."""
    kind, argument, values, low, high, ignore, marked, subject, dim, _, argument_tensor, _, remark, _ = condition
    index = values.get_device()
    store: Store = kept[index] if capturing else rings[index]
    copy, copy_shape, digested = values, shape, None
    if marked is not None or not values.is_contiguous() or shape.numel() > SMALL or capturing:
        copy = values if marked is not None else compact(values)
        # Past half of their memory, graphs get digests alone, of which there is room for many more.
        if copy.numel() > SMALL or (capturing and kept[index].is_half_full()):
            digested, copy = copy.shape, _digest(condition, copy)
        elif marked is not None:
            copy = torch.stack([values.to(_widest(values)), marked.to(_widest(values))])
        copy_shape = copy.shape
    described = subject if subject is not None else values if argument_tensor is None else argument_tensor
    note = (
        kind, argument, low, high, ignore, dim, remark, op_path, shape, passed, described.shape, described.dtype,
        index, subject is not None, digested, marked is not None, origin,
    )  # fmt: skip
    return store.add(copy, copy_shape, note)  # the fields of a Record, which is made only if it is read


def withdraw(records: Sequence[Entry]) -> None:
    """Their op never ran, so they cannot be to blame for anything."""
    for entry in records:
        entry.store.withdraw(entry)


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


def all_entries() -> list[Entry]:
    return [entry for store in (*kept.values(), *rings.values()) for entry in store.entries()]


def finding_in(entry: Entry) -> Finding | None:
    """Read a record, with CPU ops alone. None if it is valid, withdrawn, or never arrived."""
    if entry.note is None or not entry.has_arrived():
        return None
    note, copy = Record(*entry.note), entry.read()
    requirement, values = Requirement(*note[:7]), None
    if note.digested is not None:
        survey = _survey_of_digest(note, requirement, copy)
    else:
        copy, marked = (copy[0], copy[1].bool()) if note.is_marked else (copy, None)
        values = copy.expand(note.shape)
        condition = Condition(note.kind, note.argument, values, note.low, note.high, note.ignore, marked)
        survey = take_survey(condition) if (condition.is_bad(copy) if marked is None else marked).any() else None
    if survey is None:
        return None
    tensor = Outline(note.described_shape, note.described_dtype, torch.device("cuda", note.device))
    shapes = note.shape, note.shape if note.passed_shape is None else note.passed_shape
    return findings.assemble(note.op_path, requirement, survey, shapes, tensor, note.has_subject, note.origin, values)


def _survey_of_digest(note: Record, requirement: Requirement, digest: torch.Tensor) -> Survey | None:
    least, least_at, most, most_at = digest.tolist()
    if note.is_marked:
        bad = [(least, least_at)] if most else []
    else:
        extremes = (most, most_at), (least, least_at)
        bad = [(value, at) for value, at in extremes if not requirement.low <= value <= requirement.high]
    if not bad:
        return None
    finite = {value for value, _ in bad if math.isfinite(value)}
    position = unravel(int(bad[0][1]), note.digested or ())
    extent = min(finite, default=math.inf), max(finite, default=-math.inf)
    return Survey(bad[0][0], position, None, sum(not math.isfinite(value) for value, _ in bad), *extent, finite)
