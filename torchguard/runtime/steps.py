"""The one hook after every optimizer's step, and what it remembers of each optimizer. It needs torch 2.4."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable

import torch
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from . import internals, stack
from .patching import Patches


class StepRecord:
    def __init__(self, optimizer: Optimizer, on_its_end: Callable[[Any], object]) -> None:
        self.optimizer = weakref.ref(optimizer, on_its_end)
        self.count = 0  # of the steps that the hook has seen
        self.next_node = 0  # autograd's nodes with a lower sequence number were made before the latest step
        self.watcher: Any = None  # the listener's
        self._calls = 0
        self._calls_per_step = internals.training.steps_underway(optimizer, stack.frames()) or 1

    def completes_a_step(self) -> bool:
        """The hook also runs when a subclass calls `super().step()`."""
        self._calls += 1
        self.count, rest = divmod(self._calls, self._calls_per_step)
        self.next_node = internals.autograd.next_sequence_number()
        return not rest


Listener = Callable[[Optimizer, StepRecord], None]

_records: dict[int, StepRecord] = {}  # by the optimizer's id, since its class may have no hash
_listeners: list[Listener] = []
_hook = Patches()
_lock = threading.Lock()


def next_node_after(optimizer: Optimizer) -> int:
    """The sequence number of the first node since its latest step. 0 if none was seen."""
    record = _records.get(id(optimizer))
    return 0 if record is None else record.next_node


def next_node_after_all() -> int:
    """As `next_node_after`, for the latest step of any optimizer."""
    return max(map(next_node_after, optimizers()), default=0)


def optimizers() -> list[Optimizer]:
    """Those that have stepped, and are still alive."""
    return [optimizer for record in list(_records.values()) if (optimizer := record.optimizer()) is not None]


def listen(listener: Listener) -> None:
    with _lock:
        _listeners[:] = [listener]
        if not _hook:
            _hook.on_undo(internals.training.after_every_step(_after_step).remove)


def stop_listening() -> None:
    """The hook stays. Taking it off would fail another thread's step, and make a compiled step compile again."""
    _listeners.clear()
    _records.clear()


def remove() -> None:
    stop_listening()
    _hook.undo()


@internals.dynamo.compiled_only_inline
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and _listeners:
        _note_step(optimizer)


@internals.dynamo.never_compiled
def _note_step(optimizer: Optimizer) -> None:
    key = id(optimizer)
    record = _records.get(key)
    if record is None:
        forget = _records.pop
        record = _records[key] = StepRecord(optimizer, lambda _: forget(key, None))
    if record.completes_a_step():
        for listener in _listeners:
            listener(optimizer, record)
