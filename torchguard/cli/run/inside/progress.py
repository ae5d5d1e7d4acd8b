"""Counts steps, batches and samples as the program makes them."""

from __future__ import annotations

import array
import os
import weakref
import zlib
from typing import Any, Callable, Iterator, Sequence

import torch
from torch.utils.data import Subset

from ....runtime import internals, stack
from ....runtime.installed import BUILD
from ....runtime.patching import Patches
from ....runtime.steps import StepRecord
from .. import record
from ..record import BATCHES, INDEX, INDICES, LATEST_LOOP, LOADING, SAMPLE, STEPS, Loop

_never_compiled = internals.dynamo.never_compiled
_BATCHES, _HAS_RUN_OUT = map(Loop._fields.index, ("batches", "has_run_out"))


class ProgressCounters:
    def __init__(self) -> None:
        self.counters = record.blank_counters()
        self.at_a_workers_pass: Callable[[], None] | None = None
        self._fetcher: object = None  # a worker has a new one for each pass
        self._optimizers: dict[int, StepRecord] = {}
        self._have_stepped: set[int] = set()  # in the latest step
        self._loops: dict[int, int] = {}  # where the counters of each start, by its site
        self._iterators: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def count_in(self, counters: memoryview) -> None:
        self.counters, self._have_stepped, self._loops = counters, set(), {}
        self._iterators.clear()

    def install(self, patches: Patches) -> None:
        patches.wrap(internals.loaders.ITERATOR, "__next__", _never_compiled(self._deliver))
        patches.wrap(internals.loaders.FETCHER, "fetch", self._fetch)
        patches.wrap(internals.loaders.STREAM_FETCHER, "fetch", self._fetch_from_a_stream)
        if BUILD.release >= (2, 4):
            note_step = _never_compiled(self._note_step)

            @internals.dynamo.compiled_only_inline
            def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
                if not torch.compiler.is_compiling():
                    note_step(optimizer)

            patches.on_undo(internals.training.after_every_step(after_step).remove)

    def _note_step(self, optimizer: Any) -> None:
        """With several optimizers, a new step begins when one of them steps again."""
        key = id(optimizer)
        steps = self._optimizers.get(key)
        if steps is None:
            steps = self._optimizers[key] = StepRecord(optimizer, lambda _: self._forget(key))
        if steps.completes_a_step():
            if key in self._have_stepped or not self._have_stepped:
                self._have_stepped.clear()
                self.counters[STEPS] += 1
            self._have_stepped.add(key)

    def _forget(self, key: int) -> None:
        self._optimizers.pop(key, None)
        self._have_stepped.discard(key)

    def _deliver(self, get_next: Callable[[], Any], iterator: Any, args: Any, kwargs: Any) -> Any:
        counters, before = self.counters, internals.loaders.batches_delivered(iterator)
        loop = self._iterators.get(iterator) if before else None
        if loop is None:
            loop = self._iterators[iterator] = self._begin_a_pass()
        counters[LATEST_LOOP] = loop
        try:
            batch = get_next()
        except StopIteration:
            counters[loop + _HAS_RUN_OUT] = 1
            raise
        counters[loop + _BATCHES] = before + 1
        counters[BATCHES] += 1
        return batch

    def _begin_a_pass(self) -> int:
        site = zlib.crc32(ascii([(os.path.basename(file), line) for file, line in stack.sites()]).encode())
        start = self._loops.setdefault(site, record.LOOPS + len(self._loops) % record.MOST_LOOPS * len(Loop._fields))
        last = record.loop_at(self.counters, start)
        if last.site != site:
            last = Loop(site, 0, 0, 0, -1)
        new = Loop(site, last.number + 1, 0, 0, last.batches if last.has_run_out else -1)
        self.counters[start : start + len(new)] = array.array("q", new)
        return start

    def _counters_for(self, fetcher: object) -> memoryview:
        if self.at_a_workers_pass is not None:
            self.counters[BATCHES] += 1
            if fetcher is not self._fetcher:
                self._fetcher = fetcher
                self.at_a_workers_pass()
        return self.counters

    def _fetch(self, fetch: Callable[..., Any], fetcher: Any, args: Any, kwargs: Any) -> Any:
        counters = self._counters_for(fetcher)
        asked: Any = args[0] if len(args) == 1 else None
        indices, is_one_by_one = _indices_below_subsets(fetcher, asked)
        if indices:
            first = indices[: record.MOST_INDICES]
            counters[INDICES : INDICES + len(first)] = first
            if is_one_by_one:
                args = (internals.loaders.WatchedIndices.of(asked, _noting_each(asked, indices, counters)),)
        counters[LOADING] = len(indices) or -1
        try:
            return fetch(*args, **kwargs)
        finally:
            counters[LOADING] = counters[SAMPLE] = 0

    def _fetch_from_a_stream(self, fetch: Callable[..., Any], fetcher: Any, args: Any, kwargs: Any) -> Any:
        counters = self._counters_for(fetcher)
        counters[LOADING] = -1
        try:
            return fetch(*args, **kwargs)
        finally:
            counters[LOADING] = 0


def _noting_each(asked: Any, indices: Sequence[int], counters: memoryview) -> Iterator[Any]:
    counters[INDEX], counters[SAMPLE] = indices[0], 1
    for each, index in zip(asked, indices):
        counters[INDEX] = index
        yield each
    counters[SAMPLE] = 0


def _indices_below_subsets(fetcher: Any, asked: Any) -> tuple[array.array[int], bool]:
    """No indices unless they are whole numbers; and whether torch's own code loads them in turn."""
    dataset, subsets, indices = fetcher.dataset, 0, asked if fetcher.auto_collation else [asked]
    try:
        if type(indices) is not list or not _is_whole(indices[0]):
            return array.array("q"), False
        while type(dataset) is Subset:
            chosen, dataset, subsets = dataset.indices, dataset.dataset, subsets + 1
            if type(chosen) not in (list, tuple, range) and type(chosen).__module__ != "numpy":
                return array.array("q"), False
            indices = [chosen[index] for index in indices]
        takes_batches = hasattr(type(dataset), "__getitems__") or hasattr(type(dataset), "__getattr__")
        return array.array("q", indices), fetcher.auto_collation and subsets <= 1 and not takes_batches
    except (TypeError, IndexError, OverflowError):
        return array.array("q"), False


def _is_whole(index: Any) -> bool:
    """A tensor may be on a GPU."""
    return type(index) is int or type(index).__module__ == "numpy"
