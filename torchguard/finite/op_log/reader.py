"""Reading the op log after a failure, and finding those of its tensors that are still alive."""

from __future__ import annotations

import collections
import functools
import math
from dataclasses import dataclass
from types import FrameType
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from ...introspect import graphs, objects
from ...introspect.graphs import name_of_node
from ...introspect.model_tree import ModelTree
from ...runtime import internals
from .. import ops
from . import (
    BY_HAND,
    MEASURED,
    NEVER,
    Entry,
    Extremes,
    LoggedInput,
    OpCall,
    OpLog,
    StorageInfo,
    View,
    extremes_of,
    info_of,
    storage_of,
)

_NO_NUMBER = -1  # of a parameter


class MinMax(NamedTuple):
    least: float = 0.0
    most: float = 0.0

    @classmethod
    def of(cls, extremes: Extremes | None) -> MinMax:
        return cls() if extremes is None else cls(*(extreme.item() for extreme in extremes))

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.most)

    @property
    def is_bad(self) -> bool:
        return not (math.isfinite(self.least) and math.isfinite(self.most))

    @property
    def magnitude(self) -> float:
        return max(abs(self.least), abs(self.most))

    @property
    def kind(self) -> str:
        return "NaN" if self.has_nan else "inf"


class Span(NamedTuple):
    """Addresses, from `start` up to but not including `end`."""

    start: int
    end: int

    @classmethod
    def of(cls, view: View) -> Span:
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides))
        return cls(view.address, view.address + (last + 1) * view.dtype.itemsize)

    def meets(self, other: Span) -> bool:
        return self.start < other.end and other.start < self.end

    def holds(self, other: Span) -> bool:
        return self.start <= other.start and other.end <= self.end

    def without(self, other: Span) -> list[Span]:
        parts = Span(self.start, min(self.end, other.start)), Span(max(self.start, other.end), self.end)
        return [part for part in parts if part.start < part.end]


@dataclass(eq=False)
class LoggedValue:
    """An entry, with its extremes read."""

    number: int
    entry: Entry
    values: MinMax

    @property
    def call(self) -> OpCall | None:
        return self.entry.call

    @property
    def family(self) -> str:
        """Empty for a snapshot, and for a custom op, whose name promises nothing."""
        return self.call.plan.family if self.call and self.call.plan.is_torchs else ""

    @property
    def op(self) -> str | None:
        """For a backward op, the forward op that it belongs to."""
        if self.call is None:
            return None
        return name_of_node(self.call.formula) if self.call.formula and self.is_in_a_formula else self.call.plan.name

    @property
    def is_in_a_formula(self) -> bool:
        return self.call is not None and self.call.formula not in (None, BY_HAND)

    @property
    def was_asked_for(self) -> bool:
        """Whether an argument was itself NaN or inf, as in a mask. A bound of `clamp`, or a norm's order, is none."""
        numbers = self.call.arguments if self.call and not self.family.startswith(("clamp", "hardtanh")) else ()
        if self.family == "nan_to_num":
            numbers = numbers[:2]  # an inf for `posinf` only lets an inf through
        return "norm" not in self.family and any(type(each) is float and not math.isfinite(each) for each in numbers)

    @property
    def of_own_making(self) -> MinMax | None:
        return MinMax.of(self.call.of_own_making) if self.call and self.call.of_own_making else None


