"""Remembers the last few batches of every DataLoader: their indices, and copies of their small tensors.

This runs in healthy programs, so it calls nothing of theirs, holds none of their tensors, and does bounded work.
"""

from __future__ import annotations

import collections
import copy
import ctypes
import functools
import itertools
import threading
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..introspect.objects import Path, is_plain, items_of, step_for
from ..runtime import internals
from ..runtime.installed import BUILD
from ..runtime.tensors import holds_its_data, is_dense
from .indices import is_an_array
from .passes import Pass

MOST_BATCHES = 64  # a trainer may gather this many for one step, and a host that does not wait runs ahead too
LARGEST_COPY = 128 << 10  # bytes
MOST_FIELDS = 64
_TAG = "_torchguard_batch"  # on a storage: a weak reference to the tensor would break `swap_tensors`
_CAN_TAG = BUILD.release >= (2, 4)  # earlier, each call makes a new Python object for the storage
_PROBES = 256
FIRST_BYTES = 64
_MOST_BYTES = 16 << 20
_MOST_INDICES_IN_AN_ARRAY = 1 << 13  # a list has cost the loader more than it costs us, but an array has not


class Field(NamedTuple):
    path: Path
    shape: torch.Size
    dtype: torch.dtype
    values: Tensor | None  # a copy, if it is small and on the host
    address: int = 0  # of the original
    is_on_host: bool = True
    start: bytes = b""  # of the copy, by which most tensors are told apart
    as_it_came: tuple[int, Tensor] | None = None  # of a large one: its version, and some of its values
    slices: tuple[int, ...] | None = None  # in a batch of graphs: where each starts, and the end. Empty if unknown

    @property
    def size(self) -> int:
        """In bytes."""
        return self.shape.numel() * _element_size(self.dtype)


@dataclass(eq=False, repr=False)
class Batch:
    number: int  # within its pass, from 1
    indices: Any  # a tuple; one index where the loader makes no batches; None if they are unknown
    fields: list[Field]
    is_complete: bool  # the fields are all that it held
    names: tuple[str, tuple[Any, ...]] | None  # the key and the values of a list that names its rows
    loader_pass: Pass
    copied_bytes: int

    @property
    def count(self) -> int:
        """Of its samples, or 0 if that is not known."""
        return len(self.indices) if isinstance(self.indices, tuple) else 0


class BatchMemory:
    def __init__(self) -> None:
        self._recent: collections.deque[Batch] = collections.deque()
        self._bytes = 0
        self._passes: dict[int, Pass] = {}  # by the iterator's id, since libraries copy and pickle its attributes
        self._lock = threading.Lock()

    def batches(self) -> list[Batch]:
        """Oldest first."""
        with self._lock:
            return list(self._recent)

    def latest(self) -> Batch | None:
        try:
            return self._recent[-1] if self._recent else None
        except IndexError:  # another thread has just emptied it. A lock would cost every step more
            return None

    def pass_of(self, iterator: Any) -> Pass:
        key = id(iterator)
        if key not in self._passes:
            self._passes[key] = Pass(iterator)
            weakref.finalize(iterator, self._passes.pop, key)
        return self._passes[key]

    def begin_pass(self, loader: Any, iterator: Any) -> Pass:
        loader_pass = self.pass_of(iterator)
        if loader_pass.delivered:  # persistent workers keep their iterator, which has drawn the first indices already
            loader_pass = self._passes[id(iterator)] = copy.copy(loader_pass)
            loader_pass.delivered, loader_pass.refused = 0, set()
        loader_pass.loader, loader_pass.is_exhausted = weakref.ref(loader), False
        return loader_pass

    def end_pass(self, iterator: Any) -> None:
        self.pass_of(iterator).is_exhausted = True

    def remember_indices(self, iterator: Any, indices: Any) -> None:
        loader_pass = self.pass_of(iterator)
        if loader_pass.has_indices:
            number = internals.loaders.number_being_sent(iterator)
            loader_pass.pending[threading.get_ident() if number is None else number] = plain_copy(indices)

    def remember_batch(self, iterator: Any, data: Any, awaited: int | None) -> None:
        """`awaited` is the number of the batch that was due from the workers when this one was asked for."""
        loader_pass = self.pass_of(iterator)
        loader_pass.note_this_thread()
        loader_pass.delivered += 1
        indices = loader_pass.pending.pop(threading.get_ident() if awaited is None else awaited, None)
        if awaited is not None and internals.loaders.number_awaited(iterator) != awaited + 1:
            indices = None  # another thread took a batch meanwhile, and it may have been that one
        fields, is_complete = _fields_of(data, loader_pass)
        batch = Batch(
            number=internals.loaders.batches_delivered(iterator),
            indices=indices,
            fields=fields,
            is_complete=is_complete,
            names=names_in(data) if loader_pass.collator else None,
            loader_pass=loader_pass,
            copied_bytes=sum(bytes_in(field.values) for field in fields if field.values is not None),
        )
        with self._lock:
            self._recent.append(batch)
            self._bytes += batch.copied_bytes
            while len(self._recent) > MOST_BATCHES or self._bytes > _MOST_BYTES:
                self._bytes -= self._recent.popleft().copied_bytes

    def forget(self) -> None:
        with self._lock:
            self._recent.clear()
            self._bytes = 0


def plain_copy(indices: Any) -> Any:
    """Numbers and strings, alone or in tuples. None for any other thing that a sampler may yield."""
    kind = type(indices)
    if kind is int or kind is str:
        return indices
    if kind is list or kind is tuple:
        if all(type(index) is int for index in indices):
            return tuple(indices)
        copies = tuple(map(plain_copy, indices))
        return None if None in copies else copies
    with internals.modes.unobserved():
        return plain_copy(_unpacked(indices)) if 0 < _count_in_array(indices) <= _MOST_INDICES_IN_AN_ARRAY else None


