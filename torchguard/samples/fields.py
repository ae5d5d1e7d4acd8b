"""Which field of which batch the failing tensor came from."""

from __future__ import annotations

import collections
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from .alignment import Alignment, align
from .batches import Batch, Field
from .failing_tensor import EDGES, LABELS, FailingTensor, name_of

# Counts of equal positions. A few agree by chance, in two fields of small numbers.
_NO_CHANCE = 32
_LITTLE_CHANCE_IN_ANY_BATCH = 8
_LITTLE_CHANCE = 4
_MOST_OTHER_STRAYS = 1
_LARGE = 1024  # elements. In so many, a bad value in the very same place is hardly chance


class FieldMatch(NamedTuple):
    batch: Batch
    field: Field
    bad_positions: Tensor | None  # in the flattened field. None where only loading the samples again can tell
    is_same_memory: bool = False


class FieldFinder:
    def __init__(self, failing: FailingTensor, batches: Sequence[Batch], in_use: Sequence[Batch]) -> None:
        self._failing, self._batches = failing, batches
        self._current = in_use or batches[-2:]
        self.doubted: set[Batch] = set()  # those with a field that is equal, but perhaps only by chance
        self.controls: dict[Batch, list[Field]] = {}  # of other samples, which show what the fields usually hold

    def equal_to_it(self, batch: Batch, fields: Sequence[Field]) -> Iterator[FieldMatch]:
        """`fields` are the batch's, as remembered or as loaded again."""
        masks = [field.values for field in fields if field.values is not None and not field.dtype.is_floating_point]
        for field in (*fields, *_joined(batch, fields)):
            is_a_mask = field.dtype == torch.bool and not self._failing.marks_whole_rows
            if field.values is None or field.dtype.is_complex or is_a_mask:
                continue
            alignment = align(self._failing, field.values, masks)
            if alignment is None:
                continue
            is_at_its_address = 0 < field.address <= self._failing.address < field.address + field.size
            is_same_memory = is_at_its_address and batch in self._current  # an older one's may have been used again
            if is_same_memory or self._is_no_chance(batch, field, fields, alignment):
                yield FieldMatch(batch, field, alignment.bad_positions, is_same_memory)
            elif batch in self._current:
                self.doubted.add(batch)

    def _is_no_chance(self, batch: Batch, field: Field, fields: Sequence[Field], alignment: Alignment) -> bool:
        failing, evidence = self._failing, alignment.evidence
        is_named, is_current = failing.is_named_for_it(field.path), batch in self._current
        if failing.may_be_a_count:  # a model counts just as a field of row numbers does
            return is_named
        if evidence >= _NO_CHANCE or (evidence >= _LITTLE_CHANCE and failing.values.is_floating_point()):
            return True
        if is_named:
            return is_current or not self._has_passed_before(batch, field)
        if failing.values.numel() >= _LARGE:
            evidence = _LITTLE_CHANCE_IN_ANY_BATCH
        if not (is_current or evidence >= _LITTLE_CHANCE_IN_ANY_BATCH) or self._has_passed_before(batch, field):
            return False
        others = [other for other in fields if other is not field and self._could_be_it(other)]
        if any(failing.is_named_for_it(other.path) for other in others):
            return False
        # A field that is always in range may be what the program meant, and a bug may have moved it just past the end.
        rivals = (other for other in others if self._is_offset(other) and not self._has_been_out_of_range(batch, other))
        is_far_out = batch in self.controls and failing.bad.high + 1 not in (failing.bad.only or ())
        if not is_far_out and any(rivals):
            return False
        if evidence >= _LITTLE_CHANCE:
            return True
        if 2 * failing.values.numel() < field.shape.numel():  # of many short slices, one is bound to fit
            return False
        is_only_one = not others and name_of(field.path) is None
        record = (*self._passed_values(batch, field), *self._control_values(batch, field))
        clean_record = sum(values.numel() for values in record)
        return is_only_one or clean_record >= (_LITTLE_CHANCE_IN_ANY_BATCH if batch in self.controls else _NO_CHANCE)

    def _could_be_it(self, field: Field) -> bool:
        values = self._failing.values
        return field.shape.numel() == values.numel() and field.dtype.is_floating_point == values.is_floating_point()

    def _is_offset(self, field: Field) -> bool:
        """Whether the failing tensor may just as well be this field plus a number."""
        if field.values is None or self._failing.known is not None:
            return True
        differences = self._failing.values.reshape(-1).double() - field.values.reshape(-1).double()
        return bool(differences.min() == differences.max() != 0)

    def _has_passed_before(self, batch: Batch, field: Field) -> bool:
        """Whether the field has held such values in a batch that was not refused, and so is not what the op gets."""
        bad, controls = self._failing.bad, self._control_values(batch, field)
        # The controls have not been through the op, so one of them may be a stray with another value.
        is_usual = sum(bool(bad.out_of_range(values).any()) for values in controls) > _MOST_OTHER_STRAYS
        if is_usual or any(bad.found_in(values).any() for values in controls):
            return True
        return any(bad.is_violated_by(values) for values in self._passed_values(batch, field))

    def _has_been_out_of_range(self, batch: Batch, field: Field) -> bool:
        is_now = field.values is not None and bool(self._failing.bad.out_of_range(field.values).any())
        return is_now or self._has_passed_before(batch, field)

    def _passed_values(self, batch: Batch, field: Field) -> list[Tensor]:
        """Joined, so that a question about them is one op."""
        loader_pass = batch.loader_pass
        before = (each for each in self._batches if each.loader_pass is loader_pass and each.number < batch.number)
        alike = (other for each in before if each.number not in loader_pass.refused for other in each.fields)
        copies = [other.values for other in alike if other.path == field.path and other.values is not None]
        is_even = len({(values.shape[1:], values.dtype) for values in copies}) == 1 and all(map(Tensor.dim, copies))
        return [torch.cat(copies)] if is_even else copies

    def _control_values(self, batch: Batch, field: Field) -> list[Tensor]:
        same = (other for other in self.controls.get(batch, ()) if other.path == field.path)
        return [other.values for other in same if other.values is not None]

    def made_for_it(self, batch: Batch, fields: Sequence[Field]) -> FieldMatch | None:
        """The batch's labels or edges, for a tensor in which a detector or a graph layer has rearranged them."""
        failing = self._failing
        has_a_role = failing.usual_names in (LABELS, EDGES) and not failing.values.is_floating_point()
        if not has_a_role or failing.marked is not None or batch not in self._current:
            return None
        joined = list(_joined(batch, fields))
        single = [field for field in fields if name_of(field.path) not in {name_of(each.path) for each in joined}]
        integers = [field for field in (*joined, *single) if not field.dtype.is_floating_point]
        named = [field for field in integers if failing.is_named_for_it(field.path)]
        candidates = named or [field for field in joined if len(integers) == 1 and name_of(field.path) is None]
        fitting = [field for field in candidates if not self._is_ruled_out(batch, field)]
        return FieldMatch(batch, fitting[0], bad_positions=None) if len(fitting) == 1 else None

    def _is_ruled_out(self, batch: Batch, field: Field) -> bool:
        failing = self._failing
        if field.values is None or failing.known is not None or self._has_passed_before(batch, field):
            return True
        data, values = field.values.long().reshape(-1), failing.values.reshape(-1)
        present = set(data.unique().tolist())
        if not present >= (failing.bad.only or set()):
            return True
        if failing.usual_names is EDGES:
            return False
        if len(data) == len(values):
            return not torch.equal(data.sort()[0], values.sort()[0])
        if batch.loader_pass.is_torchs_collate:
            rest = iter(data.tolist())
            return not all(value in rest for value in values.tolist())
        backgrounds = {0, failing.bad.high, failing.bad.ignore}
        return not set(values.unique().tolist()) <= present | backgrounds

    def of_its_size(self, batch: Batch) -> Field | None:
        """The one field, of those that were not copied, that is as large as the failing tensor."""
        count = self._failing.values.numel()
        large = [field for field in batch.fields if field.values is None and field.shape.numel() == count]
        named = [field for field in large if self._failing.is_named_for_it(field.path)]
        fitting = named or [field for field in large if self._could_be_it(field)]
        return fitting[0] if len(fitting) == 1 else None

    def likeliest(self, matches: Sequence[FieldMatch]) -> FieldMatch | None:
        """None if the tensor could as well have come from other samples."""
        matches = [match for match in matches if match.is_same_memory][-1:] or matches
        matches = [match for match in matches if match.batch in self._current] or matches
        matches = [match for match in matches if self._failing.is_named_for_it(match.field.path)] or matches
        if not matches:
            return None
        latest = max(matches, key=lambda match: self._batches.index(match.batch)).batch.loader_pass
        rivals = [match.batch.loader_pass for match in matches if match.batch.loader_pass is not latest]
        if any(rival.dataset_id != latest.dataset_id and rival.iterator() is not None for rival in rivals):
            return None
        matches = [match for match in matches if match.batch.loader_pass is latest]
        # Of equal batches, the first would have failed first.
        first = min(matches, key=lambda match: (match.batch.number in latest.refused, match.batch.number))
        readings = {tuple(rows_of(match)) for match in matches if match.batch is first.batch}
        return first if len(readings) == 1 or latest.collator is None else None


def rows_of(match: FieldMatch) -> list[int]:
    """Along the field's first dimension."""
    if match.bad_positions is None:
        return []
    row_length = match.field.shape[1:].numel()
    return sorted({position // row_length for position in match.bad_positions.tolist()})


def _joined(batch: Batch, fields: Sequence[Field]) -> Iterator[Field]:
    """The tensors that the samples each have for themselves, as a detector's do, one after the other."""
    if batch.loader_pass.collator is not None:
        return
    groups = collections.defaultdict(list)
    for field in fields:
        if field.values is not None and not field.dtype.is_floating_point:
            groups[tuple(key for key in field.path if not isinstance(key, int))].append((field, field.values))
    for names, group in groups.items():
        if len(group) > 1 and (names or (isinstance(batch.indices, tuple) and len(group) == len(batch.indices))):
            values = torch.cat([values.long().reshape(-1) for _, values in group])
            yield Field(group[0][0].path, values.shape, values.dtype, values)
