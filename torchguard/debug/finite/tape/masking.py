"""Which elements of an input an op has used, where its mask or index is still alive."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ....state.faults import unless_it_fails
from . import Operand, View
from .playback import Playback, Seen, Span

_MOST_ELEMENTS = 1 << 24


def used_elements(playback: Playback, seen: Seen, used: Tensor | None, given: Seen) -> Tensor | None:
    """A mask of `given`, an input of `seen`, for the elements of `seen` that `used` marks. None stands for all."""
    if max(seen.entry.view.shape.numel(), given.entry.view.shape.numel()) > _MOST_ELEMENTS:
        return None
    if seen.call is None:
        writers = playback.inputs(seen)
        later = [writer.entry.view for writer in writers[: writers.index(given)]]
        return _through_memory(seen.entry.view, used, given.entry.view, overwritten=later)
    operands = [operand for operand in seen.call.operands if playback.of_operand(operand) is given]
    if len(operands) != 1:
        return None
    taken = unless_it_fails(lambda: _taken(playback, seen, used, operands[0]))  # a mask may have another shape by now
    if taken is None or isinstance(taken, Exception):
        return None
    return _through_memory(operands[0].view, taken, given.entry.view)


def _taken(playback: Playback, seen: Seen, used: Tensor | None, operand: Operand) -> Tensor | None:
    assert seen.call is not None
    arguments, shape = seen.call.arguments, operand.view.shape
    if seen.family in ("index", "masked_select", "index_select") and operand is arguments[0]:
        indices = {"index": arguments[1], "masked_select": arguments[1:2]}.get(seen.family)
        key = [
            _values_of(playback, index) for index in indices or [*[None] * (arguments[1] % len(shape)), arguments[2]]
        ]
        taken = torch.zeros(shape, dtype=torch.int32)
        positions = torch.arange(shape.numel()).view(shape)[tuple(key)].reshape(-1)
        return (
            taken.view(-1).index_fill_(0, positions if used is None else positions[used.reshape(-1)], 1).view(shape) > 0
        )
    if seen.family == "cat" and used is not None:
        dim, parts = (*arguments, 0)[1], [part for part in arguments[0] if part is not None]
        pieces: Sequence[Tensor] = used.split([part.view.shape[dim] for part in parts], dim)
        return next(piece for part, piece in zip(parts, pieces) if part is operand)
    if used is not None and spreads_along_rows(seen) and operand is arguments[1 if seen.family == "addmm" else 0]:
        return used.any(-1, keepdim=True).expand(shape)
    if seen.family == "where":
        chosen = _values_of(playback, arguments[0])
        used = _both(used, chosen if operand is arguments[1] else ~chosen)
    elif seen.family == "masked_fill" and operand is arguments[0]:
        used = _both(used, ~_values_of(playback, arguments[1]))
    if used is None or not seen.call.plan.is_pointwise:
        return None
    return used.expand(seen.entry.view.shape).int().sum_to_size(shape) > 0


def spreads_along_rows(seen: Seen) -> bool:
    """Whether each row of its result, along the last dimension, depends on just that row of its input."""
    if seen.call is None or seen.family in ("mm", "addmm", "linear"):
        return seen.call is not None
    arguments, shape = seen.call.arguments, seen.entry.view.shape
    if seen.family == "layer_norm":
        return len(arguments[1]) == 1
    return seen.family in ("softmax", "log_softmax") and arguments[1] in (-1, len(shape) - 1)


def _both(used: Tensor | None, chosen: Tensor) -> Tensor:
    return chosen if used is None else used & chosen


def _values_of(playback: Playback, index: Operand | None) -> Any:
    if index is None:
        return slice(None)
    tensor = playback.tensor_given_as(index)
    if tensor is None:
        raise LookupError("it has been freed")
    return tensor.cpu()


def _through_memory(view: View, used: Tensor | None, other: View, overwritten: Sequence[View] = ()) -> Tensor | None:
    """The same addresses, as a mask of another view."""
    if view == other and not overwritten:
        return used
    views, size = (view, other, *overwritten), view.dtype.itemsize
    start = min(each.address for each in views)
    count = (max(Span.of(each).end for each in views) - start) // size
    if any(each.dtype != view.dtype for each in views) or count > _MOST_ELEMENTS:
        return None
    every_place, marks = torch.arange(count), torch.zeros(count, dtype=torch.bool)

    def places_of(part: View) -> Tensor:
        return every_place.as_strided(part.shape, part.strides, (part.address - start) // size)

    marks[places_of(view) if used is None else places_of(view)[used]] = True
    for part in overwritten:
        marks[places_of(part)] = False
    return marks[places_of(other)]
