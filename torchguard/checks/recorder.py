"""The pinned memory of each device, and what goes into it."""

from __future__ import annotations

import os
import threading
from typing import Sequence

import torch

from ..messages.finding import Finding
from ..runtime import device
from ..runtime.call_sites import CallSite
from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..state.internal_errors import unless_it_fails
from . import records
from .guarded_call import Check
from .ring import GraphStore, Ring, Slot


class SilentlyPassed(Exception):
    """A kernel has run on bad data without asserting."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class Recorder:
    def __init__(self) -> None:
        self.rings: dict[int, Ring] = {}  # by device, as is the next
        self.graph_stores: dict[int, GraphStore] = {}
        self._lock = threading.Lock()  # pinned memory is never freed, so two threads may not both allocate it

    def devices(self) -> set[int]:
        return {*self.rings, *self.graph_stores}

    def slots(self) -> list[Slot]:
        return [slot for store in (*self.graph_stores.values(), *self.rings.values()) for slot in store.slots()]

    def ring(self, index: int) -> Ring | None:
        """None if it would have to be made during a capture."""
        if index not in self.rings and not device.is_capturing():
            with self._lock:
                if index not in self.rings:
                    self.rings[index] = Ring(index, _retire)
        return self.rings.get(index)

    def prepare_for_capture(self) -> None:
        """During a capture CUDA refuses to pin memory. From 2.11 torch gets it, but ties it to that graph's pool."""

        def allocate() -> None:
            index = torch.cuda.current_device()
            self.ring(index)  # for what other threads run meanwhile, since they may not wait
            with self._lock:
                if index not in self.graph_stores:
                    self.graph_stores[index] = GraphStore()

        if HAS_DISPATCHER_HOOKS and not device.is_capturing():
            unless_it_fails(allocate)  # the graph's calls are then counted as unchecked

    def record(self, check: Check, call_site: CallSite, is_captured: bool) -> Slot | None:
        """Queue the copy. None if there is no room for it."""
        index = check.condition.values.get_device()
        store = self.graph_stores.get(index) if is_captured else self.ring(index)
        if store is None:
            return None
        record, to_copy = records.make(check, call_site, must_be_small=store.is_short_of_room())
        return store.add(to_copy, record)

    def fetch(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Small GPU tensors on the host, for one sync on each device: that for its last tensor."""
        last_on_a_device = set({tensor.get_device(): at for at, tensor in enumerate(tensors)}.values())
        slots = [None if at in last_on_a_device else self._queue(tensor) for at, tensor in enumerate(tensors)]
        waited_for = [tensor.cpu() if slot is None else tensor for slot, tensor in zip(slots, tensors)]
        return [tensor if slot is None else slot.read() for slot, tensor in zip(slots, waited_for)]

    def _queue(self, tensor: torch.Tensor) -> Slot | None:
        ring = self.ring(tensor.get_device())
        return None if ring is None else ring.add(tensor, None)

    def forget_records(self) -> None:
        for store in (*self.rings.values(), *self.graph_stores.values()):
            store.forget()

    def forget_devices(self) -> None:
        self.rings.clear()
        self.graph_stores.clear()


def _retire(slots: list[Slot]) -> None:
    whole_segment = slots[0].store.memory[slots[0].first : slots[-1].last + 1]
    if not records.fits_32_bits(whole_segment) and (finding := records.first_narrowed(slots)):
        raise SilentlyPassed(finding)


recorder = Recorder()
if hasattr(os, "register_at_fork"):  # a child cannot use the parent's GPU, and may not see its pinned memory
    os.register_at_fork(after_in_child=recorder.forget_devices)
