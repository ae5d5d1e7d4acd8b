"""The iterators of a DataLoader."""

from __future__ import annotations

import linecache
import multiprocessing
import re
import traceback
from types import FrameType
from typing import Any, Callable, Iterable, Iterator, List, NamedTuple

import torch

from ...frames import argument_of, variables_of
from .names import private

ITERATOR = private("torch.utils.data.dataloader._BaseDataLoaderIter", (1, 5))
WAYS_TO_ITERATE = ("__iter__", "_get_iterator")  # methods of the loader
DRAW_INDICES = "_next_index"  # a method of the iterator
FETCHER = private("torch.utils.data._utils.fetch._MapDatasetFetcher", (1, 5))
_ANY_FETCHER = private("torch.utils.data._utils.fetch._BaseDatasetFetcher", (1, 5))
STREAM_FETCHER = private("torch.utils.data._utils.fetch._IterableDatasetFetcher", (1, 5))
WORKER_ERROR = private("torch._utils.ExceptionWrapper", (1, 5))  # carries an error out of a worker, as `exc_msg`
_COLLATING = private("torch.utils.data._utils.collate", (1, 5))
_NO_ROOM = re.compile("No space left|File too large|unable to (write to|resize) file")
WORKER_SIGNALS = private("torch.utils.data._utils.signal_handling", (1, 5)), "_set_worker_signal_handlers"


class WatchedIndices(List[Any]):
    """A batch's indices, for a fetcher that loops over them once."""

    __slots__ = ("given", "loop")
    given: list[Any]
    loop: Iterator[Any]

    @classmethod
    def of(cls, given: list[Any], loop: Iterator[Any]) -> WatchedIndices:
        indices = cls(given)
        indices.given, indices.loop = given, loop
        return indices

    def __iter__(self) -> Iterator[Any]:
        loop, self.loop = self.loop, iter(self.given)
        return loop


def _indices_in(frame: FrameType) -> Any:
    indices = argument_of(frame, "possibly_batched_index")
    return indices.given if type(indices) is WatchedIndices else indices


class LoaderFacts(NamedTuple):
    dataset: Any
    collate: Any
    makes_batches: bool
    is_map_style: bool = True
    is_in_order: bool = True
    has_workers: bool = False
    start_method: Any = None  # of the workers: its name, a context, or None for the default


def facts_of(iterator: Any) -> LoaderFacts:
    workers = getattr(iterator, "_workers", ())
    return LoaderFacts(
        dataset=iterator._dataset,
        collate=iterator._collate_fn,
        makes_batches=iterator._auto_collation,
        is_map_style=iterator._dataset_kind == torch.utils.data.dataloader._DatasetKind.Map,
        is_in_order=getattr(iterator, "_in_order", True),
        has_workers=iterator._num_workers > 0,
        start_method=workers[0]._start_method if workers else None,
    )


def facts_of_loader(loader: Any) -> LoaderFacts:
    return LoaderFacts(
        dataset=loader.dataset,
        collate=loader.collate_fn,
        makes_batches=loader.batch_sampler is not None,
        is_map_style=not isinstance(loader.dataset, torch.utils.data.IterableDataset),
        has_workers=loader.num_workers > 0,
        start_method=loader.multiprocessing_context,
    )


def _is_torchs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.utils.data.")


def fetch_underway(frames: Iterable[FrameType]) -> tuple[LoaderFacts, Any] | None:
    """The loader and the indices, if these frames are loading or collating a batch of a map-style dataset."""
    for frame in frames:
        if frame.f_code.co_name == "fetch" and _is_torchs(frame) and isinstance(fetcher := argument_of(frame), FETCHER):
            facts = LoaderFacts(fetcher.dataset, fetcher.collate_fn, makes_batches=fetcher.auto_collation)
            return facts, _indices_in(frame)
    return None


def fetch_in(frames: Iterable[FrameType]) -> FrameType | None:
    """The frame that loads and collates a batch, of a dataset of either kind."""
    fetches = (frame for frame in frames if frame.f_code.co_name == "fetch" and _is_torchs(frame))
    return next((frame for frame in fetches if issubclass(type(argument_of(frame)), _ANY_FETCHER)), None)


def iterator_in(frames: Iterable[FrameType]) -> Any:
    owners = (argument_of(frame) for frame in frames if frame.f_code.co_name == "__next__" and _is_torchs(frame))
    return next((owner for owner in owners if issubclass(type(owner), ITERATOR)), None)


