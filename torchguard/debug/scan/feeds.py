"""A loader's samples for `scan`: batch by batch, and again in any parts that it asks for."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import sys
from typing import Any, Iterator, NamedTuple, Sequence

import wrapt
from torch.utils.data import DataLoader, get_worker_info

from ...runtime import internals
from ...state import faults
from ..samples.experiments import GetsPadded, Sighting
from ..samples.failure import BadValues
from ..samples.loading import underlying
from ..samples.parts import copy_of, own_name
from ..samples.reloading import Reloader, loader_like, results_of, spread_over, worker_options

Item = Any  # stands for a sample

_LOTS_ELSEWHERE = 8


class Lot(NamedTuple):
    items: Sequence[Item]
    batch: Any  # or the error that came in its place


class Feed(contextlib.ExitStack):
    def __init__(self, loader: Any) -> None:
        super().__init__()
        self.facts = internals.loaders.facts_of_loader(loader)
        self.drops_last = bool(loader.drop_last or getattr(loader.batch_sampler, "drop_last", False))
        self._loader = loader
        self._device = _device_of_accelerate(loader)
        self._timeout = loader.timeout

    def lots(self) -> Iterator[Lot]:
        raise NotImplementedError

    def count_batches(self) -> int | None:
        raise NotImplementedError

    def collate(self, items: Sequence[Item]) -> Any:
        """A batch of just these, or the error that came in its place."""
        raise NotImplementedError

    def load(self, item: Item) -> tuple[str, Any] | Exception | None:
        """The sample's own name, or the error that loading it raises."""
        raise NotImplementedError

    def gets_padded(self, item: Item, bad: BadValues) -> bool:
        raise NotImplementedError

    def number(self, item: Item) -> Any:
        """As in `error.samples`."""
        raise NotImplementedError

    def elsewhere(self, size: int) -> list[Sequence[Item]]:
        """Other samples, in batches, for when nothing has passed yet."""
        raise NotImplementedError

    def placed(self, batch: Any) -> Any:
        return batch if self._device is None else sys.modules["accelerate.utils"].send_to_device(batch, self._device)

    def _iterate(self, loader: DataLoader[Any]) -> Iterator[Any]:
        iterator = iter(loader)
        self.callback(internals.loaders.stop_workers, iterator)
        return results_of(iterator)

    def _options(self) -> dict[str, Any]:
        ahead = getattr(self._loader, "prefetch_factor", None)
        options = {"timeout": self._timeout, **({"prefetch_factor": ahead} if ahead else {})}
        return options if self.facts.has_workers else {}


def feed_for(loader: Any) -> Feed:
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"scan() takes a DataLoader, not {type(loader).__name__}, because it has to load parts of a batch. "
            "Pass DataLoader(dataset, batch_size=...)."
        )
    return IndexedFeed(loader) if internals.loaders.facts_of_loader(loader).is_map_style else StreamFeed(loader)


def _device_of_accelerate(loader: Any) -> Any:
    """Its loaders move each batch there, after the collate function."""
    if not type(loader).__module__.startswith("accelerate."):
        return None
    return loader.device if hasattr(loader, "device") else loader.state.device


