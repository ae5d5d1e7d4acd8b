"""From a bad value to the sample that holds it. `memory` keeps the last few batches, and `matching` finds it."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable

import torch

from ...explain import notes
from ...explain.finding import Finding
from ...explain.text import Fact
from ...runtime import internals
from ...runtime.patching import Patches
from ...state import policy
from ...state.faults import attempt
from ...state.policy import Policy
from ..instrument import Instrument
from . import loading
from .memory import BatchMemory

_TASK = "remembering a batch"


class Samples(Instrument):
    """It stays on until `disable()`, because a loop fetches its batches between the blocks."""

    def __init__(self) -> None:
        self._memory = BatchMemory()
        self._patches = Patches()
        self._lock = threading.Lock()

    def start(self, settings: Policy) -> None:
        if self._patches:  # every block comes here, and a forked child must not inherit the lock held
            return
        with self._lock:
            if not self._patches:
                attempt(self._wrap_loaders, "watching DataLoaders")

    def release(self) -> None:
        with self._lock:
            self._patches.undo()
            self._memory.forget()

    def explain_finding(self, finding: Finding, values: torch.Tensor | None) -> None:
        if self._memory.is_empty() or finding.samples:
            return
        from . import matching

        batches = self._memory.recall()
        finding.samples, facts = matching.in_words(matching.for_finding(batches, finding, values), batches)
        if not any(label in ("sample", "batch") for label, _ in finding.facts):
            finding.facts += facts

    def holding_non_finite(self, tensor: torch.Tensor) -> tuple[tuple[int, ...], list[Fact]]:
        if self._memory.is_empty():
            return (), []
        from . import matching

        batches = self._memory.recall()
        return matching.in_words(matching.for_non_finite(batches, tensor), batches)

    def _wrap_loaders(self) -> None:
        loaders = internals.loaders
        self._patches.wrap(loaders.ITERATOR, loaders.DRAW_INDICES, self._draw_indices)
        self._patches.wrap(loaders.ITERATOR, "__next__", internals.dynamo.never_compiled(self._deliver))
        self._patches.wrap(loaders.FETCHER, "fetch", _fetch)
        if sys.version_info < (3, 11):
            self._patches.wrap(loaders.WORKER_ERROR, "__init__", _send_with_notes)

    def _draw_indices(self, draw: Callable[[], Any], iterator: Any, args: Any, kwargs: Any) -> Any:
        indices = draw()
        attempt(lambda: self._memory.remember_indices(iterator, indices), _TASK)
        return indices

    def _deliver(self, get_next: Callable[[], Any], iterator: Any, args: Any, kwargs: Any) -> Any:
        data = get_next()
        attempt(lambda: self._memory.remember_batch(iterator, data), _TASK)
        return data


def _fetch(fetch: Callable[..., Any], fetcher: Any, args: Any, kwargs: Any) -> Any:
    active = policy.current()
    try:
        if active is None or active.finite is None:
            return fetch(*args, **kwargs)
        with policy.without_finite():  # so that the trail of a NaN ends at the batch, whose rows are known
            return fetch(*args, **kwargs)
    except Exception as error:
        attempt(functools.partial(loading.name_the_index, error, fetcher.dataset), "naming a sample")
        raise


def _send_with_notes(initialize: Callable[..., None], sent: Any, args: Any, kwargs: Any) -> None:
    """From Python 3.11, the traceback that a worker sends has them already."""
    initialize(*args, **kwargs)
    error = sys.exc_info()[1]
    if error is not None:
        sent.exc_msg += "".join(f"{note}\n" for note in notes.own_notes(error))
