"""What runs in the loader, or in its workers: it keeps the samples beside their batch, so that each is loaded once."""

from __future__ import annotations

import functools
import io
import pickle
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import wrapt
from torch import Tensor
from torch.utils.data import get_worker_info

from ..introspect.objects import Found, Walk, is_a_container
from ..runtime import internals
from ..runtime.internals.loaders import LoaderFacts
from ..samples.parts import copy_of
from ..state import internal_errors

_MOST_PARTS = 200  # of one sample


class Failed:
    """In place of a sample or a batch. torch would drop the whole batch that an error falls into."""

    def __init__(self, error: Exception) -> None:
        in_a_worker = get_worker_info() is not None
        self._error = internals.loaders.WORKER_ERROR(where="in DataLoader worker") if in_a_worker else error

    def error(self) -> Any:
        return (
            self._error if isinstance(self._error, Exception) else internal_errors.unless_it_fails(self._error.reraise)
        )


def attempted(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        if internal_errors.is_interruption(error):
            raise
        return Failed(error)


class WithErrorsAsSamples(wrapt.ObjectProxy):  # type: ignore[type-arg]
    __getitems__ = None

    def __getitem__(self, index: Any) -> Any:
        return attempted(lambda: self.__wrapped__[index])

    def __iter__(self) -> Iterator[Any]:
        samples, end = iter(self.__wrapped__), object()
        while (sample := attempted(next, samples, end)) is not end:
            yield sample

    def __reduce_ex__(self, protocol: Any) -> Any:
        return WithErrorsAsSamples, (self.__wrapped__,)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A row of a tensor would take the whole of it along."""
        return value.detach().clone().__reduce_ex__(4) if isinstance(value, Tensor) else NotImplemented


class KeptSamples:
    """From a worker they come as bytes, which are read only if the batch fails. Each tensor would take a file."""

    def __init__(self, samples: Sequence[Any]) -> None:
        self._samples: Any = samples
        if get_worker_info() is not None:
            _Pickler(file := io.BytesIO(), 4).dump(samples)
            self._samples = file.getvalue()

    def __getitem__(self, row: int) -> Any:
        if type(self._samples) is bytes:
            self._samples = pickle.loads(self._samples)
        return self._samples[row]


class Loaded(NamedTuple):
    batch: Any  # or a Failed
    size: int = 0
    samples: KeptSamples | None = None
    invalid_graphs: Sequence[int] = ()  # their rows


class Collate:
    def __init__(self, facts: LoaderFacts, keeps_samples: bool) -> None:
        self._collate, self._makes_batches, self._keeps_samples = facts.collate, facts.makes_batches, keeps_samples

    def __call__(self, fetched: Any) -> Loaded:
        if not self._keeps_samples:
            return Loaded(attempted(self._collate, fetched))
        samples = fetched if self._makes_batches else [fetched]
        changes_none = self._makes_batches and internals.loaders.is_torchs_collate(self._collate)
        kept = internal_errors.unless_it_fails(lambda: KeptSamples(samples if changes_none else copy_of(samples)))
        invalid_graphs = [row for row, sample in enumerate(samples) if _is_an_invalid_graph(sample)]
        count, failed = len(samples), next((sample for sample in samples if type(sample) is Failed), None)
        batch = failed or attempted(self._collate, fetched)
        return Loaded(batch, count, None if isinstance(kept, Exception) else kept, invalid_graphs)


def _is_an_invalid_graph(sample: Any) -> bool:
    """Or holds one. If that cannot be told, the step is tried on it too."""
    geometric = internals.geometric
    starts = [Found((), sample)] if geometric.is_loaded() else []
    found = Walk(starts, lambda each: is_a_container(each) and not geometric.is_a_graph(each.value), _MOST_PARTS)
    graphs = (each.value for each in found if geometric.is_a_graph(each.value))
    return any(
        internal_errors.unless_it_fails(functools.partial(geometric.points_outside_itself, each)) for each in graphs
    )