class IndexedFeed(Feed):
    """An item is an index."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._sampler = _keeping_the_last(loader.batch_sampler if self.facts.makes_batches else loader.sampler)
        self._takes_lists = self.facts.makes_batches
        self._parts = self.enter_context(Reloader(self.facts, _OnCopies(self.facts.collate), self._timeout))
        self._padding: dict[BadValues, Reloader] = {}
        self._names = self.enter_context(Reloader(self.facts, _name_of_first, self._timeout))

    def count_batches(self) -> int | None:
        count = faults.unless_it_fails(lambda: len(self._sampler))
        return None if isinstance(count, Exception) else count

    def lots(self) -> Iterator[Lot]:
        asked: collections.deque[Any] = collections.deque()
        recorded = _Recorded(self._sampler, asked)
        loader = loader_like(self.facts, recorded, self.facts.collate, self._loader.num_workers, **self._options())
        for batch in self._iterate(loader):
            if not asked:
                raise batch  # the sampler's own error
            request = asked.popleft()
            request = request.tolist() if hasattr(request, "tolist") else request
            self._takes_lists = self.facts.makes_batches or isinstance(request, list)
            yield Lot(request if self._takes_lists else [request], batch)
        if asked:
            raise RuntimeError(f"scan: the dataset raised StopIteration at one of {asked[0]}, which ends a DataLoader")

    def collate(self, items: Sequence[Item]) -> Any:
        (batch,) = self._parts.load([self._request(items)])
        return batch

    def load(self, item: Item) -> Any:
        (name,) = self._names.load([self._request([item])])
        return name

    def gets_padded(self, item: Item, bad: BadValues) -> bool:
        if bad not in self._padding:
            for earlier in self._padding.values():  # so that few workers are alive
                earlier.close()
            self._padding = {bad: self.enter_context(Reloader(self.facts, GetsPadded(self.facts, bad), self._timeout))}
        (sighting,) = self._padding[bad].load([self._request([item])])
        return isinstance(sighting, Sighting)

    def _request(self, items: Sequence[Item]) -> Any:
        return list(items) if self._takes_lists else items[0]

    def number(self, item: Item) -> Any:
        return underlying(self.facts.dataset, item)

    def elsewhere(self, size: int) -> list[Sequence[Item]]:
        indices = spread_over(self.facts.dataset, _LOTS_ELSEWHERE * size)
        return [indices[start : start + size] for start in range(0, len(indices), size)]


class _OnCopies:
    """A collate function may change its samples, and here it meets each one many times."""

    def __init__(self, collate: Any) -> None:
        self._collate = collate

    def __call__(self, fetched: Any) -> Any:
        return self._collate(copy_of(fetched))


def _name_of_first(fetched: Any) -> tuple[str, Any] | None:
    return own_name(fetched[0] if type(fetched) is list and fetched else fetched)


class _Recorded:
    def __init__(self, sampler: Any, asked: collections.deque[Any]) -> None:
        self._sampler, self._asked = sampler, asked

    def __iter__(self) -> Iterator[Any]:
        for request in self._sampler:
            self._asked.append(request)
            yield request


def _keeping_the_last(sampler: Any) -> Any:
    """A copy without `drop_last`, down through the samplers that it wraps. Some count their passes."""
    if not hasattr(sampler, "__dict__"):
        return sampler
    copied = copy.copy(sampler)
    attributes = vars(copied)
    if "drop_last" in attributes and "batch_size" in attributes:  # a distributed sampler's concerns the ranks
        attributes["drop_last"] = False
    for name in {"sampler", "batch_sampler"} & set(attributes):
        attributes[name] = _keeping_the_last(attributes[name])
    return copied


class _Numbered(NamedTuple):
    position: int
    sample: Any


class StreamFeed(Feed):
    """An item holds its sample, which cannot be loaded again. So the workers load, and this process collates."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._ahead: collections.deque[list[_Numbered]] = collections.deque()
        self._groups = self._read()

    def count_batches(self) -> int | None:
        return None

    def _read(self) -> Iterator[list[_Numbered]]:
        options = {**worker_options(self.facts, self._loader.num_workers), **self._options()}
        dataset: Any = _WithErrorsAsSamples(self.facts.dataset)
        loader: DataLoader[Any] = DataLoader(dataset, self._loader.batch_size, collate_fn=_unchanged, **options)
        positions = itertools.count()
        for fetched in self._iterate(loader):
            if isinstance(fetched, Exception):
                raise fetched
            yield [
                _Numbered(next(positions), sample) for sample in (fetched if self.facts.makes_batches else [fetched])
            ]

    def lots(self) -> Iterator[Lot]:
        while items := self._ahead.popleft() if self._ahead else next(self._groups, None):
            yield Lot(items, self.collate(items))

    def collate(self, items: Sequence[Item]) -> Any:
        for item in items:
            if isinstance(item.sample, _Unloadable):
                return item.sample.error()
        samples = [item.sample for item in items]
        try:
            # torch's own function changes no sample, and copies would slow a quick scan.
            is_torchs = self.facts.makes_batches and internals.loaders.is_torchs_collate(self.facts.collate)
            collate = self.facts.collate if is_torchs else _OnCopies(self.facts.collate)
            return collate(samples if self.facts.makes_batches else samples[0])
        except Exception as error:
            if faults.is_interruption(error):
                raise
            return error

    def load(self, item: Item) -> Any:
        return item.sample.error() if isinstance(item.sample, _Unloadable) else own_name(item.sample)

    def gets_padded(self, item: Item, bad: BadValues) -> bool:
        fetched = [item.sample] if self.facts.makes_batches else item.sample
        return isinstance(faults.unless_it_fails(lambda: GetsPadded(self.facts, bad)(fetched)), Sighting)

    def number(self, item: Item) -> Any:
        return item.position

    def elsewhere(self, size: int) -> list[Sequence[Item]]:
        self._ahead.extend(itertools.islice(self._groups, _LOTS_ELSEWHERE - len(self._ahead)))
        return list(self._ahead)


def _unchanged(fetched: Any) -> Any:
    return fetched


class _Unloadable:
    def __init__(self, error: Exception) -> None:
        in_a_worker = get_worker_info() is not None
        self._error = internals.loaders.WORKER_ERROR(where="in DataLoader worker") if in_a_worker else error

    def error(self) -> Any:
        return self._error if isinstance(self._error, Exception) else faults.unless_it_fails(self._error.reraise)


class _WithErrorsAsSamples(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """torch would drop the whole batch that an error falls into."""

    def __iter__(self) -> Iterator[Any]:
        samples = iter(self.__wrapped__)
        while True:
            try:
                sample = next(samples)
            except StopIteration:
                return
            except Exception as error:
                if faults.is_interruption(error):
                    raise
                sample = _Unloadable(error)
            yield sample

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _WithErrorsAsSamples, (self.__wrapped__,)
