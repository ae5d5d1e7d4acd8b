"""Which elements of an input an op has used, where its mask or index is still alive."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ...state.internal_errors import unless_it_fails
from . import LoggedInput, View
from .reader import LoggedValue, LogReader, Span

_MOST_ELEMENTS = 1 << 24


def used_elements(reader: LogReader, logged: LoggedValue, used: Tensor | None, given: LoggedValue) -> Tensor | None:
    """A mask of `given`, an input of `logged`, for the elements of `logged` that `used` marks. None stands for all."""
    if max(logged.entry.view.shape.numel(), given.entry.view.shape.numel()) > _MOST_ELEMENTS:
        return None
    if logged.call is None:
        writers = reader.inputs(logged)
        later = [writer.entry.view for writer in writers[: writers.index(given)]]
        return _through_memory(logged.entry.view, used, given.entry.view, overwritten=later)
    operands = [operand for operand in logged.call.operands if reader.of_operand(operand) is given]
    if len(operands) != 1:
        return None
    taken = unless_it_fails(lambda: _taken(reader, logged, used, operands[0]))  # a mask may have another shape by now
    if taken is None or isinstance(taken, Exception):
        return None
    return _through_memory(operands[0].view, taken, given.entry.view)


def _taken(reader: LogReader, logged: LoggedValue, used: Tensor | None, operand: LoggedInput) -> Tensor | None:
    assert logged.call is not None
    arguments, shape = logged.call.arguments, operand.view.shape
    if logged.family in ("index", "masked_select", "index_select") and operand is arguments[0]:
        indices = {"index": arguments[1], "masked_select": arguments[1:2]}.get(logged.family)
        key = [_values_of(reader, index) for index in indices or [*[None] * (arguments[1] % len(shape)), arguments[2]]]
        taken = torch.zeros(shape, dtype=torch.int32)
        positions = torch.arange(shape.numel()).view(shape)[tuple(key)].reshape(-1)
        return (
            taken.view(-1).index_fill_(0, positions if used is None else positions[used.reshape(-1)], 1).view(shape) > 0
        )
    if logged.family == "cat" and used is not None:
        dim, parts = (*arguments, 0)[1], [part for part in arguments[0] if part is not None]
        pieces: Sequence[Tensor] = used.split([part.view.shape[dim] for part in parts], dim)
        return next(piece for part, piece in zip(parts, pieces) if part is operand)
    if used is not None and spreads_along_rows(logged) and operand is arguments[1 if logged.family == "addmm" else 0]:
        return used.any(-1, keepdim=True).expand(shape)
    if logged.family == "where":
        chosen = _values_of(reader, arguments[0])
        used = _both(used, chosen if operand is arguments[1] else ~chosen)
    elif logged.family == "masked_fill" and operand is arguments[0]:
        used = _both(used, ~_values_of(reader, arguments[1]))
    if used is None or not logged.call.plan.is_pointwise:
        return None
    return used.expand(logged.entry.view.shape).int().sum_to_size(shape) > 0


def spreads_along_rows(logged: LoggedValue) -> bool:
    """Whether each row of its result, along the last dimension, depends on just that row of its input."""
    if logged.call is None or logged.family in ("mm", "addmm", "linear"):
        return logged.call is not None
    arguments, shape = logged.call.arguments, logged.entry.view.shape
    if logged.family == "layer_norm":
        return len(arguments[1]) == 1
    return logged.family in ("softmax", "log_softmax") and arguments[1] in (-1, len(shape) - 1)


def _both(used: Tensor | None, chosen: Tensor) -> Tensor:
    return chosen if used is None else used & chosen


def _values_of(reader: LogReader, index: LoggedInput | None) -> Any:
    if index is None:
        return slice(None)
    tensor = reader.tensor_given_as(index)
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
