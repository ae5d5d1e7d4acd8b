"""One pass over a DataLoader. It keeps nothing of the program's alive."""

from __future__ import annotations

import contextlib
import threading
import weakref
from contextvars import ContextVar
from typing import Any, Callable, Iterator, Protocol

import torch
from torch.utils.data import Subset

from ..introspect.objects import attributes_of
from ..runtime import internals
from ..runtime.internals.loaders import LoaderFacts
from ..state.internal_errors import unless_it_fails
from .collators import collator_of, keeps_the_order

Reference = Callable[[], Any]

_GONE = object()


class Pass:
    def __init__(self, iterator: Any) -> None:
        facts = internals.loaders.facts_of(iterator)
        self.pending: dict[int, Any] = {}  # the indices of batches on their way, by their number or by their thread
        self.threads: set[int] = set()  # two of those that have fetched, at most
        self.delivered = 0
        self.is_exhausted = False
        self.refused: set[int] = set()  # the numbers of batches
        self.settings = facts._replace(dataset=None, collate=None)
        self.has_indices = facts.is_map_style and facts.is_in_order
        self.dataset_id, self.is_a_subset = id(facts.dataset), issubclass(type(facts.dataset), Subset)
        self.dataset_class = type(facts.dataset).__name__
        self.collator = collator_of(facts.collate)
        self.is_torchs_collate = self.collator is not None and self.collator.is_torchs
        self.has_a_row_for_each = self.collator is not None and keeps_the_order(facts.dataset)  # that was asked for
        self.iterator: Reference = weakref.ref(iterator)
        self.loader: Reference = lambda: None
        self._parts = [_weak(part) for part in (facts.dataset, facts.collate)]

    def note_this_thread(self) -> None:
        if len(self.threads) < 2:
            self.threads.add(threading.get_ident())

    @property
    def may_have_ended(self) -> bool:
        """A trainer fetches ahead, and an error drops the iterator as it leaves the loop."""
        return self.is_exhausted or self.iterator() is None

    def facts(self) -> LoaderFacts | None:
        """None once the dataset or the collate function is gone. A list lasts only as long as its loader does."""
        if (iterator := self.iterator()) is not None:
            return internals.loaders.facts_of(iterator)
        held = attributes_of(self.loader())
        if id(held.get("dataset")) == self.dataset_id:
            return self.settings._replace(dataset=held["dataset"], collate=held.get("collate_fn"))
        dataset, collate = parts = [part() for part in self._parts]
        if any(part is _GONE for part in parts):
            return None
        return self.settings._replace(dataset=dataset, collate=collate)

    def can_load_here(self) -> bool:
        """Without workers, another thread that fetches may be using the dataset right now."""
        return self.settings.has_workers or self.threads <= {threading.get_ident()}


def _weak(value: Any) -> Reference:
    # A weak reference to a tensor makes `swap_tensors` fail.
    reference = None if issubclass(type(value), torch.Tensor) else unless_it_fails(lambda: weakref.ref(value))
    if not isinstance(reference, weakref.ref):
        return lambda: _GONE
    return lambda: _GONE if (found := reference()) is None else found


class PassListener(Protocol):
    """It hears what this thread or task does with DataLoaders."""

    def begin(self, dataset_id: int, iterator: Any) -> None: ...

    def draw_on(self, loader_pass: Pass) -> None: ...


pass_listener: ContextVar[PassListener | None] = ContextVar("torchguard.pass_listener", default=None)
is_unwatched: ContextVar[bool] = ContextVar("torchguard.is_unwatched", default=False)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For the guard's own loaders: their batches are not remembered, and their errors name no sample."""
    token = is_unwatched.set(True)
    try:
        yield
    finally:
        is_unwatched.reset(token)
