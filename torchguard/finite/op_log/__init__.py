"""The op log: the extremes of every op's result, kept on its device. Nothing reads them unless something fails.

`switch` turns on the dispatch `mode` that fills it. After a failure `reader` reads it, `backtrace` follows a bad value
back with the help of `masking`, and `wording` puts that into words, with `reasons` and `rows`.

The log holds none of the program's tensors. Each storage is tagged with the entry that last wrote to it.
"""

from __future__ import annotations

import collections
import itertools
from typing import Any, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from ...runtime import internals
from ...runtime.call_sites import CallSite
from ...runtime.tensors import PLAIN_TYPES, compact, is_dense
from .plans import Plan, Treatment

MOST_ENTRIES = 1 << 15  # in each of two generations; each takes 1 KiB on the device
MEASURED = {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128}
BY_HAND = "by hand"  # for a formula: a hook, or the backward method of a custom function
NEVER = -1  # in place of an entry's number
_TAG = "_torchguard_op_log"
_is_dense_by_keys: dict[int, bool] = {}

Extremes = Tuple[Tensor, Tensor]  # the least value and the greatest. Both are NaN if any value is


class StorageInfo:
    """Of one storage."""

    __slots__ = ("is_parameter", "latest", "written_at")

    def __init__(self) -> None:
        self.latest: int | None = None  # the entry that wrote to it last, or that has read all of it since
        self.written_at = NEVER
        self.is_parameter = False  # which is read only if a backtrace leads to it


class View(NamedTuple):
    """Where a tensor lies."""

    shape: torch.Size
    strides: tuple[int, ...]
    address: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> View:
        return cls(tensor.shape, tensor.stride(), tensor.data_ptr(), tensor.dtype)


class LoggedInput(NamedTuple):
    number: int | None  # of the entry that describes it. A parameter has none, nor have integers from outside
    view: View
    storage_info: StorageInfo


class OpCall(NamedTuple):
    plan: Plan
    arguments: Sequence[Any]  # the positional ones: an Operand for each tensor, and numbers as they were
    operands: Sequence[LoggedInput]  # every tensor whose values it read
    has_hidden_operand: bool  # such as a sparse one, which the op log cannot read
    call_site: CallSite | None  # for a backward op, that of its forward call
    formula: str | None  # the name of the backward formula that called it, or BY_HAND
    is_trained: bool = False  # it is a layer, and the gradients that pass through it depend on its input
    of_own_making: Extremes | None = None  # for an op with a domain: of the results whose inputs were finite
    of_branches: Sequence[Extremes] = ()  # for `where`: of what it took from each


class Entry(NamedTuple):
    """An op's result, or a snapshot: the values that an op was given, where no result describes just those."""

    call: OpCall | None  # None for a snapshot
    view: View
    storage_info: StorageInfo
    extremes: Extremes | None  # None for integers, and for uninitialised memory
    is_whole: bool  # it covers the storage
    earlier: int | None  # the storage's entry before this one, where that still matters
    was_computed: bool = False  # for a snapshot: autograd saw it made, or it is part of a backward pass


class _Generation:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.call_sites: dict[int, CallSite] = {}  # by autograd's sequence number
        self.sent: list[LoggedInput] = []  # gradients, as they were before they were combined with those of other ranks
        self.backward_starts: list[int] = []  # in the numbers of entries


