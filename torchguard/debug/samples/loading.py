"""Naming the sample whose loading has failed."""

from __future__ import annotations

import traceback
from typing import Any

from torch.utils.data import Subset

from ...errors import InvalidInputError, NonFiniteError
from ...explain import notes
from ...state.faults import is_interruption


def underlying(dataset: Any, index: Any) -> Any:
    """The index in the dataset below any Subsets."""
    index = index.item() if hasattr(index, "item") else index
    return underlying(dataset.dataset, dataset.indices[index]) if isinstance(dataset, Subset) else index


def name_the_index(error: Exception, dataset: Any) -> None:
    """At once, and not when the program ends, because a worker's error reaches the program only as text."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in zip(frames, frames[1:]):
        code = frame.f_code
        if code.co_name != "__getitem__" or code.co_argcount < 2:
            continue
        self_name, index_name = code.co_varnames[:2]
        if frame.f_locals.get(self_name) is dataset and not is_interruption(error):
            # `__getitem__` may have changed its argument, so torch's own loop variable counts where it can be read.
            outer = caller.f_locals
            asked = outer.get("idx", outer.get("possibly_batched_index", frame.f_locals.get(index_name)))
            index = underlying(outer.get("self"), asked)
            notes.add_note(error, f"{notes.PREFIX}this happened in dataset[{index!r}], while it was being loaded.")
            if isinstance(error, (InvalidInputError, NonFiniteError)):
                error.samples = (index,)
            return