class LogReader:
    """For one failure. The tensors that it knows are those behind `values`, and those that the frames lead to."""

    def __init__(self, op_log: OpLog, values: Sequence[Tensor], frames: Sequence[FrameType], models: ModelTree) -> None:
        self._op_log, self._values, self._frames, self.models = op_log, values, frames, models
        self._values_read: dict[int, LoggedValue] = {}
        self._parameters: dict[tuple[StorageInfo, View], LoggedValue | None] = {}

    def of_tensor(self, tensor: Tensor) -> LoggedValue | None:
        """As it is now. None unless an op in the op log has written to it."""
        tensor = internals.tensors.local_part(tensor)
        storage = storage_of(tensor)
        if storage is None or tensor.dtype not in MEASURED or info_of(storage).written_at == NEVER:
            return None
        return self.of_operand(self._op_log.operand(tensor, storage, afresh=True))

    def of_operand(self, operand: LoggedInput) -> LoggedValue | None:
        """None if the op log has forgotten it, or never saw it."""
        if not operand.storage_info.is_parameter or operand.number is not None:
            return self._read(operand.number)
        key = operand.storage_info, operand.view
        if key not in self._parameters:
            tensor = self.tensor_at(operand.storage_info, operand.view) if operand.view.dtype in MEASURED else None
            extremes = None if tensor is None else extremes_of(tensor)
            entry = Entry(None, operand.view, operand.storage_info, extremes, is_whole=False, earlier=None)
            self._parameters[key] = None if tensor is None else LoggedValue(_NO_NUMBER, entry, MinMax.of(extremes))
        return self._parameters[key]

    def _read(self, number: int | None) -> LoggedValue | None:
        if number is not None and number not in self._values_read and (entry := self._op_log.entry(number)):
            self._values_read[number] = LoggedValue(number, entry, MinMax.of(entry.extremes))
        return None if number is None else self._values_read.get(number)

    def inputs(self, logged: LoggedValue) -> list[LoggedValue]:
        """The operands of an op that can have affected its result, or the entries whose values a snapshot has read."""
        if logged.call is None:
            return list(self._writers(logged.entry))
        return [found for operand in _that_matter(logged, logged.call) if (found := self.of_operand(operand))]

    def knows_every_input(self, logged: LoggedValue) -> bool:
        if logged.call is None or logged.call.has_hidden_operand:
            return False
        return all(self.of_operand(each) for each in logged.call.operands if each.view.dtype in MEASURED)

    def _writers(self, snapshot: Entry) -> Iterator[LoggedValue]:
        """Latest first, without those that later ones have overwritten."""
        unaccounted, number = [Span.of(snapshot.view)], snapshot.earlier
        while unaccounted and (entry := self._op_log.entry(number)):
            span = Span.of(entry.view)
            if entry.is_whole or any(span.meets(part) for part in unaccounted):
                yield from filter(None, [self._read(number)])
            if entry.is_whole:
                return
            if span.end - span.start == entry.view.shape.numel() * entry.view.dtype.itemsize:
                unaccounted = [rest for part in unaccounted for rest in part.without(span)]
            number = entry.earlier

    def tensor_of(self, logged: LoggedValue) -> Tensor | None:
        """Its values, if they are still there."""
        storage_info = logged.entry.storage_info
        is_unchanged = storage_info.is_parameter or storage_info.written_at <= logged.number
        return self.tensor_at(storage_info, logged.entry.view) if is_unchanged else None

    def copy_of(self, original: LoggedValue) -> Tensor | None:
        """The program may have let go of a batch once it was on the GPU."""
        for logged in list(self._values_read.values()):
            is_a_copy = logged.family in ops.COPIES and logged.entry.view.shape == original.entry.view.shape
            if is_a_copy and self.inputs(logged) == [original] and (tensor := self.tensor_of(logged)) is not None:
                return tensor
        return None

    def tensor_given_as(self, operand: LoggedInput) -> Tensor | None:
        is_unchanged = operand.storage_info.written_at <= (NEVER if operand.number is None else operand.number)
        return self.tensor_at(operand.storage_info, operand.view) if is_unchanged else None

    def tensor_at(self, storage_info: StorageInfo, view: View) -> Tensor | None:
        holder = next(iter(self.tensors_on(storage_info)), None)
        if holder is None:
            return None
        storage = holder.untyped_storage()
        if not Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes()).holds(Span.of(view)):
            return None
        offset = (view.address - storage.data_ptr()) // view.dtype.itemsize
        return torch.empty(0, dtype=view.dtype, device=holder.device).set_(storage, offset, view.shape, view.strides)

    def tensors_on(self, storage_info: StorageInfo) -> list[Tensor]:
        """The program's own."""
        return self._live.get(storage_info, [])

    @functools.cached_property
    def _live(self) -> dict[StorageInfo, list[Tensor]]:
        tensors = [*self._values, *(own for _, _, own in (*self.models.parameters(), *self.models.buffers()))]
        for node in graphs.nodes_from(value.grad_fn for value in self._values):
            tensors += [tensor for _, tensor in internals.autograd.saved_tensors(node)]
            tensors += [node.variable] if internals.autograd.is_a_leaf(node) else []
        for module, _, _ in self.models.members.values():
            tensors += objects.attributes_of(module).values()
        tensors += [found.value for some in objects.reach(self._frames) for found in some]
        found = collections.defaultdict(list)
        for tensor in tensors:
            if (storage := storage_of(tensor)) is not None:
                found[info_of(storage)].append(tensor)
        return found


def _that_matter(logged: LoggedValue, call: OpCall) -> Sequence[LoggedInput]:
    if logged.family == "where" and call.of_branches:
        taken = zip(call.arguments[1:], map(MinMax.of, call.of_branches))
        return [call.operands[0], *(branch for branch, values in taken if values.is_bad or not logged.values.is_bad)]
    if logged.family in ("batch_norm", "batch_norm_legit") and call.arguments[5:6] == [True]:  # in training
        return [operand for operand in call.arguments[:3] if isinstance(operand, LoggedInput)]
    return call.operands
