"""Remembers the last few batches of every DataLoader: their indices, and enough of their data to know it again.

This runs in healthy programs, so it calls nothing of theirs, holds none of their tensors, and does bounded work.
"""

from __future__ import annotations

import collections
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Subset

from ...runtime import internals, tags
from ...runtime.batches import Path, contents_of
from ...runtime.tensors import holds_its_data, is_dense
from ...state.faults import unless_it_fails

MOST_BATCHES = 64  # a trainer may gather this many for one step, and a host that does not wait runs ahead too
LARGEST_COPY = 128 << 10  # bytes
MOST_FIELDS = 64
_MOST_BYTES = 16 << 20
_MOST_INDICES_IN_AN_ARRAY = 1 << 13  # a list has cost the loader more than it costs us, but an array has not
_PROBES = 64
_TAG = "_torchguard_batch"


class Fingerprint(NamedTuple):
    """Of a tensor that is too large to copy."""

    tag: object  # of its storage
    identity: int  # its id
    version: int | None


class Field(NamedTuple):
    path: Path
    shape: torch.Size
    values: Tensor | None = None  # a copy of a small tensor; after `recall`, also a large one that is still there
    fingerprint: Fingerprint | None = None
    probes: Tensor | None = None  # a large tensor's values at every `probe_step`th position


class Pass:
    """What belongs to one iterator."""

    def __init__(self, loader: internals.loaders.LoaderFacts) -> None:
        self.indices: dict[int | None, Any] = {}  # of the batches that are on their way
        self.has_indices = loader.is_map_style and loader.is_in_order
        self.makes_batches = loader.makes_batches
        self.is_default_collate = loader.collate is torch.utils.data.dataloader.default_collate
        self.subset = weakref.ref(loader.dataset) if type.__subclasscheck__(Subset, type(loader.dataset)) else None
        collate = unless_it_fails(lambda: weakref.ref(loader.collate))  # some callables take no weak reference
        self.collate = None if isinstance(collate, Exception) else collate


class Batch(NamedTuple):
    number: int  # within its pass, from 1
    indices: Any  # a tuple; one index where the loader makes no batches; None if they are unknown
    fields: list[Field]
    is_complete: bool  # the fields are all that it held
    loader_pass: Pass
    copied_bytes: int


class BatchMemory:
    def __init__(self) -> None:
        self._recent: collections.deque[Batch] = collections.deque()
        self._bytes = 0
        self._passes: dict[int, Pass] = {}  # by the iterator's id, since libraries copy and pickle its attributes
        self._lock = threading.Lock()

    def is_empty(self) -> bool:
        return not self._recent

    def remember_indices(self, iterator: Any, indices: Any) -> None:
        loader_pass = self._pass_of(iterator)
        if loader_pass.has_indices:
            loader_pass.indices[internals.loaders.number_being_sent(iterator)] = _plain_copy(indices)

    def remember_batch(self, iterator: Any, data: Any) -> None:
        loader_pass = self._pass_of(iterator)
        fields, is_complete = _fields_of(data)
        batch = Batch(
            number=internals.loaders.batches_delivered(iterator),
            indices=loader_pass.indices.pop(internals.loaders.number_last_received(iterator), None),
            fields=fields,
            is_complete=is_complete,
            loader_pass=loader_pass,
            copied_bytes=sum(_bytes_of(field.values) for field in fields if field.values is not None),
        )
        with self._lock:
            self._recent.append(batch)
            self._bytes += batch.copied_bytes
            while len(self._recent) > MOST_BATCHES or self._bytes > _MOST_BYTES:
                self._bytes -= self._recent.popleft().copied_bytes

    def recall(self) -> list[Batch]:
        """After a failure: the batches, oldest first, with those of their large tensors that are still as they were."""
        batches, alive = list(self._recent), collections.defaultdict(list)
        if any(field.fingerprint for batch in batches for field in batch.fields):
            for tag, tensor in tags.tagged_tensors(_TAG):
                alive[tag].append(tensor)
        return [batch._replace(fields=[_recalled(field, alive) for field in batch.fields]) for batch in batches]

    def forget(self) -> None:
        with self._lock:
            self._recent.clear()
            self._bytes = 0

    def _pass_of(self, iterator: Any) -> Pass:
        key = id(iterator)
        if key not in self._passes:
            self._passes[key] = Pass(internals.loaders.facts_of(iterator))
            weakref.finalize(iterator, self._passes.pop, key)
        return self._passes[key]