class OpLog:
    def __init__(self) -> None:
        self._previous, self._current = _Generation(), _Generation()  # a second optimizer needs the last step
        self._retired: collections.deque[Entry] = collections.deque()
        self._numbers = itertools.count()
        self._trusted_from = 0
        self.has_seen_a_decomposition = False  # of a complex matrix, or with complex vectors

    def __len__(self) -> int:
        return len(self._previous.entries) + len(self._current.entries) + len(self._retired)

    def is_blank(self) -> bool:
        return not (self._previous.entries or self._current.entries)

    def next_step(self) -> None:
        self.doubt()
        self._rotate()

    def doubt(self) -> None:
        """Tensors may have been written unseen, so each is read again at its next use."""
        self._trusted_from = next(self._numbers)

    def erase(self) -> None:
        self._previous, self._current = _Generation(), _Generation()
        self._retired.clear()
        self.has_seen_a_decomposition = False

    def entry(self, number: int | None) -> Entry | None:
        return None if number is None else self._current.entries.get(number) or self._previous.entries.get(number)

    def remember_sent(self, gradients: LoggedInput) -> None:
        self._current.sent.append(gradients)

    def sent(self) -> list[LoggedInput]:
        return self._current.sent or self._previous.sent

    def begin_backward(self) -> None:
        if self._current.entries:
            self._current.backward_starts.append(next(self._numbers))

    def backward_passes_since(self, number: int) -> int:
        return sum(start > number for start in (*self._previous.backward_starts, *self._current.backward_starts))

    def remember_call_site(self, sequence_number: int, call_site: CallSite) -> None:
        self._current.call_sites.setdefault(sequence_number, call_site)

    def call_site_of(self, sequence_number: int) -> CallSite | None:
        return self._current.call_sites.get(sequence_number) or self._previous.call_sites.get(sequence_number)

    def operand(self, tensor: Tensor, storage: Any, *, afresh: bool = False) -> LoggedInput:
        """An input of an op. It gets a snapshot, unless the latest entry is known to describe it."""
        storage_info, view = info_of(storage), View.of(tensor)
        if type(tensor) is torch.nn.Parameter:
            storage_info.is_parameter = True
        if storage_info.is_parameter:
            return LoggedInput(None, view, storage_info)
        if view.dtype not in MEASURED:
            return LoggedInput(storage_info.latest, view, storage_info)
        latest, is_whole = self.entry(storage_info.latest), _covers(tensor, storage)
        # numpy makes a storage that it shares unresizable, and may write to it at any time.
        is_trusted = (
            storage_info.latest is not None and storage_info.latest >= self._trusted_from and storage.resizable()
        )
        if is_trusted and is_whole and latest and latest.is_whole and latest.view.dtype is view.dtype and not afresh:
            return LoggedInput(storage_info.latest, view, storage_info)
        base = internals.tensors.view_base(tensor)
        was_computed = not (tensor if base is None else base).is_leaf or internals.autograd.is_in_backward()
        number = self._add(
            Entry(None, view, storage_info, extremes_of(tensor), is_whole, storage_info.latest, was_computed)
        )
        if is_whole:
            storage_info.latest = number
        return LoggedInput(number, view, storage_info)

    def add_result(self, tensor: Tensor, storage: Any, call: OpCall, known: Extremes | None = None) -> Extremes | None:
        """Returns its extremes, which are measured unless they are `known`."""
        storage_info = info_of(storage)
        if storage_info.is_parameter:
            return None
        view, is_filled = View.of(tensor), call.plan.treatment is not Treatment.UNINITIALISED
        extremes = (known or extremes_of(tensor)) if is_filled and view.dtype in MEASURED else None
        is_whole = is_filled and _covers(tensor, storage)
        entry = Entry(call, view, storage_info, extremes, is_whole, None if is_whole else storage_info.latest)
        storage_info.latest = storage_info.written_at = self._add(entry)
        return extremes

    def _add(self, entry: Entry) -> int:
        number = next(self._numbers)
        self._current.entries[number] = entry
        if self._retired:  # one freed for each one made, so that the garbage collector is not prompted to run
            self._retired.pop()
        if len(self._current.entries) >= MOST_ENTRIES:
            self._rotate()
        return number

    def _rotate(self) -> None:
        if self._current.entries:
            self._retired = collections.deque(self._previous.entries.values())
            self._previous, self._current = self._current, _Generation()


def extremes_of(tensor: Tensor) -> Extremes:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_contiguous():  # or aminmax would copy it
        tensor = compact(tensor)
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return torch.aminmax(tensor)


def _covers(tensor: Tensor, storage: Any) -> bool:
    return bool((tensor if tensor.is_contiguous() else compact(tensor)).nbytes >= storage.nbytes())


def storage_of(value: Any) -> Any:
    """None unless it is a plain tensor that holds values. FSDP frees a tensor and keeps its shape."""
    if type(value) not in PLAIN_TYPES or not _is_dense(value) or not value.numel():
        return None
    storage = value.untyped_storage()
    return storage if storage.nbytes() else None


def _is_dense(tensor: Tensor) -> bool:
    """Its dispatch keys decide that, and are quicker to get."""
    if internals.dispatch.key_set_as_int is None:
        return is_dense(tensor)
    keys = internals.dispatch.key_set_as_int(internals.dispatch.keys_of(tensor))
    if keys not in _is_dense_by_keys:
        _is_dense_by_keys[keys] = is_dense(tensor)
    return _is_dense_by_keys[keys]


def info_of(storage: Any) -> StorageInfo:
    storage_info: StorageInfo | None = getattr(storage, _TAG, None)
    if storage_info is None:
        storage_info = StorageInfo()
        setattr(storage, _TAG, storage_info)
    return storage_info
