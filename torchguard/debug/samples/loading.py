"""Naming the sample whose loading has failed."""

from __future__ import annotations

import traceback
from types import FrameType
from typing import Any, Collection, Sequence

from torch.utils.data import Subset

from ...errors import InvalidInputError, NonFiniteError
from ...explain import notes
from ...state.faults import is_interruption, unless_it_fails


def below_subsets(dataset: Any) -> Any:
    return below_subsets(dataset.dataset) if isinstance(dataset, Subset) else dataset


def underlying(dataset: Any, index: Any) -> Any:
    """The index in the dataset below any Subsets."""
    index = index.item() if hasattr(index, "item") else index
    return underlying(dataset.dataset, dataset.indices[index]) if isinstance(dataset, Subset) else index


def in_order(samples: Collection[Any]) -> tuple[Any, ...]:
    """A dataset's keys may be of types that cannot be compared."""
    ordered = unless_it_fails(lambda: sorted(samples))
    return tuple(sorted(samples, key=repr) if isinstance(ordered, Exception) else ordered)


def being_loaded(frames: Sequence[FrameType], dataset: Any) -> list[Any]:
    """The index whose `__getitem__` is among these frames, outermost first, if there is one."""
    dataset = below_subsets(dataset)
    for caller, frame in zip(frames, frames[1:]):
        code = frame.f_code
        if code.co_name != "__getitem__" or code.co_argcount < 2:
            continue
        self_name, index_name = code.co_varnames[:2]
        if frame.f_locals.get(self_name) is dataset:
            # `__getitem__` may have changed its argument, so torch's own loop variable counts where it can be read.
            outer = caller.f_locals
            asked = outer.get("idx", outer.get("possibly_batched_index", frame.f_locals.get(index_name)))
            return [] if _is_several(asked) else [underlying(outer.get("self"), asked)]
    return []


def _is_several(asked: Any) -> bool:
    return isinstance(asked, (list, slice)) or getattr(asked, "ndim", 0) > 0


def name_the_index(error: Exception, dataset: Any) -> None:
    """At once, and not when the program ends, because a worker's error reaches the program only as text."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for index in () if is_interruption(error) else being_loaded(frames, dataset):
        notes.add_note(error, f"{notes.PREFIX}this happened in dataset[{index!r}], while it was being loaded.")
        if isinstance(error, (InvalidInputError, NonFiniteError)):
            error.samples = (index,)
        else:
            notes.name_samples(error, [index])
