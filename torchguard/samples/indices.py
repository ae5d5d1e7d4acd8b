"""The index of a sample in the dataset below any Subsets, read without running the dataset's code."""

from __future__ import annotations

from types import FrameType
from typing import Any, Collection, Sequence

from torch import Tensor
from torch.utils.data import Subset

from ..frames import variables_of
from ..introspect.objects import attribute, is_a
from ..state.internal_errors import unless_it_fails


def is_an_array(value: Any) -> bool:
    """Or one of numpy's numbers."""
    return type(value) is Tensor or (type(type(value)) is type and type(value).__module__ == "numpy")


def _is_a_subset(dataset: Any) -> bool:
    """A subclass with a `__getitem__` of its own may number the samples in any way."""
    is_plain = is_a(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__
    indices = attribute(dataset, "indices") if is_plain else None
    return type(indices) in (list, tuple, range) or is_an_array(indices)


def below_subsets(dataset: Any) -> Any:
    return below_subsets(attribute(dataset, "dataset")) if _is_a_subset(dataset) else dataset


def underlying(dataset: Any, index: Any) -> Any:
    index = index.item() if is_an_array(index) else index
    if not _is_a_subset(dataset):
        return index
    return underlying(attribute(dataset, "dataset"), attribute(dataset, "indices")[index])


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
        own, (self_name, index_name) = variables_of(frame), code.co_varnames[:2]
        if own.get(self_name) is dataset:
            # `__getitem__` may have changed its argument, so torch's own loop variable counts where it can be read.
            outer = variables_of(caller)
            asked: Any = outer.get("idx", outer.get("possibly_batched_index", own.get(index_name)))
            is_several = is_a(asked, (list, slice)) or (is_an_array(asked) and asked.ndim > 0)
            return [] if is_several else [underlying(outer.get("self"), asked)]
    return []
