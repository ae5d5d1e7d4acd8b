"""Pinned host memory that copies from one GPU land in, in stream order, without anything waiting for them.

A slot is stamped before its copy is queued. Nothing runs after a failed assert, so a stamp that is still there tells a
copy that never arrived from one that did. The compiled front adds slots too, in its `ring.h`.
"""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch

from ..runtime import device, internals

WORD = 8  # bytes
SEGMENTS = 8
SEGMENT_WORDS = (4 << 20) // WORD
SLOTS_PER_SEGMENT = 1024  # bounds the Python objects, which outweigh small copies
GRAPH_WORDS = (16 << 20) // WORD
MOST_GRAPH_SLOTS = 1 << 14
STAMP = -0x63C48E1A2DB07959  # arbitrary, and unlike the patterns that fill unused memory


class Slot(NamedTuple):
    record: Any  # None for a copy that is read at once, or was withdrawn
    store: Store
    first: int  # word
    last: int
    shape: Sequence[int]
    dtype: torch.dtype

    def has_arrived(self) -> bool:
        return self.store.words[self.first] != STAMP and self.store.words[self.last] != STAMP

    def read(self) -> torch.Tensor:
        elements = self.store.memory[self.first : self.last + 1].view(self.dtype)
        return elements[: math.prod(self.shape)].view(self.shape)


class _SlotLayout(NamedTuple):
    """How tensors of one shape and dtype lie in a store."""

    words: int
    elements_per_word: int
    strides: tuple[int, ...]
    cursor: torch.Tensor  # moving one tensor along costs less than making a view for each copy


class Store:
    """Hands out slots from `_free` up to `_end`."""

    def __init__(self, words: int, first_end: int, most_slots: int) -> None:
        with torch.inference_mode(False), internals.modes.unobserved():  # or only inference mode could write to it
            self.memory = torch.empty(words, dtype=torch.int64, device="cpu", pin_memory=True)
        # Freeing it after the context is lost would abort the process, at the interpreter's exit too.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.memory))
        raw = (ctypes.c_char * (words * WORD)).from_address(self.memory.data_ptr())
        self.words = memoryview(raw).cast("B").cast("q")
        self.most_slots = most_slots  # in a segment
        self._segments: list[list[Slot]] = [[]]  # oldest first
        self._retired: list[Slot] = []
        self._free, self._end = 0, first_end
        self._lock = threading.Lock()
        self.is_locked = self._lock.locked  # the front asks this for every copy
        self._layout_of = functools.lru_cache(maxsize=1024)(self._lay_out)

    def add(self, tensor: torch.Tensor, record: Any) -> Slot | None:
        """Queue the copy. None if there is no room."""
        shape, dtype = tensor.shape, tensor.dtype
        layout = self._layout_of(shape, dtype)
        with self._lock:
            is_full = self._free + layout.words > self._end or len(self._segments[-1]) >= self.most_slots
            if is_full and not self._make_room():
                return None
            first, last = self._free, self._free + layout.words - 1
            self.words[first] = self.words[last] = STAMP
            layout.cursor.as_strided_(shape, layout.strides, first * layout.elements_per_word)
            layout.cursor.copy_(tensor, non_blocking=True)
            self._free = last + 1
            slot = Slot(record, self, first, last, shape, dtype)
            self._segments[-1].append(slot)
            if self._retired:  # one freed for each one made, so that the garbage collector is never prompted to run
                self._retired.pop()
        return slot

    def withdraw(self, slot: Slot) -> None:
        with self._lock:
            for segment in self._segments:
                segment[:] = [other._replace(record=None) if other is slot else other for other in segment]

    def slots(self) -> list[Slot]:
        return [slot for segment in self._segments[:] for slot in segment]

    def forget(self) -> None:
        self._segments, self._retired = [[] for _ in self._segments], []

    def is_short_of_room(self) -> bool:
        """If so, it should get only digests, of which it can take many more."""
        return False

    def _lay_out(self, shape: torch.Size, dtype: torch.dtype) -> _SlotLayout:
        like = torch.empty(shape, dtype=dtype, device="meta")
        with torch.inference_mode(False):
            cursor = torch.empty(0, dtype=dtype, device="cpu").set_(self.memory.untyped_storage())
        words = math.ceil(like.numel() * like.element_size() / WORD)
        return _SlotLayout(words, WORD // like.element_size(), like.stride(), cursor)

    def _make_room(self) -> bool:
        return False


class GraphStore(Store):
    """Its slots are never reused, because a CUDA graph writes to them at every replay."""

    def __init__(self) -> None:
        super().__init__(GRAPH_WORDS, GRAPH_WORDS, MOST_GRAPH_SLOTS)

    def is_short_of_room(self) -> bool:
        return self._free > GRAPH_WORDS // 2


class Ring(Store):
    """Reused a segment at a time. `retire` reads a segment's slots before anything overwrites them."""

    def __init__(self, device_index: int, retire: Callable[[list[Slot]], None]) -> None:
        super().__init__(SEGMENTS * SEGMENT_WORDS, SEGMENT_WORDS, SLOTS_PER_SEGMENT)
        self._device_index, self._retire = device_index, retire
        self._segments = [[] for _ in range(SEGMENTS)]

    def _make_room(self) -> bool:
        oldest, following = self._segments[:2]
        # A copy arrives just before its op runs, so the arrival of later ones shows that the op has passed.
        if oldest and not self._hold_back_for(oldest + following[:1]):
            return False
        self._segments, self._retired = [*self._segments[1:], []], oldest[:]
        self._free = self._end % (SEGMENTS * SEGMENT_WORDS)
        self._end = self._free + SEGMENT_WORDS
        if oldest:
            self._retire(oldest)
        return True

    def _hold_back_for(self, slots: list[Slot]) -> bool:
        """Only a host that is a whole ring ahead waits. False if it would have to, and a capture forbids that."""
        if self._have_arrived(slots):
            return True
        if device.is_capturing():
            return False
        with device.waits_allowed():
            torch.cuda.current_stream(self._device_index).synchronize()
            if not self._have_arrived(slots):  # the other streams are left alone if that was enough
                torch.cuda.synchronize(self._device_index)
        return True

    def _have_arrived(self, slots: list[Slot]) -> bool:
        words = self.words
        return STAMP not in [words[slot.last] for slot in slots]


def withdraw(slots: Iterable[Slot]) -> None:
    """Their op never ran, so they cannot be to blame for anything."""
    for slot in slots:
        slot.store.withdraw(slot)