class Collation(NamedTuple):
    facts: LoaderFacts
    indices: Any
    samples: list[Any]  # none if it was a worker that had them


def collation_in(steps: Iterable[tuple[FrameType, int]]) -> Collation | None:
    """Given the frames and the lines of a traceback: the batch, if its collate function has failed."""
    lines = dict(steps)
    frame = fetch_in(lines)
    if frame is None or "collate_fn" not in linecache.getline(frame.f_code.co_filename, lines[frame]):
        return None
    fetcher, indices, data = argument_of(frame), _indices_in(frame), argument_of(frame, "data")
    facts = LoaderFacts(
        fetcher.dataset, fetcher.collate_fn, fetcher.auto_collation, is_map_style=isinstance(fetcher, FETCHER)
    )
    return Collation(facts, indices, list(data) if fetcher.auto_collation and type(data) is list else [])


def is_torchs_collate(collate: Any) -> bool:
    return collate is _COLLATING.default_collate or collate is _COLLATING.default_convert


def has_broken_down(error: BaseException) -> bool:
    """Whether an iterator's error is about its workers, and not about one batch."""
    return type(error) is RuntimeError and str(error).startswith(("DataLoader ", "Pin memory thread", "Too many open"))


def has_lost_a_worker(error: BaseException) -> bool:
    """torch may notice only that the connection broke, by which the worker was sending a tensor."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__) if _is_torchs(frame))
    return has_broken_down(error) or (isinstance(error, (OSError, EOFError)) and "_try_get_data" in callers)


def stop_workers(iterator: Any) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def number_being_sent(iterator: Any) -> int | None:
    """The number with which the next batch goes to a worker. None if there are no workers."""
    return getattr(iterator, "_send_idx", None)


def number_awaited(iterator: Any) -> int | None:
    """The number of the batch that is due next from the workers. None if there are no workers."""
    return getattr(iterator, "_rcvd_idx", None)


def batches_delivered(iterator: Any) -> int:
    return int(iterator._num_yielded)


def batch_awaited_in(frames: Iterable[FrameType], is_main: bool) -> dict[str, Any] | None:
    """If a thread with these frames waits for workers. `batch` is None unless the program needs just that one."""
    waits = (frame for frame in frames if frame.f_code.co_name == "_try_get_data")  # torchdata has a copy of it
    iterator: Any = next((variables_of(frame).get("self") for frame in waits), None)
    if not issubclass(type(iterator), ITERATOR) or not {"_workers", "_task_info", "_rcvd_idx"} <= vars(iterator).keys():
        return None
    workers, task = [each.pid for each in iterator._workers], iterator._task_info.get(iterator._rcvd_idx)
    is_for_ever = is_main and not iterator._timeout and getattr(iterator, "_in_order", True)
    batch = iterator._rcvd_idx if is_for_ever else None
    return {"batch": batch, "workers": workers, "from": workers[task[0]] if task else None, "is_main": is_main}


class StartingWorker(NamedTuple):
    number: int
    queue: Any
    owner: int | None  # the process with the loader, which is not its parent if a fork server has made it


def worker_starting_in(frames: Iterable[FrameType]) -> StartingWorker | None:
    for frame in frames:
        if frame.f_code.co_name == "_worker_loop":
            variables = variables_of(frame)
            owner = getattr(multiprocessing.parent_process(), "pid", None)
            if "worker_id" in variables and "data_queue" in variables:  # another library's loop may have neither
                return StartingWorker(variables["worker_id"], variables["data_queue"], owner)
    return None


def on_a_lost_batch(worker: StartingWorker, note: Callable[[int, BaseException], None]) -> None:
    """The queue's thread prints the error and drops the batch."""
    show = worker.queue._on_queue_feeder_error

    def on_error(error: BaseException, item: Any) -> None:
        show(error, item)
        if type(item) is tuple and type(item[0]) is int:
            note(item[0], error)

    worker.queue._on_queue_feeder_error = on_error


def lacks_shared_memory(error: BaseException) -> bool:
    """Sharing a tensor can also fail for lack of file descriptors, or of a socket to send them by."""
    is_sharing = any(frame.f_code.co_name == "reduce_storage" for frame, _ in traceback.walk_tb(error.__traceback__))
    return is_sharing and type(error) is RuntimeError and bool(_NO_ROOM.search(str(error)))
