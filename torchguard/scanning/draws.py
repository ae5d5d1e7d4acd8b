"""Which batches `scan` asks for: the sampler's own, and then whatever else it could have drawn."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from typing import Any, Iterable, Iterator, Sequence

from torch.utils.data import DistributedSampler, WeightedRandomSampler

from ..runtime import job
from ..samples.indices import below_subsets, is_an_array
from ..state.internal_errors import unless_it_fails

_KNOWN_PACKAGES = ("torch", "accelerate", "torchdata")
_IDLE_PASSES = 12  # of a random sampler that we do not know, after which it is taken to have nothing more
_LEAST_PATIENCE = 100_000  # draws with nothing new, after which an endless sampler is left


def length_of(sized: Any) -> int | None:
    length = unless_it_fails(lambda: len(sized))
    return None if isinstance(length, Exception) else length


class KeySet:
    """A set of a dataset's keys, which takes one byte for each of its indices."""

    def __init__(self, size: int | None) -> None:
        self._flags = bytearray(size or 0)
        self._others: set[Any] = set()
        self.count = 0

    def add(self, key: Any) -> bool:
        """Whether it is new."""
        if type(key) is int and 0 <= key < len(self._flags):
            is_new, self._flags[key] = not self._flags[key], True
        else:
            key = repr(key) if isinstance(unless_it_fails(lambda: hash(key)), Exception) else key
            is_new = key not in self._others
            self._others.add(key)
        self.count += is_new
        return is_new

    @property
    def has_every_index(self) -> bool:
        return 0 < len(self._flags) == self.count and not self._others


class Draws:
    """It yields a request for each batch that has a new sample."""

    def __init__(self, loader: Any, makes_batches: bool) -> None:
        self.sampler = _keeping_the_last(loader.batch_sampler if makes_batches else loader.sampler)
        self._dataset = loader.dataset
        self.size = length_of(loader.dataset)
        self.seen = KeySet(self.size)
        self._makes_batches = self.takes_lists = makes_batches
        self._largest: Sequence[Any] = ()

    def keys_in(self, request: Any) -> list[Any]:
        request = request.tolist() if is_an_array(request) else request
        self.takes_lists = self._makes_batches or isinstance(request, list)
        return [key.item() if is_an_array(key) else key for key in request] if self.takes_lists else [request]

    def __iter__(self) -> Iterator[Any]:
        possible = _what_it_can_draw(self.sampler)
        # Only the program knows whether its sampler makes a collective, so the ranks must all ask it once.
        idle_passes, earlier = _IDLE_PASSES if possible is None and not job.has_other_ranks() else 0, None
        sampler = self.sampler
        while not (self.seen.has_every_index or isinstance(sampler, Exception)):
            count = self.seen.count
            start = yield from self._one_pass(sampler)
            idle_passes = _IDLE_PASSES if idle_passes and self.seen.count > count else idle_passes - 1
            # Keys with a random part, such as a seed or a size, would be new for ever.
            if idle_passes <= 0 or start is None or start == earlier or self.seen.count >= (self.size or math.inf):
                break
            earlier = start
            if sampler is self.sampler and not self.seen.has_every_index:  # it may have state, which is for one pass
                shared = {id(each): each for each in (self._dataset, below_subsets(self._dataset))}
                sampler = unless_it_fails(functools.partial(copy.deepcopy, sampler, shared))
        rest = filter(self.seen.add, possible or ())
        while keys := list(itertools.islice(rest, len(self._largest) or 1)):
            yield [*keys, *self._largest[len(keys) :]] if self.takes_lists else keys[0]

    def _one_pass(self, sampler: Any) -> Any:
        """It returns its first keys, by which a random sampler is told. None if it is not to be asked again."""
        start: list[Any] = []
        idle, patience = 0, max(_LEAST_PATIENCE, _IDLE_PASSES * (self.size or 0))
        for request in sampler:
            keys = self.keys_in(request)
            start += keys if len(start) < 100 else ()
            self._largest = max(self._largest, keys, key=len)
            idle = 0 if sum(map(self.seen.add, keys)) else idle + len(keys)
            if not idle:
                yield request
            elif idle > patience or self.seen.has_every_index:
                return None
        return start or None


def _what_it_can_draw(sampler: Any) -> Iterable[int] | None:
    """Beyond one pass. None if that is not known."""
    kind = next((kind for kind in type(sampler).__mro__ if "__iter__" in vars(kind)), type(sampler))
    if kind in (list, tuple, range) or is_an_array(sampler):
        return ()
    if kind.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
        return None
    inner = next((getattr(sampler, name) for name in ("batch_sampler", "sampler") if hasattr(sampler, name)), None)
    if inner is not None:
        return _what_it_can_draw(inner)
    if isinstance(sampler, WeightedRandomSampler):
        return (index for index, weight in enumerate(sampler.weights.tolist()) if weight > 0)
    if isinstance(sampler, DistributedSampler):  # each epoch gives this rank another share
        return range(len(sampler.dataset)) if sampler.shuffle else ()  # type: ignore[arg-type]
    return range(len(sampler.data_source)) if hasattr(sampler, "data_source") else ()


def _keeping_the_last(sampler: Any) -> Any:
    """A copy without `drop_last`, down through the samplers that it wraps. Some count their passes."""
    if not hasattr(sampler, "__dict__") or is_an_array(sampler):
        return sampler
    copied = copy.copy(sampler)
    attributes = vars(copied)
    if "drop_last" in attributes and "batch_size" in attributes:  # a distributed sampler's concerns the ranks
        attributes["drop_last"] = False
    for name in {"sampler", "batch_sampler"} & set(attributes):
        attributes[name] = _keeping_the_last(attributes[name])
    return copied
