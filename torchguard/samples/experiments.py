"""What is asked of a sample that is loaded again alone. Each is a collate function, so that it runs in the worker."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..introspect import randomness
from ..introspect.objects import Path
from ..runtime.internals.loaders import LoaderFacts
from ..runtime.tensors import Shape, unravel
from ..state.internal_errors import unless_it_fails
from .batches import Field
from .collators import Collator, filled_in
from .failing_tensor import BadValues, name_of
from .parts import Part, copy_of, fields_of, overwritten, own_name, parts_of, replaced

_MOST_PARTS_TO_MEND = 16


class Observation(NamedTuple):
    """A place in a sample."""

    path: Path
    position: Shape = ()
    name: tuple[str, Any] | None = None  # the sample's own
    length: int = 0
    bad_values: int = 0  # how many it puts into the field
    run_at_an_end: int = 0  # their number, if they are all there, as padding is
    in_batch: bool = False  # the path and the position are those in the batch, since the sample's are not known
    row: Tensor | None = None  # what it puts into the field
    shape: Shape = ()  # of the field, in a batch of this sample alone


def first_position(marked: Tensor) -> Shape:
    return unravel(int(torch.nonzero(marked.reshape(-1), as_tuple=True)[0][0]), marked.shape)


def end_run(marked: Tensor) -> int:
    flat, count = marked.reshape(-1), int(marked.sum())
    is_a_sequence = len(flat) == max(marked.shape, default=0) > count > 0
    return count if is_a_sequence and (flat[:count].all() or flat[-count:].all()) else 0


class Replay:
    """A whole batch, with all its fields."""

    def __init__(self, facts: LoaderFacts) -> None:
        self._collate = facts.collate

    def __call__(self, fetched: Any) -> list[Field]:
        return fields_of(self._collate(copy_of(fetched)))


class _OfOneSample:
    def __init__(self, facts: LoaderFacts, path: Path | None) -> None:
        self._collate, self._makes_batches, self._path = facts.collate, facts.makes_batches, path

    def __call__(self, fetched: Any) -> Observation | None:
        is_listed = self._makes_batches and isinstance(fetched, list)
        if is_listed and len(fetched) != 1:
            return None  # the dataset has dropped it, or has added others
        self._is_listed, sample = is_listed, fetched[0] if is_listed else fetched
        observation = self.examine(sample)
        return observation and observation._replace(name=own_name(sample))

    def examine(self, sample: Any) -> Observation | None:
        raise NotImplementedError

    def collated(self, sample: Any) -> Any:
        return self._collate([copy_of(sample)] if self._is_listed else copy_of(sample))

    def field(self, sample: Any) -> Tensor | None:
        """In a batch of this sample alone, where a tensor that was its own in a list is now the first."""
        fields, path = {part.path: part.values for part in parts_of(self.collated(sample))}, self._path or ()
        renumbered = [(*path[:at], 0, *path[at + 1 :]) for at, key in enumerate(path) if isinstance(key, int)]
        return next((fields[each] for each in (path, *renumbered) if each in fields), None)


class RowOfSample(_OfOneSample):
    def examine(self, sample: Any) -> Observation | None:
        field = self.field(sample)
        if field is None or field.shape[:1] != (1,):
            return None
        return Observation(self._path or (), row=torch.empty(field.shape[1:], dtype=field.dtype).copy_(field[0]))


def begins(row: Tensor, start: Tensor | None) -> bool:
    """Whether the row is `start`, with padding after it at most."""
    if start is None or start.dim() != row.dim() or any(own > size for own, size in zip(start.shape, row.shape)):
        return False
    corner, start = row[tuple(slice(size) for size in start.shape)].double(), start.double()
    return bool(start.numel() and ((corner == start) | ((corner != corner) & (start != start))).all())


class HoldsTheValue(_OfOneSample):
    """The sample has to hold a bad value, and mending that in a copy has to take it out of the collated field.

    That clears a sample whose padding was the fault, or whose id only happens to equal the value. With no path, the
    collate function itself was refused, and mending the copy has to end that.
    """

    def __init__(self, facts: LoaderFacts, path: Path | None, bad: BadValues) -> None:
        super().__init__(facts, path)
        self._bad = bad

    def examine(self, sample: Any) -> Observation | None:
        marked = ((part, self._bad.found_in(part.values)) for part in parts_of(sample))
        holders = [(part, where) for part, where in marked if where.any()]
        if not holders:
            return None
        with randomness.preserved():  # a collate function that masks at random has to mask the same places each time
            before = self._count_bad(sample)
        holders.sort(key=lambda holder: name_of(holder[0].path) != name_of(self._path or ()))
        for part, where in holders[:_MOST_PARTS_TO_MEND] if before else ():
            after = unless_it_fails(lambda: self._count_once_mended(sample, part, where))  # noqa: B023
            if not isinstance(after, Exception) and after < before:
                count = min(before - after, int(where.sum()))  # a collate function may repeat a sample that is alone
                return Observation(part.path, first_position(where), bad_values=count, run_at_an_end=end_run(where))
        return None

    def _count_once_mended(self, sample: Any, part: Part, where: Tensor) -> int:
        with randomness.preserved():
            return self._count_bad(replaced(sample, part.path, overwritten(part, where, self._bad.valid_one)))

    def _count_bad(self, sample: Any) -> int:
        if self._path is not None:
            field = self.field(sample)
            return 0 if field is None else int(self._bad.found_in(field).sum())
        try:
            self.collated(sample)
        except InvalidInputError as refusal:
            return refusal.count or 1
        return 0


class GetsPadded(_OfOneSample):
    """Whether the bad values are padding: by the sample's own mask, or since the collate function adds them."""

    def __init__(self, facts: LoaderFacts, bad: BadValues) -> None:
        super().__init__(facts, None)
        self._bad = bad

    def examine(self, sample: Any) -> Observation | None:
        own = (part.values for part in parts_of(sample) if part.values.numel() > 1)
        if any(self._bad.found_in(values).any() for values in own):
            return self._masked_out(list(parts_of(self.collated(sample))))
        padded = (part for part in parts_of(self.collated(sample)) if end_run(self._bad.found_in(part.values)))
        return next((Observation(part.path) for part in padded), None)

    def _masked_out(self, parts: list[Part]) -> Observation | None:
        holders = [part for part in parts if part.values.numel() > 1 and self._bad.found_in(part.values).any()]
        for path, _, values in holders:
            beside = {name_of(other.path): other.values for other in parts if other.values.shape == values.shape}
            padding = filled_in(Collator(), name_of(path), values, beside)
            if padding is None or (self._bad.found_in(values) & ~padding).any():
                return None
        return Observation(holders[0].path) if holders else None


class Length(_OfOneSample):
    """Of its own sequence if it has one, since a collate function may pad even a single sample."""

    def examine(self, sample: Any) -> Observation | None:
        name = name_of(self._path or ())
        own = [part for part in parts_of(sample) if name_of(part.path) == name and part.values.dim()]
        if len(own) == 1:
            return Observation(own[0].path, length=max(own[0].values.shape[:2]))
        field = self.field(sample)
        return None if field is None else Observation((), length=max(field.shape[:2], default=0))


class Extent(_OfOneSample):
    def examine(self, sample: Any) -> Observation | None:
        field = self.field(sample)
        return None if field is None else Observation(self._path or (), shape=tuple(field.shape))


class EdgeOutOfRange(_OfOneSample):
    """One that lies past the graph's own nodes. A batch renumbers them, so its value there is another."""

    def examine(self, sample: Any) -> Observation | None:
        edges, nodes = self.field(sample), getattr(sample, "num_nodes", None)
        if edges is None or not isinstance(nodes, int):
            return None
        is_outside = (edges < 0) | (edges >= nodes)
        return Observation(self._path or (), first_position(is_outside)) if is_outside.any() else None
