"""The extremes of every op's result, kept on its device. Nothing reads them unless something fails.

The tape holds none of the program's tensors. Each storage is tagged with the number of the entry that last wrote it.
"""

from __future__ import annotations

import collections
import itertools
from typing import Any, Iterator, NamedTuple, Sequence, Union

import torch
from torch import Tensor

from ...runtime import internals, tags
from ...runtime.origin import Origin
from ...runtime.tensors import PLAIN_TYPES, Outline, compact, is_dense

MOST_ENTRIES = 1 << 15  # in each of two generations; each takes 1 KiB on the device
_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64}
_WRITER = "_torchguard_writer"  # the tag
_NOTHING_YET = -1  # the writer of uninitialised memory
_A_PARAMETER = -2  # which is read only if the trail leads to it


class ParameterAt(NamedTuple):
    address: int  # of a parameter, or of a view of one


Writer = Union[int, ParameterAt]


class OpCall(NamedTuple):
    op: Any
    inputs: Sequence[Writer]
    origin: Origin | None  # for a backward op, that of its forward call
    formula: str | None  # the name of the backward formula that called it
    was_asked_for: bool  # an argument was itself NaN or inf, as in a mask


class Outsider(NamedTuple):
    """A tensor that no op on the tape has made."""

    outline: Outline
    address: int
    is_computed: bool  # autograd saw it made by more than a view


class Entry(NamedTuple):
    made_by: OpCall | Outsider
    least: Tensor
    most: Tensor
    rest_of_storage: int | None  # the earlier writer, where the op wrote only part of it


class _Generation:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.origins: dict[int, Origin] = {}  # by autograd's sequence number


class Tape:
    def __init__(self) -> None:
        self._previous, self._current = _Generation(), _Generation()  # a second optimizer needs the last step
        self._retired: collections.deque[Entry] = collections.deque()
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._previous.entries) + len(self._current.entries) + len(self._retired)

    def is_blank(self) -> bool:
        return not (self._previous.entries or self._current.entries)

    def next_step(self) -> None:
        if self._current.entries:
            self._retired = collections.deque(self._previous.entries.values())
            self._previous, self._current = self._current, _Generation()

    def erase(self) -> None:
        self._previous, self._current = _Generation(), _Generation()
        self._retired.clear()

    def entry(self, number: int) -> Entry | None:
        return self._current.entries.get(number) or self._previous.entries.get(number)

    def remember_origin(self, sequence_number: int, origin: Origin) -> None:
        self._current.origins.setdefault(sequence_number, origin)

    def origin_of(self, sequence_number: int) -> Origin | None:
        return self._current.origins.get(sequence_number) or self._previous.origins.get(sequence_number)

    def writers_of(self, arguments: Sequence[Any]) -> list[Writer]:
        """For the tensors among an op's arguments. One that the tape has not seen gets an entry of its own."""
        writers = []
        for value in arguments:
            if type(value) in PLAIN_TYPES:
                if (storage := _storage_of(value)) is not None:
                    writers.append(self._writer_of(value, storage))
            elif (type(value) is list or type(value) is tuple) and value and type(value[0]) is not int:
                writers += self.writers_of(value)
        return writers

    def add_result(self, tensor: Tensor, call: OpCall) -> None:
        storage = _storage_of(tensor)
        before = getattr(storage, _WRITER, None)
        if storage is not None and before != _A_PARAMETER:
            rest = before if before is not None and tensor.nbytes < storage.nbytes() else None
            setattr(storage, _WRITER, self._add(tensor, call, rest))

    def _writer_of(self, tensor: Tensor, storage: Any) -> Writer:
        if type(tensor) is torch.nn.Parameter:
            setattr(storage, _WRITER, _A_PARAMETER)
        writer: int | None = getattr(storage, _WRITER, None)
        if writer == _A_PARAMETER:
            return ParameterAt(tensor.data_ptr())
        if writer is not None and (writer == _NOTHING_YET or self._still_describes(writer, tensor)):
            return writer
        base = internals.tensors.view_base(tensor)
        is_computed = not (tensor if base is None else base).is_leaf
        writer = self._add(tensor, Outsider(Outline.of(tensor), tensor.data_ptr(), is_computed), None)
        setattr(storage, _WRITER, writer)
        return writer

    def _still_describes(self, writer: int, tensor: Tensor) -> bool:
        entry = self.entry(writer)
        if entry is None or isinstance(entry.made_by, OpCall):
            return entry is not None
        # A batch may be another slice of the same tensor, or a buffer that is filled anew for each step.
        is_the_same = (entry.made_by.address, entry.made_by.outline.numel()) == (tensor.data_ptr(), tensor.numel())
        return is_the_same and writer in self._current.entries

    def _add(self, tensor: Tensor, made_by: OpCall | Outsider, rest_of_storage: int | None) -> int:
        if not tensor.is_contiguous():  # or aminmax would copy it
            tensor = compact(tensor)
            tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        number, (least, most) = next(self._numbers), torch.aminmax(tensor)
        self._current.entries[number] = Entry(made_by, least, most, rest_of_storage)
        if self._retired:  # one freed for each one made, so that the garbage collector is not prompted to run
            self._retired.pop()
        if len(self._current.entries) >= MOST_ENTRIES:
            self.next_step()
        return number


def can_be_taped(value: Any) -> bool:
    return _storage_of(value) is not None


def writer_of(tensor: Tensor) -> int | None:
    return getattr(_storage_of(tensor), _WRITER, None)


def tag_as_parameter(parameter: Tensor) -> None:
    """So that its views are known."""
    if (storage := _storage_of(parameter)) is not None:
        setattr(storage, _WRITER, _A_PARAMETER)


def tag_as_uninitialised(tensor: Tensor) -> None:
    if (storage := _storage_of(tensor)) is not None:
        vars(storage).setdefault(_WRITER, _NOTHING_YET)


def live_tensors() -> Iterator[tuple[int, Tensor]]:
    """After a failure: the tensors that Python still knows, each after the number of its writer."""
    return tags.tagged_tensors(_WRITER)


def _storage_of(value: Any) -> Any:
    """None unless it is a plain tensor that holds floating-point values. FSDP frees a tensor and keeps its shape."""
    if type(value) not in PLAIN_TYPES or value.dtype not in _DTYPES or not is_dense(value) or not value.numel():
        return None
    storage = value.untyped_storage()
    return storage if storage.nbytes() else None
