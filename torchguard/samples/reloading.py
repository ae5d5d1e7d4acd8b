"""Loading samples again, once an error has ended the program or the cell.

If the loader has workers, so has this: a dataset may open a file at its first load, which later workers would inherit.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
from torch.utils.data import DataLoader

from ..introspect import randomness
from ..runtime import internals
from ..runtime.installed import BUILD
from ..runtime.internals.loaders import LoaderFacts
from ..state import internal_errors, policy
from .passes import unwatched

T = TypeVar("T")

SECONDS = 10.0  # for all the loading after one failure
_GRACE_SECONDS = 1.0  # for the sample that is underway by then


def loader_like(facts: LoaderFacts, requests: Any, collate: Any, **options: Any) -> DataLoader[Any]:
    """`requests` are the indices of each batch."""
    if facts.makes_batches:
        return DataLoader(facts.dataset, batch_sampler=requests, collate_fn=collate, **options)
    return DataLoader(facts.dataset, batch_size=None, sampler=requests, collate_fn=collate, **options)


def spread_over(dataset: Any, count: int) -> list[int]:
    """Evenly spaced indices. There are none for a dataset without a length."""
    length = internal_errors.unless_it_fails(lambda: len(dataset))
    if isinstance(length, Exception) or not length:
        return []
    return sorted({(2 * at + 1) * length // (2 * count) for at in range(count)})


def results_of(iterator: Iterator[Any]) -> Iterator[Any]:
    """Each batch, or the error that came in its place."""
    while True:
        try:
            result = next(iterator)
        except StopIteration:
            return
        except Exception as error:
            if internals.loaders.has_broken_down(error) or internal_errors.is_interruption(error):
                raise
            result = error
        yield result


class Reloader(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    def __init__(self, facts: LoaderFacts, collate: Any, timeout: float = 0, set_up_worker: Any = None) -> None:
        self._requests: list[Any] = []
        self._iterator: Any = None
        self._keeps_its_worker = facts.has_workers and BUILD.release >= (1, 8)
        options: dict[str, Any] = {"persistent_workers": True} if self._keeps_its_worker else {}
        if facts.has_workers:
            options.update(num_workers=1, multiprocessing_context=facts.start_method)
            options.update(timeout=timeout, worker_init_fn=set_up_worker)
        self._loader = loader_like(facts, self._requests, collate, **options)

    def load(self, requests: Sequence[Any]) -> Iterator[Any]:
        if not self._keeps_its_worker:
            self.close()  # left to the garbage collector, that can hang on old torch
        self._requests[:] = requests
        self._iterator = iter(self._loader)
        return results_of(self._iterator)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        internals.loaders.stop_workers(self._iterator)


class Loads:
    """Loading until a deadline. The program's `worker_init_fn` is left out, since it may open a file for writing."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + SECONDS

    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def __call__(self, facts: LoaderFacts, collate: Any, requests: Sequence[Any]) -> list[Any]:
        """Fewer results than requests, if the time runs out or the worker is lost."""
        results: list[Any] = []

        def load() -> None:
            with Reloader(facts, collate, timeout=self.seconds_left() + _GRACE_SECONDS / 2) as reloader:
                for result in reloader.load(requests):
                    results.append(result)
                    if not self.seconds_left():
                        return

        if self.seconds_left():
            internal_errors.unless_it_fails(load)
        return results


def in_bounded_time(owners: Sequence[Any], work: Callable[[Loads], T]) -> T | None:
    """In a thread of its own, which can be given up.

    The random generators of `owners`, and the global ones, are put back afterwards.
    """
    loads, outcome = Loads(), []
    settings = policy.Policy(skip=policy.enclosing().skip)
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def run() -> None:
        internal_errors.unless_it_fails(lambda: torch.cuda.set_device(gpu) if gpu > 0 else None)
        with policy.applying(settings), unwatched():
            outcome.append(internal_errors.attempt(lambda: work(loads), "loading samples again"))

    thread = threading.Thread(target=run, name="torchguard-reload", daemon=True)
    with randomness.preserved(*owners):
        if isinstance(
            internal_errors.unless_it_fails(thread.start), Exception
        ):  # early Python 3.12 starts none at exit
            run()
        else:
            thread.join(SECONDS + _GRACE_SECONDS)
    return outcome[0] if outcome else None
