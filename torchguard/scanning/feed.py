"""A loader's samples for `scan`: batch by batch, and again in any parts that it asks for."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
from dataclasses import dataclass
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from torch.utils.data import DataLoader

from ..introspect.objects import Found, Walk, is_a_container, spelled
from ..runtime import internals
from ..samples.collators import keeps_the_order
from ..samples.experiments import GetsPadded, Observation
from ..samples.failing_tensor import BadValues
from ..samples.indices import below_subsets, underlying
from ..samples.parts import copy_of, own_name
from ..samples.reloading import Reloader, loader_like, results_of, spread_over
from .draws import Draws, KeySet, length_of
from .loading import Collate, Failed, KeptSamples, Loaded, WithErrorsAsSamples, attempted

_BATCHES_ELSEWHERE = 8
_MOST_PARTS = 200
_KNOWN_PACKAGES = ("torch", "accelerate", "torchdata", "torch_geometric")  # whose ways of iterating are followed here


@dataclass(eq=False)
class Item:
    """It stands for a sample, which has to be loaded again if it was not kept."""

    key: Any  # an index, or a position in an iterable dataset
    samples: KeptSamples | None = None
    row: int = 0


class ScanBatch(NamedTuple):
    items: Sequence[Item]
    batch: Any  # or the error that came in its place
    suspects: Sequence[Item] = ()  # which may be bad although the batch passes


class Feed(contextlib.ExitStack):
    def __init__(self, loader: Any) -> None:
        super().__init__()
        _require_a_known_loader(loader)
        self.facts = facts = internals.loaders.facts_of_loader(loader)
        self.drops_last = bool(loader.drop_last or getattr(loader.batch_sampler, "drop_last", False))
        self.draws = Draws(loader, facts.makes_batches) if facts.is_map_style else None
        self.size = length_of(below_subsets(facts.dataset))
        self.examined = KeySet(self.size) if facts.is_map_style else None
        self.is_interleaved = not facts.is_map_style and loader.num_workers > 1
        self._loader = loader
        self._ahead: collections.deque[ScanBatch] = collections.deque()
        self._batches = self._of_a_stream() if self.draws is None else self._by_index(self.draws)
        self._reloaders: dict[Any, Reloader] = {}

    def batches(self) -> Iterator[ScanBatch]:
        while scan_batch := self._ahead.popleft() if self._ahead else next(self._batches, None):
            yield scan_batch

    def ahead(self) -> list[Sequence[Item]]:
        """The next few batches, for when nothing has passed yet."""
        self._ahead.extend(itertools.islice(self._batches, _BATCHES_ELSEWHERE - len(self._ahead)))
        return [scan_batch.items for scan_batch in self._ahead]

    def elsewhere(self, size: int) -> list[Sequence[Item]]:
        """Batches from all over the dataset, for when nothing ahead passes either. These are loaded twice."""
        has_more = self.facts.is_map_style and len(self._ahead) == _BATCHES_ELSEWHERE
        items = list(map(Item, spread_over(self.facts.dataset, _BATCHES_ELSEWHERE * size))) if has_more else []
        return [items[start : start + size] for start in range(0, len(items), size)]

    def collate(self, items: Sequence[Item]) -> Any:
        """A batch of just these, or the error that came in its place."""
        return self._apply("collate", functools.partial(_on_copies, self.facts.collate), items)

    def name_of(self, item: Item) -> Any:
        """The sample's own, or the error that loading it raises."""
        return self._apply("name", _name_of_first, [item])

    def none_in(self, item: Item) -> Any:
        """The first part of the sample that is a missing value, in words."""
        return self._apply("none", _none_in_first, [item])

    def gets_padded(self, item: Item, bad: BadValues) -> bool:
        return isinstance(self._apply(bad, GetsPadded(self.facts, bad), [item]), Observation)

    def number(self, item: Item) -> Any:
        """As in `error.samples`."""
        return underlying(self.facts.dataset, item.key)

    def finished(self, batch: Any) -> Any:
        """What these libraries' loaders do after the collate function."""
        loader = self._loader
        if type(loader).__module__.startswith("accelerate."):
            device = loader.device if hasattr(loader, "device") else loader.state.device
            return batch if device is None else sys.modules["accelerate.utils"].send_to_device(batch, device)
        return batch if getattr(loader, "filter_per_worker", True) else loader.filter_fn(batch)

    def _apply(self, purpose: Any, collate: Callable[[Any], Any], items: Sequence[Item]) -> Any:
        samples = [item.samples[item.row] for item in items if item.samples is not None]
        if len(samples) == len(items):
            failed = next((sample for sample in samples if type(sample) is Failed), None)
            result = failed or attempted(collate, samples if self.facts.makes_batches else samples[0])
            return result.error() if type(result) is Failed else result
        assert self.draws is not None
        if purpose not in self._reloaders:
            for earlier in list(self._reloaders.values())[2:]:  # so that few workers are alive
                earlier.close()
            reloader = Reloader(self.facts, collate, self._loader.timeout, self._loader.worker_init_fn)
            self._reloaders[purpose] = self.enter_context(reloader)
        (result,) = self._reloaders[purpose].load(
            [[item.key for item in items] if self.draws.takes_lists else items[0].key]
        )
        return result

    def _by_index(self, draws: Draws) -> Iterator[ScanBatch]:
        asked: collections.deque[list[Any]] = collections.deque()

        class Requests:
            def __iter__(self) -> Iterator[Any]:
                for request in draws:
                    asked.append(draws.keys_in(request))
                    yield request

        facts = self.facts
        keeps_samples = keeps_the_order(facts.dataset) or not facts.makes_batches
        if keeps_samples and facts.makes_batches and not internals.tables.is_a_table(below_subsets(facts.dataset)):
            facts = facts._replace(dataset=WithErrorsAsSamples(facts.dataset))
        for loaded in self._iterate(loader_like(facts, Requests(), Collate(facts, keeps_samples), **self._options())):
            if not asked:
                raise loaded  # the sampler's own error
            is_a_whole_batch = draws.takes_lists and not facts.makes_batches
            loaded = Loaded(loaded) if isinstance(loaded, Exception) else loaded
            yield _batch_of(asked.popleft(), Loaded(loaded.batch) if is_a_whole_batch else loaded)
        if asked:
            raise RuntimeError(f"scan: the dataset raised StopIteration at one of {asked[0]}, which ends a DataLoader")

    def _of_a_stream(self) -> Iterator[ScanBatch]:
        dataset: Any = WithErrorsAsSamples(self.facts.dataset)
        loader = DataLoader(dataset, self._loader.batch_size, collate_fn=Collate(self.facts, True), **self._options())
        positions = itertools.count()
        for loaded in self._iterate(loader):
            if isinstance(loaded, Exception):
                raise loaded
            if loaded.samples is None:
                raise RuntimeError("scan: these samples cannot be pickled, so scan this dataset with num_workers=0")
            yield _batch_of(list(itertools.islice(positions, loaded.size)), loaded)

    def _iterate(self, loader: DataLoader[Any]) -> Iterator[Any]:
        iterator = iter(loader)
        self.callback(internals.loaders.stop_workers, iterator)
        return results_of(iterator)

    def _options(self) -> dict[str, Any]:
        names = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout", "prefetch_factor")
        given = {name: getattr(self._loader, name, None) for name in names} if self.facts.has_workers else {}
        return {name: value for name, value in given.items() if value is not None}


