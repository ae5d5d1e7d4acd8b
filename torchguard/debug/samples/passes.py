"""One pass over a DataLoader. It keeps nothing of the program's alive."""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from contextvars import ContextVar
from typing import Any, Callable, Iterator

import torch
from torch.utils.data import Subset

from ...runtime import internals
from ...runtime.internals.loaders import LoaderFacts
from ...state.faults import unless_it_fails

Reference = Callable[[], Any]

_GONE = object()


class Pass:
    def __init__(self, iterator: Any) -> None:
        facts = internals.loaders.facts_of(iterator)
        self.pending: dict[int, Any] = {}  # the indices of batches on their way, by their number or by their thread
        self.threads: set[int] = set()  # two of those that have fetched, at most
        self.delivered = 0
        self.refused: set[int] = set()  # the numbers of batches
        self.settings = facts._replace(dataset=None, collate=None, worker_init=None)
        self.has_indices = facts.is_map_style and facts.is_in_order
        self.dataset_id, self.is_a_subset = id(facts.dataset), issubclass(type(facts.dataset), Subset)
        self.dataset_class = type(facts.dataset).__name__
        self.is_torchs_collate = internals.loaders.is_torchs_collate(facts.collate)
        self.is_in_torchs_order = is_in_torchs_order(facts)
        self.iterator: Reference = weakref.ref(iterator)
        self.loader: Reference = lambda: None
        self._parts = [_weak(part) for part in (facts.dataset, facts.collate, facts.worker_init)]

    def note_this_thread(self) -> None:
        if len(self.threads) < 2:
            self.threads.add(threading.get_ident())

    def facts(self) -> LoaderFacts | None:
        """None once the dataset or the collate function is gone. A list lasts only as long as its loader does."""
        if (iterator := self.iterator()) is not None:
            return internals.loaders.facts_of(iterator)
        loader = self.loader()
        if loader is not None and id(loader.dataset) == self.dataset_id:
            return internals.loaders.facts_of_loader(loader)
        dataset, collate, worker_init = parts = [part() for part in self._parts]
        if any(part is _GONE for part in parts):
            return None
        return self.settings._replace(dataset=dataset, collate=collate, worker_init=worker_init)

    def can_load_here(self) -> bool:
        """Without workers, another thread that fetches may be using the dataset right now."""
        return self.settings.has_workers or self.threads <= {threading.get_ident()}


def _weak(value: Any) -> Reference:
    if value is None:
        return lambda: None
    # A weak reference to a tensor makes `swap_tensors` fail.
    reference = None if issubclass(type(value), torch.Tensor) else unless_it_fails(lambda: weakref.ref(value))
    if not isinstance(reference, weakref.ref):
        return lambda: _GONE
    return lambda: _GONE if (found := reference()) is None else found


def is_in_torchs_order(facts: LoaderFacts) -> bool:
    """Whether row i of a batch is the i-th sample that was asked for."""
    return internals.loaders.is_torchs_collate(facts.collate) and not _fetches_whole_batches(facts.dataset)


def _fetches_whole_batches(dataset: Any) -> bool:
    """Such a dataset may sort, drop or repeat samples. torch's Subset only hands the call on."""
    method = inspect.getattr_static(dataset, "__getitems__", None)
    if issubclass(type(dataset), Subset) and method is getattr(Subset, "__getitems__", None):
        return _fetches_whole_batches(inspect.getattr_static(dataset, "dataset", None))
    return method is not None or inspect.getattr_static(type(dataset), "__getattr__", None) is not None


class PassLog:
    """What a block has done with DataLoaders, by which a block around a loop is told from one around a step."""

    def __init__(self, has_failed: Callable[[], bool]) -> None:
        self.begun: list[Pass] = []
        self.older: dict[Pass, int] = {}  # that it has drawn on, with how many batches each had delivered before
        self._has_failed = has_failed

    def begin(self, loader_pass: Pass, iterator: Any) -> None:
        self.begun.append(loader_pass)
        weakref.finalize(iterator, self._forget_a_peek, loader_pass)

    def draw_on(self, loader_pass: Pass) -> None:
        if loader_pass not in self.begun:
            self.older.setdefault(loader_pass, loader_pass.delivered)

    def _forget_a_peek(self, loader_pass: Pass) -> None:
        """As `next(iter(loader))` is."""
        if loader_pass.delivered <= 1 and not self._has_failed():
            self.begun.remove(loader_pass)


pass_log: ContextVar[PassLog | None] = ContextVar("torchguard.pass_log", default=None)
is_unwatched: ContextVar[bool] = ContextVar("torchguard.is_unwatched", default=False)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For the guard's own loaders: their batches are not remembered, and their errors name no sample."""
    token = is_unwatched.set(True)
    try:
        yield
    finally:
        is_unwatched.reset(token)
