"""Remembers the last few batches of every DataLoader: their indices, and enough of their data to know it again."""

from __future__ import annotations

import collections
import threading
import traceback
import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Subset

from ...errors import GuardError
from ...explain.text import add_note
from ...runtime import internals
from ...runtime.batches import Path, leaves
from ...runtime.patching import Patches
from ...state import policy
from ...state.faults import absorb, attempt, is_interruption
from .collation import keeps_the_order

MOST_BATCHES = 64  # a trainer may gather this many for one step, and a host that does not wait runs ahead too
LARGEST_COPY = 128 << 10  # bytes
MOST_FIELDS = 64
_MOST_BYTES = 16 << 20
_PROBES = 64
_STATE = "_torchguard_pass"


class Field(NamedTuple):
    path: Path
    shape: torch.Size
    copy: Tensor | None  # of a small tensor
    original: weakref.ref[Tensor] | None  # of a large one
    version: int | None
    probes: Tensor | None  # its values at every `probe_step`th position


class Batch(NamedTuple):
    number: int  # within its pass, from 1
    indices: Any  # a tuple; one index where the loader makes no batches; None if they are unknown
    fields: list[Field]
    source: _Pass
    size: int  # bytes


class _Pass:
    """What belongs to one iterator."""

    def __init__(self, loader: internals.loaders.LoaderFacts) -> None:
        self.indices: dict[int | None, Any] = {}  # of the batches that are on their way
        self.subset = weakref.ref(loader.dataset) if isinstance(loader.dataset, Subset) else None
        self.has_indices, self.makes_batches = loader.is_map_style and loader.is_in_order, loader.makes_batches
        self.is_default_collate = loader.collate is torch.utils.data.dataloader.default_collate
        self.keeps_the_order = keeps_the_order(loader.collate)


recent: collections.deque[Batch] = collections.deque()
_bytes = 0
_lock = threading.Lock()
_patches = Patches()


def probe_step(count: int) -> int:
    return (count // _PROBES - 1) | 1  # odd, so that the probes do not all fall in one column


def watch() -> None:
    if not _patches:
        with _lock:
            if not _patches:
                attempt(_wrap, "watching DataLoaders")


def _wrap() -> None:
    _patches.wrap(internals.loaders.ITERATOR, internals.loaders.DRAW_INDICES, _next_index)
    _patches.wrap(internals.loaders.ITERATOR, "__next__", _next)
    _patches.wrap(internals.loaders.FETCHER, "fetch", _fetch)


def unwatch() -> None:
    global _bytes
    with _lock:
        _patches.undo()
        recent.clear()
        _bytes = 0


def _pass_of(iterator: Any) -> _Pass:
    state = vars(iterator)
    return state.get(_STATE) or state.setdefault(_STATE, _Pass(internals.loaders.facts_of(iterator)))  # type: ignore[no-any-return]


def _next_index(next_index: Callable[[], Any], iterator: Any, args: Any, kwargs: Any) -> Any:
    index = next_index()
    try:
        source = _pass_of(iterator)
        if source.has_indices:
            source.indices[internals.loaders.number_being_sent(iterator)] = (
                tuple(index) if type(index) is list else index
            )
    except Exception as error:
        absorb(error, "remembering a batch")
    return index


@internals.dynamo.never_compiled
def _next(get_next: Callable[[], Any], iterator: Any, args: Any, kwargs: Any) -> Any:
    data = get_next()
    try:
        _remember(iterator, data)
    except Exception as error:
        absorb(error, "remembering a batch")
    return data


def _remember(iterator: Any, data: Any) -> None:
    global _bytes
    source = _pass_of(iterator)
    number, sent_as = internals.loaders.batches_delivered(iterator), internals.loaders.number_last_received(iterator)
    fields: list[Field] = []
    size = 0
    for path, tensor in leaves(data.to_dict() if hasattr(type(data), "num_graphs") else data):  # that is a PyG batch
        if type(tensor) is not Tensor or not _is_plain_host_tensor(tensor) or len(fields) >= MOST_FIELDS:
            continue
        count = tensor.numel()
        tensor = tensor.detach() if tensor.requires_grad else tensor
        if count * tensor.element_size() <= LARGEST_COPY:  # a copy holds no shared or pinned memory, and cannot change
            fields.append(Field(path, tensor.shape, tensor.clone(), None, None, None))
            size += count * tensor.element_size()
        else:
            probes = tensor.as_strided((_PROBES,), (probe_step(count),)).clone() if tensor.is_contiguous() else None
            fields.append(
                Field(path, tensor.shape, None, weakref.ref(tensor), internals.tensors.version_of(tensor), probes)
            )
    with _lock:
        recent.append(Batch(number, source.indices.pop(sent_as, None), fields, source, size))
        _bytes += size
        while len(recent) > MOST_BATCHES or _bytes > _MOST_BYTES:
            _bytes -= recent.popleft().size


def _is_plain_host_tensor(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or getattr(tensor, "is_nested", False))
    return is_dense and tensor.device.type == "cpu"


def underlying(dataset: Any, index: Any) -> Any:
    """The index in the dataset below any Subsets."""
    index = index.item() if hasattr(index, "item") else index
    return underlying(dataset.dataset, dataset.indices[index]) if isinstance(dataset, Subset) else index


def _fetch(fetch: Callable[..., Any], fetcher: Any, args: Any, kwargs: Any) -> Any:
    active = policy.current()
    try:
        if active is None or active.finite is None:
            return fetch(*args, **kwargs)
        with policy.without_finite():  # so that the trail of a NaN ends at the batch, whose rows are known
            return fetch(*args, **kwargs)
    except Exception as error:
        attempt(lambda error=error: _name_the_index(error, fetcher.dataset), "naming a sample")  # type: ignore[misc]
        raise


def _name_the_index(error: Exception, dataset: Any) -> None:
    """A worker's error reaches the program as text, with its notes."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in zip(frames, frames[1:]):
        code, variables = frame.f_code, frame.f_locals
        if code.co_name == "__getitem__" and code.co_argcount > 1 and variables.get(code.co_varnames[0]) is dataset:
            # `__getitem__` may have changed its argument, so torch's own loop variable counts where it can be read.
            outer = caller.f_locals
            asked = outer.get("idx", outer.get("possibly_batched_index", variables.get(code.co_varnames[1])))
            index = underlying(outer.get("self"), asked)
            if not is_interruption(error):
                add_note(error, f"  sample  dataset[{index!r}], while it was being loaded")
            if isinstance(error, GuardError) and hasattr(error, "samples"):
                error.samples = (index,)
            return