def _batch_of(keys: Sequence[Any], loaded: Loaded) -> ScanBatch:
    items = [Item(key, loaded.samples, row) for row, key in enumerate(keys)]
    batch = loaded.batch.error() if type(loaded.batch) is Failed else loaded.batch
    return ScanBatch(items, batch, [items[row] for row in loaded.invalid_graphs])


def _require_a_known_loader(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"scan() takes a DataLoader, not {type(loader).__name__}, because it has to load parts of a batch. "
            "Pass DataLoader(dataset, batch_size=...)."
        )
    for kind in type(loader).__mro__:
        for method in internals.loaders.WAYS_TO_ITERATE:
            if method in vars(kind) and kind.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
                raise TypeError(
                    f"scan() cannot run {kind.__name__}.{method} on parts of a batch, and without it the verdict could "
                    "be wrong. Pass a plain DataLoader of the same dataset and collate_fn, and do in the step "
                    "whatever that method does to a batch."
                )


def _on_copies(collate: Any, fetched: Any) -> Any:
    """A collate function may change its samples, and here it meets each one many times."""
    return collate(copy_of(fetched))


def _name_of_first(fetched: Any) -> tuple[str, Any] | None:
    return own_name(fetched[0] if type(fetched) is list and fetched else fetched)


def _none_in_first(fetched: Any) -> str | None:
    sample = Found((), fetched[0] if type(fetched) is list and fetched else fetched)
    parts = Walk([sample], is_a_container, _MOST_PARTS, _MOST_PARTS, with_plain_values=True)
    return next((f"sample{spelled(part.path)}" for part in parts if part.value is None), None)
