"""Which batches the failing code is working on. A trainer fetches ahead, so that is often not the last one."""

from __future__ import annotations

import collections
from types import FrameType
from typing import Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from ...runtime import stack, tags
from ...runtime.batches import contents_of
from ...runtime.tensors import holds_its_data
from .memory import LARGEST_COPY, TAG, Batch, Field
from .passes import Pass

_MOST_TENSORS = 1000
_LARGEST_SPAN = 8 * LARGEST_COPY


class _Variable(NamedTuple):
    distance: int  # from the failure: frames count for more than containers
    address: int
    values: Tensor | None
    is_tagged: bool  # as the tensors of a batch are that were not copied


class _Presence(NamedTuple):
    """The greater, the surer it is that the batch is in use."""

    fields: int
    nearness: int
    same_memory: int


def batches_in_use(batches: Sequence[Batch], frames: Iterable[FrameType]) -> list[Batch]:
    """Of each pass, those that the frames' variables hold most of, and nearest. The likeliest comes last."""
    variables = _variables(frames, {field.shape for batch in batches for field in batch.fields})
    found: dict[Pass, list[tuple[_Presence, Batch]]] = collections.defaultdict(list)
    for batch in batches:
        presence = _presence(batch, variables)
        if presence.fields:
            found[batch.loader_pass].append((presence, batch))
    in_use: list[tuple[float, Batch]] = []
    for candidates in found.values():
        best = max(presence for presence, _ in candidates)
        tied = [batch for presence, batch in candidates if presence == best]
        if best.same_memory:  # an older one has been freed, and its memory used again
            tied = tied[-1:]
        in_use += [(best.nearness / best.fields, batch) for batch in tied]
    return [batch for _, batch in sorted(in_use, key=lambda pair: pair[0])]


def _presence(batch: Batch, variables: dict[torch.Size, list[_Variable]]) -> _Presence:
    fields = nearness = same_memory = 0
    for field in batch.fields:
        holders = [variable for variable in variables.get(field.shape, ()) if _holds(variable, field)]
        if holders:
            nearest = min(holders, key=lambda variable: variable.distance)
            fields, nearness = fields + 1, nearness - nearest.distance
            same_memory += nearest.address == field.address
    return _Presence(fields, nearness, same_memory)


def _holds(variable: _Variable, field: Field) -> bool:
    ours, theirs = field.values, variable.values
    if ours is None or theirs is None or ours.dtype != theirs.dtype:
        return ours is None and variable.is_tagged and variable.address == field.address
    return bool(((ours == theirs) | ((ours != ours) & (theirs != theirs))).all())


def _variables(frames: Iterable[FrameType], shapes: set[torch.Size]) -> dict[torch.Size, list[_Variable]]:
    nearest: dict[int, tuple[int, Tensor]] = {}
    for distance, tensor in _tensors_in(frames):
        if holds_its_data(tensor) and tensor.shape in shapes and len(nearest) < _MOST_TENSORS:
            nearest[id(tensor)] = min(distance, nearest.get(id(tensor), (distance,))[0]), tensor
    by_shape = collections.defaultdict(list)
    for distance, tensor in nearest.values():
        is_small = tensor.numel() * tensor.element_size() <= LARGEST_COPY
        values = (
            _on_host(tensor.detach()) if is_small and tensor.element_size() != 2 else None
        )  # old torch lacks half's ==
        is_tagged = tags.CAN_TAG and hasattr(tensor.untyped_storage(), TAG)
        by_shape[tensor.shape].append(_Variable(distance, tensor.data_ptr(), values, is_tagged))
    return by_shape


def _on_host(tensor: Tensor) -> Tensor | None:
    """With its gaps, since closing them would take memory on a GPU that may have none left."""
    if tensor.is_contiguous() or tensor.device.type == "cpu":
        return tensor.cpu()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    if span * tensor.element_size() > _LARGEST_SPAN:
        return None
    return tensor.as_strided([span], [1]).cpu().as_strided(tensor.shape, tensor.stride())


def _tensors_in(frames: Iterable[FrameType]) -> Iterator[tuple[int, Tensor]]:
    programs = (frame for frame in frames if not stack.is_plumbing(frame.f_code.co_filename))
    for depth, frame in enumerate(programs):
        for name, value in list(frame.f_locals.items()):
            if not (isinstance(name, str) and name.startswith("__")):
                yield from ((10 * depth + len(path), tensor) for path, tensor in contents_of(value).tensors)
