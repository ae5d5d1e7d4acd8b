"""Whether the failing tensor is a field of a batch, position by position."""

from __future__ import annotations

import functools
import itertools
from typing import Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from ..runtime.tensors import widened
from .failing_tensor import FailingTensor

Arrange = Callable[[Tensor], Tensor]

_MOST_SLICES = 64  # along one dimension, as a recommender has one for each table


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


class Arrangement(NamedTuple):
    """Arranged in these ways and flattened, the two are equal."""

    of_field: Arrange
    of_failing: Arrange = _as_it_is


class Alignment(NamedTuple):
    bad_positions: Tensor  # in the flattened field
    evidence: int  # how many positions were compared


def align(failing: FailingTensor, field: Tensor, masks: Sequence[Tensor] = ()) -> Alignment | None:
    """`masks` are the batch's other fields, by which the program may have selected from this one."""
    data = widened(field.to(failing.values.dtype))
    first = failing.first_bad
    may_hold_it = (data == first[1]).any() if first else failing.marked is not None or failing.bad.is_violated_by(data)
    if not may_hold_it:
        return None
    selections = _selections(failing, data, masks) if failing.known is None else ()
    for arrangement in itertools.chain(arrangements(field.shape, failing.values.numel()), selections):
        arranged = arrangement.of_field(data).reshape(-1)
        if first is not None and arrangement.of_failing is _as_it_is and arranged[first[0]].item() != first[1]:
            continue
        values = widened(arrangement.of_failing(failing.values).reshape(-1))
        is_compared = torch.ones_like(values, dtype=torch.bool)
        if failing.known is not None:
            is_compared = arrangement.of_failing(failing.known).reshape(-1)
        elif failing.bad.ignore is not None:
            is_compared = values != failing.bad.ignore  # a model may mask a label
        if not (_agree(values, arranged) | ~is_compared).all():
            continue
        marked = failing.bad.out_of_range(values) if failing.marked is None else arrangement.of_failing(failing.marked)
        is_bad = marked.reshape(-1) & is_compared
        if is_bad.any():
            positions = arrangement.of_field(torch.arange(field.numel()).view(field.shape)).reshape(-1)
            return Alignment(positions[is_bad].unique(), int(is_compared.sum()))
    return None


def _agree(values: Tensor, data: Tensor) -> Tensor:
    if values.is_floating_point():
        return (values == data) | ((values != values) & (data != data))
    return (values == data) | ((values == 0) & (data < 0))  # a masked label may be clamped to 0


def arrangements(shape: torch.Size, count: int) -> Iterator[Arrangement]:
    """The ways in which `count` values may have been taken from a field of this shape, whatever it holds."""
    total = shape.numel()
    if not total:
        return
    yield from _in_order(shape, count, _as_it_is)
    for swapped in {(0, 1), (len(shape) - 2, len(shape) - 1)} if len(shape) > 1 else ():
        turn = functools.partial(torch.transpose, dim0=swapped[0], dim1=swapped[1])
        yield from _in_order(turn(torch.empty(()).expand(shape)).shape, count, turn)
    for dim, size in enumerate(shape):
        if 1 < size <= _MOST_SLICES and total == count * size:
            yield from (Arrangement(functools.partial(torch.select, dim=dim, index=index)) for index in range(size))
    times, rest = divmod(count, total)
    if times > 1 and not rest:
        yield Arrangement(lambda field: field.reshape(-1).repeat(times))
        yield Arrangement(lambda field: field.reshape(-1, 1).expand(-1, times))


def _in_order(shape: torch.Size, count: int, turn: Arrange) -> Iterator[Arrangement]:
    """Whole, or shifted by one position as the labels of a language model are."""
    total = shape.numel()
    if count == total:
        yield Arrangement(turn)
    for dim, size in enumerate(shape):
        for start in (1, 0) if size > 1 else ():
            cut = functools.partial(_without_an_end, shape, dim, start, turn)
            if count == total // size * (size - 1):
                yield Arrangement(cut)
            elif count == total:  # padded again at the other end
                yield Arrangement(cut, functools.partial(_without_an_end, shape, dim, 1 - start, _as_it_is))


def _without_an_end(shape: torch.Size, dim: int, start: int, turn: Arrange, tensor: Tensor) -> Tensor:
    return turn(tensor).reshape(shape).narrow(dim, start, shape[dim] - 1)


def _selections(failing: FailingTensor, data: Tensor, others: Sequence[Tensor]) -> Iterator[Arrangement]:
    """As in `labels[labels != -100]` and `labels[mask]`, also after a shift."""
    count = failing.values.numel()
    if failing.values.is_floating_point() or not 0 < count < data.numel():
        return
    absent = set(data.unique().tolist()) - set(failing.values.unique().tolist())
    left_out = absent if len(absent) == 1 else absent & {-100, -1, 0, 255}
    masks = [data != value for value in left_out] + [other != 0 for other in others if other.shape == data.shape]
    for mask in masks:
        shifted = mask.clone()
        shifted[..., 0] = False
        for kept in (mask, shifted):
            if int(kept.sum()) == count:
                yield Arrangement(functools.partial(torch.masked_select, mask=kept))
