"""Which batches the failing code is working on. A trainer fetches ahead, so that is often not the last one."""

from __future__ import annotations

import collections
from types import FrameType
from typing import Any, Iterable, NamedTuple, Sequence

from torch import Tensor

from ..introspect import objects
from ..runtime.tensors import holds_its_data
from .batches import FIRST_BYTES, LARGEST_COPY, Batch, Field, bytes_in, bytes_of, is_tagged, is_unchanged
from .passes import Pass

_LARGEST_SPAN = 8 * LARGEST_COPY
_LONGEST_LIST = 128
_MOST_OF_A_KIND = 16  # variables of one shape and dtype, each of which may have to be read from a GPU


class _Variable(NamedTuple):
    distance: int  # from the failure: frames count for more than containers
    tensor: Tensor
    values: Tensor | None  # on the host, if it is small


class _Presence(NamedTuple):
    """The greater, the surer it is that the batch is in use."""

    fields: int
    nearness: int
    same_memory: int


class Variables:
    """The tensors in the frames that may be fields of these batches. They are the program's, so keep this briefly."""

    def __init__(self, batches: Sequence[Batch], frames: Iterable[FrameType]) -> None:
        self._batches = batches
        self._by_kind: dict[Any, dict[Any, list[_Variable]]] = {}  # by shape and dtype, then by bytes or by address
        room = {(field.shape, field.dtype): _MOST_OF_A_KIND for batch in batches for field in batch.fields}
        seen = set()
        for depth, found in enumerate(objects.reach(frames, _may_hold_a_batch)):
            for _, tensor, _, within in found:
                if type(tensor) is Tensor and id(tensor) not in seen and not getattr(tensor, "is_nested", False):
                    seen.add(id(tensor))
                    if room.get(kind := (tensor.shape, tensor.dtype)) and holds_its_data(tensor):
                        room[kind] -= 1
                        self._add(kind, tensor, 10 * depth + within)

    def _add(self, kind: Any, tensor: Tensor, distance: int) -> None:
        values = _on_host(tensor.detach()) if bytes_in(tensor) <= LARGEST_COPY else None
        keys = [] if values is None else [bytes_of(values, FIRST_BYTES)]
        for key in [*keys, tensor.data_ptr()] if is_tagged(tensor) else keys:
            self._by_kind.setdefault(kind, {}).setdefault(key, []).append(_Variable(distance, tensor, values))

    def batches_in_use(self) -> list[Batch]:
        """Of each pass, those that the variables hold most of, and nearest. The likeliest comes last."""
        found: dict[Pass, list[tuple[_Presence, Batch]]] = collections.defaultdict(list)
        keys = {key for alike in self._by_kind.values() for key in alike}
        likely = {
            batch: [each for each in batch.fields if (each.start or each.address) in keys] for batch in self._batches
        }
        most: dict[Pass, int] = collections.defaultdict(int)
        for batch, fields in likely.items():
            most[batch.loader_pass] = max(most[batch.loader_pass], len(fields))
        for batch, fields in likely.items():
            is_a_candidate = len(fields) == most[batch.loader_pass]  # a mask may be the same in all
            held = [(field, holder) for field in fields if is_a_candidate and (holder := self._holder_of(field))]
            if held:
                nearness = -sum(holder.distance for _, holder in held)
                same_memory = sum(holder.tensor.data_ptr() == field.address for field, holder in held)
                found[batch.loader_pass].append((_Presence(len(held), nearness, same_memory), batch))
        in_use: list[tuple[float, Batch]] = []
        latest = {each.dataset_id: each for each in found}
        for loader_pass, candidates in found.items():
            if latest[loader_pass.dataset_id] is not loader_pass and loader_pass.iterator() is None:
                continue  # an earlier epoch had equal batches
            best = max(presence for presence, _ in candidates)
            tied = [batch for presence, batch in candidates if presence == best]
            if best.same_memory:  # an older one has been freed, and its memory used again
                tied = tied[-1:]
            in_use += [(best.nearness / best.fields, batch) for batch in tied]
        return [batch for _, batch in sorted(in_use, key=lambda pair: pair[0])]

    def fields_of(self, batch: Batch) -> list[Field]:
        """Also with the values of those that were too large to copy, where the program has left them as they came."""
        holders = ((field, self._holder_of(field) if field.values is None else None) for field in batch.fields)
        return [
            field._replace(values=holder.tensor.detach()) if holder and is_unchanged(field, holder.tensor) else field
            for field, holder in holders
        ]

    def _holder_of(self, field: Field) -> _Variable | None:
        """The nearest."""
        alike, ours = self._by_kind.get((field.shape, field.dtype)), field.values
        if not alike:
            return None
        for variable in alike.get(field.address if ours is None else field.start, ()):
            if ours is None or (variable.values is not None and bytes_of(ours) == bytes_of(variable.values)):
                return variable
        return None


def _may_hold_a_batch(found: objects.Found) -> bool:
    is_a_dataset = type(found.value) is list and len(found.value) > _LONGEST_LIST
    return not is_a_dataset and objects.is_a_container(found)


def _on_host(tensor: Tensor) -> Tensor | None:
    """It comes with its gaps, since closing them would take memory on a GPU that may have none left."""
    if tensor.is_contiguous() or tensor.device.type == "cpu":
        return tensor.cpu().contiguous()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    if span * tensor.element_size() > _LARGEST_SPAN:
        return None
    return tensor.as_strided([span], [1]).cpu().as_strided(tensor.shape, tensor.stride()).contiguous()
