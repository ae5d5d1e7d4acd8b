"""Which batches the failing code is working on. A trainer fetches ahead, so that is often not the last one."""

from __future__ import annotations

import collections
from types import FrameType
from typing import Any, Callable, Iterable, NamedTuple, Sequence

from torch import Tensor

from ..introspect import objects, source
from ..introspect.source import Place
from ..runtime.tensors import holds_its_data
from .batches import FIRST_BYTES, LARGEST_COPY, Batch, Field, bytes_in, bytes_of, is_tagged, is_unchanged
from .failing_tensor import name_of
from .passes import Pass

_LARGEST_SPAN = 8 * LARGEST_COPY
_LONGEST_LIST = 128
_MOST_OF_A_KIND = 16  # variables of one shape and dtype, each of which may have to be read from a GPU


class _Variable(NamedTuple):
    distance: int  # from the failure: frames count for more than containers
    tensor: Tensor
    values: Tensor | None  # on the host, if it is small
    name: str | None


class _Presence(NamedTuple):
    """The greater, the surer it is that the batch is in use."""

    fields: int
    nearness: int
    same_memory: int


class Variables:
    """The tensors in the frames that may be fields of these batches. They are the program's, so keep this briefly."""

    def __init__(
        self,
        batches: Sequence[Batch],
        frames: Iterable[FrameType],
        starts: Callable[[FrameType], list[objects.Found]] = objects.variables_in,
    ) -> None:
        self._batches = batches
        self._by_kind: dict[Any, dict[Any, list[_Variable]]] = {}  # by shape and dtype, then by bytes or by address
        room = {(field.shape, field.dtype): _MOST_OF_A_KIND for batch in batches for field in batch.fields}
        seen = set()
        for depth, found in enumerate(objects.reach(frames, _may_hold_a_batch, starts)):
            for path, tensor, _, within in found:
                if type(tensor) is Tensor and id(tensor) not in seen and not getattr(tensor, "is_nested", False):
                    seen.add(id(tensor))
                    if room.get(kind := (tensor.shape, tensor.dtype)) and holds_its_data(tensor):
                        room[kind] -= 1
                        self._add(kind, tensor, 10 * depth + within, name_of(path))

    def _add(self, kind: Any, tensor: Tensor, distance: int, name: str | None) -> None:
        values = _on_host(tensor.detach()) if bytes_in(tensor) <= LARGEST_COPY else None
        keys: list[Any] = [] if values is None else [bytes_of(values, FIRST_BYTES)]
        if is_tagged(tensor):
            keys.append(tensor.data_ptr())
        elif values is None and tensor.is_cuda:
            keys += self._addresses_if_one_batch_has(kind)
        for key in keys:
            self._by_kind.setdefault(kind, {}).setdefault(key, []).append(_Variable(distance, tensor, values, name))

    def _addresses_if_one_batch_has(self, kind: Any) -> list[int]:
        """Of a large field that has been moved to the GPU, only the shape and the dtype are left to go by."""
        alike = [[each.address for each in batch.fields if (each.shape, each.dtype) == kind] for batch in self._batches]
        return max(alike, key=len) if len(alike) > 1 and sum(map(bool, alike)) == 1 else []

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
                tied = list({tuple(field.address for field in batch.fields): batch for batch in tied}.values())
            in_use += [(best.nearness / best.fields, batch) for batch in tied]
        return [batch for _, batch in sorted(in_use, key=lambda pair: pair[0])]

    def fields_of(self, batch: Batch) -> list[Field]:
        """Also with the values of those that were too large to copy, where the program has left them as they came."""
        holders = ((field, self._holder_of(field) if field.values is None else None) for field in batch.fields)
        return [
            field._replace(values=holder.tensor.detach()) if holder and _is_the_original(field, holder) else field
            for field, holder in holders
        ]

    def with_masks(self, batch: Batch) -> list[Field]:
        """Also with the values of an attention mask that was too large to copy."""
        fields = self.fields_of(batch)
        for at, field in enumerate(fields):
            if field.values is None and name_of(field.path) == "attention_mask":
                alike = self._by_kind.get((field.shape, field.dtype), {}).get(field.address, ())
                mask = next((each.tensor for each in alike if each.name == "attention_mask"), None)
                fields[at] = field._replace(values=None if mask is None else _on_host(mask))
        return fields

    def _holder_of(self, field: Field) -> _Variable | None:
        """The nearest."""
        alike, ours = self._by_kind.get((field.shape, field.dtype)), field.values
        if not alike:
            return None
        for variable in alike.get(field.address if ours is None else field.start, ()):
            if ours is None or (variable.values is not None and bytes_of(ours) == bytes_of(variable.values)):
                return variable
        return None


def still_in_use(used: Sequence[Batch], batches: Sequence[Batch], places: Iterable[Place]) -> list[Batch]:
    """A loop that has finished leaves its last batch in its variables. That counts only if the code is using it."""
    if not any(batch.loader_pass.may_have_ended for batch in used):
        return list(used)
    near = at_work(batches, places)
    return [*(batch for batch in used if not batch.loader_pass.may_have_ended and batch not in near), *near]


def at_work(batches: Sequence[Batch], places: Iterable[Place], with_loops: bool = True) -> list[Batch]:
    """Those in the arguments and on the lines of the running functions, and in the variables of their loops."""
    by_frame = {place.frame: place for place in places}

    def starts(frame: FrameType) -> list[objects.Found]:
        names = source.names_at_work(by_frame[frame], with_loops)
        return [found for found in objects.variables_in(frame) if found.path[0] in names]

    return Variables(batches, by_frame, starts).batches_in_use()


def _is_the_original(field: Field, holder: _Variable) -> bool:
    return holder.tensor.data_ptr() == field.address and is_unchanged(field, holder.tensor)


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