def _count_in_array(indices: Any) -> int:
    """0 unless it is a range, a host tensor, or one of numpy's arrays or numbers."""
    kind = type(indices)
    if kind is range:
        return len(indices)
    if kind is Tensor:
        return int(indices.numel()) if holds_its_data(indices) and indices.device.type == "cpu" else 0
    return int(getattr(indices, "size", 0)) if is_an_array(indices) else 0


def _unpacked(array: Any) -> Any:
    return list(array) if type(array) is range else array.tolist()


def _fields_of(data: Any, loader_pass: Pass) -> tuple[list[Field], bool]:
    """And whether they are all that the batch holds."""
    if internals.modes.is_jit_tracing():
        return [], False
    contents = contents_of(data)
    with internals.modes.unobserved():
        readable = [(path, tensor) for path, tensor in contents.tensors if can_be_read(tensor)]
        fields = [_field_of(path, tensor, loader_pass.has_a_row_for_each) for path, tensor in readable[:MOST_FIELDS]]
        if loader_pass.collator is not None and loader_pass.collator.joins_graphs:
            fields = [field._replace(slices=_slices_at(data, field.path)) for field in fields]
    return fields, contents.is_complete and len(fields) == len(contents.tensors)


def can_be_read(tensor: Tensor) -> bool:
    return holds_its_data(tensor) or (is_dense(tensor) and not tensor.numel())


def _field_of(path: Path, original: Tensor, has_rows: bool) -> Field:
    tensor = original.detach() if original.requires_grad else original
    is_on_host = tensor.device.type == "cpu"
    address = tensor.data_ptr() if is_on_host or tensor.is_cuda else 0
    if is_on_host and bytes_in(tensor) <= LARGEST_COPY:  # a copy holds no shared or pinned memory, and cannot change
        values = tensor.clone(memory_format=torch.contiguous_format)
        return Field(path, tensor.shape, tensor.dtype, values, address, start=bytes_of(values, FIRST_BYTES))
    if _CAN_TAG:  # its address alone may be that of another tensor later
        setattr(tensor.untyped_storage(), _TAG, True)
    as_it_came = _state_of(tensor) if _CAN_TAG and has_rows and is_on_host else None
    return Field(path, tensor.shape, tensor.dtype, None, address, is_on_host, as_it_came=as_it_came)


def _state_of(tensor: Tensor) -> tuple[int, Tensor] | None:
    """A write through numpy or `.data` leaves the version as it is."""
    version = internals.tensors.version_of(tensor)
    if version is None or not tensor.is_contiguous():
        return None
    step = tensor.numel() // _PROBES - 1 | 1  # odd, so as not to stay in one column
    return version, tensor.as_strided([_PROBES], [step]).clone().view(torch.uint8)


def is_tagged(tensor: Tensor) -> bool:
    return _CAN_TAG and hasattr(tensor.untyped_storage(), _TAG)


def is_unchanged(field: Field, original: Tensor) -> bool:
    then, now = field.as_it_came, field.as_it_came and _state_of(original)
    return then is not None and now is not None and then[0] == now[0] and torch.equal(then[1], now[1])


def _slices_at(part: Any, path: Path) -> tuple[int, ...] | None:
    if internals.geometric.is_a_graph(part):
        slices = internals.geometric.slices_of(part, path)
        return tuple(slices.tolist()) if type(slices) is Tensor and slices.device.type == "cpu" else ()
    return _slices_at(dict(items_of(part) or ()).get(path[0]), path[1:]) if path else None


@functools.lru_cache(maxsize=None)
def _element_size(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=dtype).element_size()


def bytes_of(contiguous: Tensor, most: int = LARGEST_COPY) -> bytes:
    """Of a tensor on the host. Comparing these is several times as quick as any op, and NaN equals NaN."""
    return ctypes.string_at(contiguous.data_ptr(), min(most, bytes_in(contiguous)))


def bytes_in(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


NAME_KEYS = ("id", "path", "file_name")  # by which a sample says which one it is
MOST_VISITS = 512
_MOST_NAMES = 4096
_MOST_ITEMS = 128  # of one container


class Contents(NamedTuple):
    tensors: list[tuple[Path, torch.Tensor]]
    is_complete: bool  # or else the batch has parts that were out of bounds, or could not be looked into


def contents_of(batch: Any) -> Contents:
    """The plain tensors nearest the top, within a fixed amount of work, and without running the program's code."""
    waiting: collections.deque[tuple[Path, Any]] = collections.deque([((), batch)])
    tensors, is_complete, visits_left = [], True, MOST_VISITS
    while waiting:
        path, value = waiting.popleft()
        if type(value) is torch.Tensor:
            tensors.append((path, value))
            continue
        stored, most = items_of(value), min(visits_left, _MOST_ITEMS)
        items = [] if stored is None else list(itertools.islice(stored, most + 1))
        is_complete &= stored is not None and len(items) <= most
        del items[most:]
        visits_left -= len(items)
        waiting += [((*path, step_for(key)), item) for key, item in items if not is_plain(item)]
    return Contents(tensors, is_complete)


def names_in(batch: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The first list of strings at the top of a batch that names its rows, after its key."""
    for key in NAME_KEYS if type(batch) is dict else ():
        names = batch.get(key)
        if (type(names) is list or type(names) is tuple) and len(names) <= _MOST_NAMES:
            return (key, tuple(names)) if all(type(name) is str for name in names) else None
    return None