def probe_step(count: int) -> int:
    return (count // _PROBES - 1) | 1  # odd, so that the probes do not all fall in one column


def _plain_copy(indices: Any) -> Any:
    """Numbers and strings, alone or in tuples. None for any other thing that a sampler may yield."""
    kind = type(indices)
    if kind is int or kind is str:
        return indices
    if kind is list or kind is tuple:
        if all(type(index) is int for index in indices):
            return tuple(indices)
        copies = tuple(map(_plain_copy, indices))
        return None if None in copies else copies
    with internals.modes.unobserved():
        return _plain_copy(_unpacked(indices)) if 0 < _count_in_array(indices) <= _MOST_INDICES_IN_AN_ARRAY else None


def _count_in_array(indices: Any) -> int:
    """0 unless it is a range, a host tensor, or one of numpy's arrays or numbers."""
    kind = type(indices)
    if kind is range:
        return len(indices)
    if kind is Tensor:
        return int(indices.numel()) if holds_its_data(indices) and indices.device.type == "cpu" else 0
    return int(getattr(indices, "size", 0)) if type(kind) is type and kind.__module__ == "numpy" else 0


def _unpacked(array: Any) -> Any:
    return list(array) if type(array) is range else array.tolist()


def _fields_of(data: Any) -> tuple[list[Field], bool]:
    """And whether they are all that the batch holds."""
    if internals.modes.is_jit_tracing():
        return [], False
    contents = contents_of(data)
    with internals.modes.unobserved():
        on_host = [(path, tensor) for path, tensor in contents.tensors if _can_be_read(tensor)]
        fields = [_field_of(path, tensor) for path, tensor in on_host[:MOST_FIELDS]]
    return fields, contents.is_complete and len(fields) == len(contents.tensors)


def _can_be_read(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and (holds_its_data(tensor) or (is_dense(tensor) and not tensor.numel()))


def _field_of(path: Path, original: Tensor) -> Field:
    tensor = original.detach() if original.requires_grad else original
    if _bytes_of(tensor) <= LARGEST_COPY:  # a copy holds no shared or pinned memory, and cannot change
        return Field(path, tensor.shape, values=tensor.clone())
    if not tags.CAN_TAG:  # probes alone would miss a write to it, and so accuse its sample
        return Field(path, tensor.shape)
    fingerprint = Fingerprint(
        tag=vars(tensor.untyped_storage()).setdefault(_TAG, object()),
        identity=id(original),
        version=internals.tensors.version_of(tensor),
    )
    return Field(path, tensor.shape, fingerprint=fingerprint, probes=_probes_of(tensor))


def _probes_of(tensor: Tensor) -> Tensor | None:
    return tensor.as_strided((_PROBES,), (probe_step(tensor.numel()),)).clone() if tensor.is_contiguous() else None


def _recalled(field: Field, alive: dict[object, list[Tensor]]) -> Field:
    """The probes stand in only for a tensor that is gone, and is not known to have been written to."""
    fingerprint = field.fingerprint
    if fingerprint is None or fingerprint.tag not in alive:
        return field
    views = alive[fingerprint.tag]
    if any(internals.tensors.version_of(view) != fingerprint.version for view in views):
        return field._replace(probes=None)
    original = next((view for view in views if id(view) == fingerprint.identity and view.shape == field.shape), None)
    if original is None:
        return field
    # A write through numpy leaves the version as it was.
    probes = _probes_of(original.detach())
    is_unchanged = probes is None or field.probes is None or _have_the_same_bits(probes, field.probes)
    return field._replace(values=original.detach() if is_unchanged else None, probes=None)


def _have_the_same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def _bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
