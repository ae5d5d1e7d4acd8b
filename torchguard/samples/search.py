"""From the failing tensor to the samples that are proven to hold its bad values."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping, Sequence

import torch

from ..runtime.internals.loaders import LoaderFacts
from . import experiments
from .alignment import arrangements
from .batches import Batch, Field
from .blame import Blame, Culprit, Doubt, by_row, lengths_by_mask, looks_like_padding, only_the_batch, samples_of
from .experiments import Observation
from .failing_tensor import EDGES, BadValues, FailingTensor, name_of
from .fields import FieldFinder, FieldMatch, rows_of
from .reloading import Loads, spread_over

_ROUNDS = 3  # a random crop or mask may hide the value
_MOST_REPLAYS = 4  # where no variable shows which batch is in use, and the host has not run ahead
_CONTROLS = 16
_LAST_START = 2  # positions count from 0, or from just past the padding's


def in_collation(bad: BadValues, facts: LoaderFacts, indices: Any, loads: Loads) -> Blame:
    return _by_loading(loads, facts, indices, experiments.HoldsTheValue(facts, None, bad))


def _by_loading(loads: Loads, facts: LoaderFacts, indices: Any, experiment: Any) -> Blame:
    samples, requests = samples_of(indices, facts)
    for _ in range(_ROUNDS):
        results = loads(facts, experiment, requests)
        if culprits := _culprits(samples, results):
            is_padding = looks_like_padding([culprit.observation.run_at_an_end for culprit in culprits])
            return Blame(None, doubt=Doubt.PADDING) if is_padding else Blame(None, culprits)
        if len(results) < len(requests) or any(isinstance(result, Exception) for result in results):
            return Blame(None)
    return Blame(None, doubt=Doubt.MADE_BY_COLLATE)


def _culprits(samples: Sequence[Any], results: Sequence[Any]) -> list[Culprit]:
    found = {index: result for index, result in zip(samples, results) if isinstance(result, Observation)}
    return [Culprit(index, observation) for index, observation in found.items()]


class SampleSearch:
    """`at_once` uses what was remembered. `by_loading` is for an error that has ended the program."""

    def __init__(
        self, failing: FailingTensor, batches: Sequence[Batch], in_use: Sequence[Batch], is_live: bool
    ) -> None:
        self._failing, self._batches, self._in_use, self._is_live = failing, batches, in_use, is_live
        self._finder = FieldFinder(failing, batches, in_use)
        self.suspects = list(in_use or batches[-_MOST_REPLAYS if is_live else 0 :])[::-1]
        self._saw_everything = True  # of the batches that were loaded again

    def at_once(self, fields_of: Callable[[Batch], Sequence[Field]]) -> Blame:
        """The program may catch the error, so older batches are left out unless its variables hold them."""
        recent = [*self._in_use, *self._batches[-2:]] if self._is_live else self._batches
        fields = {batch: fields_of(batch) for batch in dict.fromkeys(recent)}
        equal, match = self._equal_fields(fields)
        if match is not None:
            return self._trimmed(by_row(self._failing, match, fields[match.batch]) or Blame(match.batch, match=match))
        for batch in () if equal else filter(fields.__contains__, self.suspects):
            if batch.loader_pass.has_a_row_for_each and (blame := self._without_an_equal_field(batch, fields[batch])):
                return blame
        may_tell_more = equal or any(map(self._may_tell_more, self.suspects))
        return self._only_the_batch(Doubt.UNPROVEN if may_tell_more else Doubt.MADE_LATER)

    def _without_an_equal_field(self, batch: Batch, fields: Sequence[Field]) -> Blame | None:
        match = self._finder.made_for_it(batch, fields)
        blame = match and by_row(self._failing, match, fields)
        if blame is not None and blame.culprits:
            return self._trimmed(blame)
        return self._by_length(batch, lambda field: lengths_by_mask(batch, fields, field.shape))

    def by_loading(self, loads: Loads, facts_of: Callable[[Batch], LoaderFacts | None]) -> Blame | None:
        equal, match = self._equal_fields({batch: batch.fields for batch in self._batches})
        if match is None and equal:
            return None
        if match is not None and (blame := by_row(self._failing, match, match.batch.fields)):
            return self._trimmed(blame)
        batches = [match.batch] if match else list(filter(self._may_tell_more, self.suspects))
        loadable = {batch: facts for batch in batches if batch.indices is not None and (facts := facts_of(batch))}
        blame = self._by_experiment(loads, loadable, match) if loadable else None
        return blame and self._trimmed(blame)

    def _equal_fields(self, fields: Mapping[Batch, Sequence[Field]]) -> tuple[bool, FieldMatch | None]:
        """Whether there are any, and the one that the tensor came from."""
        equal = []
        for batch in sorted(fields, key=lambda batch: batch not in self._in_use[-1:]):
            for match in self._finder.equal_to_it(batch, fields[batch]):
                if match.is_same_memory and batch in self._in_use[-1:]:
                    return True, match
                equal.append(match)
        return bool(equal), self._finder.likeliest(sorted(equal, key=lambda each: self._batches.index(each.batch)))

    def _trimmed(self, found: Blame) -> Blame:
        if not self._failing.marks_whole_rows:
            return found
        whole = [
            culprit._replace(observation=Observation((), name=culprit.observation.name)) for culprit in found.culprits
        ]
        return found._replace(culprits=whole)

    def _only_the_batch(self, doubt: Doubt) -> Blame:
        blame = only_the_batch(self._batches, self._in_use)
        return blame if self._finder.doubted or not blame.is_sure_of_batch else blame._replace(doubt=doubt)

    def _may_tell_more(self, batch: Batch) -> bool:
        is_by_name = self._finder.made_for_it(batch, batch.fields) is not None
        is_doubted = batch in self._finder.doubted and not self._failing.may_be_a_count
        return is_by_name or is_doubted or self._needs_a_replay(batch) or self._sequences(batch) is not None

    def _needs_a_replay(self, batch: Batch) -> bool:
        count = self._failing.values.numel()
        return not batch.is_complete or any(
            self._failing.is_named_for_it(field.path) or any(arrangements(field.shape, count))
            for field in batch.fields
            if field.values is None
        )

    def _by_experiment(
        self, loads: Loads, loadable: dict[Batch, LoaderFacts], known: FieldMatch | None
    ) -> Blame | None:
        for batch, facts in loadable.items():
            match = known or self._match_in(loads, batch, facts)
            blame = match and self._confirmed(loads, match, facts)
            if blame is None or not blame.culprits:
                blame = self._by_length(batch, functools.partial(_lengths, loads, batch, facts)) or blame
            # A field that is only named or sized like the tensor says nothing unless a sample bears it out.
            if blame is not None and (blame.culprits or match is None or match.bad_positions is not None):
                return blame
        return self._only_the_batch(Doubt.MADE_LATER) if loads.seconds_left() and self._saw_everything else None

    def _match_in(self, loads: Loads, batch: Batch, facts: LoaderFacts) -> FieldMatch | None:
        finder = self._finder
        if batch in finder.doubted:
            finder.controls[batch] = _controls(loads, facts, batch)
            if match := finder.likeliest(list(finder.equal_to_it(batch, batch.fields))):
                return match
        if not self._needs_a_replay(batch):
            return finder.made_for_it(batch, batch.fields)
        request = list(batch.indices) if isinstance(batch.indices, tuple) else batch.indices
        replays = [fields for fields in loads(facts, experiments.Replay(facts), [request] * 2) if type(fields) is list]
        if not replays:
            self._saw_everything = False
            return None
        if match := finder.likeliest(list(finder.equal_to_it(batch, replays[0]))):
            return match
        is_random = len(replays) < 2 or not _are_equal(*replays)
        self._saw_everything &= not is_random
        field = finder.of_its_size(batch) if is_random else None
        return FieldMatch(batch, field, bad_positions=None) if field else finder.made_for_it(batch, replays[0])

    def _confirmed(self, loads: Loads, match: FieldMatch, facts: LoaderFacts) -> Blame:
        batch, field, failing = match.batch, match.field, self._failing
        indices = batch.indices
        if match.bad_positions is not None and (blame := by_row(failing, match, batch.fields)):
            return blame
        if failing.marked is not None:
            return Blame(batch, _with_equal_rows(loads, match, facts), match=match)
        has_rows = batch.loader_pass.has_a_row_for_each and facts.makes_batches and field.shape[:1] == (len(indices),)
        if has_rows and field.values is None:
            is_bad = failing.bad.found_in(failing.values) if failing.known is None else failing.known
            rows = is_bad.reshape(len(indices), -1).any(1).tolist()
            indices = tuple(index for index, is_bad_row in zip(indices, rows) if is_bad_row)
        if failing.usual_names is EDGES and field.values is not None:
            samples, requests = samples_of(indices, facts)
            if culprits := _culprits(samples, loads(facts, experiments.EdgeOutOfRange(facts, field.path), requests)):
                return Blame(batch, culprits, match=match)
        experiment = experiments.HoldsTheValue(facts, field.path, failing.bad)
        blame = _by_loading(loads, facts, indices, experiment)._replace(batch=batch, match=match)
        if not blame.culprits or field.values is None or not isinstance(indices, tuple):
            return blame
        # A dataset with state may give other data than it did for the batch.
        again = _by_loading(loads, facts, tuple(culprit.index for culprit in blame.culprits), experiment)
        is_too_many = sum(culprit.observation.bad_values for culprit in again.culprits) > self._count_bad(batch, field)
        return blame._replace(culprits=() if is_too_many else again.culprits)

    def _count_bad(self, batch: Batch, field: Field) -> int:
        """Also in the fields of the same name, since each sample may have its own."""
        alike = [other for other in batch.fields if name_of(other.path) == name_of(field.path)]
        counts = [self._failing.bad.found_in(each.values).sum() for each in alike if each.values is not None]
        assert field.values is not None
        return max(int(sum(counts)), int(self._failing.bad.found_in(field.values).sum()))

    def _sequences(self, batch: Batch) -> tuple[Field, int] | None:
        """For positions that count past their table: the field that is as long, and the length that fits."""
        failing = self._failing
        if not failing.may_be_positions or failing.known is not None or not failing.values.dim():
            return None
        length = failing.values.size(-1) if failing.values.size(-1) > 1 else failing.values.numel()
        rows = failing.values.reshape(-1, length)
        end, longest = experiments.first_position(failing.bad.out_of_range(rows).t())
        positions = rows[longest, : end + 1].tolist()
        fits = next((count for count in range(end) if positions[end - count] != positions[end - count - 1] + 1), end)
        least_rank = 1 + batch.loader_pass.settings.makes_batches
        fields = [field for field in batch.fields if length in field.shape[:2] and len(field.shape) >= least_rank]
        fields.sort(key=lambda field: (not failing.is_named_for_it(field.path), field.dtype.is_floating_point))
        return (fields[0], fits) if fields and fits and positions[end - fits] <= _LAST_START else None

    def _by_length(self, batch: Batch, measure: Callable[[Field], list[Culprit]]) -> Blame | None:
        if (found := self._sequences(batch)) is None:
            return None
        field, fits = found
        measured = measure(field)
        too_long = [culprit for culprit in measured if culprit.observation.length > fits]
        lengths = {culprit.observation.length for culprit in measured}
        if not too_long or max(lengths) > self._failing.values.numel():
            return None
        # One size for all is the model's or the data set's choice. A row of features is no sequence at all.
        if len(lengths) == 1 and (len(measured) > 1 or field.dtype.is_floating_point):
            return Blame(batch, doubt=Doubt.UNPROVEN if field.dtype.is_floating_point else Doubt.ALL_TOO_LONG)
        return Blame(batch, too_long)


def _lengths(loads: Loads, batch: Batch, facts: LoaderFacts, field: Field) -> list[Culprit]:
    samples, requests = samples_of(batch.indices, facts)
    return _culprits(samples, loads(facts, experiments.Length(facts, field.path), requests))


def _with_equal_rows(loads: Loads, match: FieldMatch, facts: LoaderFacts) -> list[Culprit]:
    """For each row in question, the one sample that begins as it does. A collate function may pad and sort."""
    batch, field = match.batch, match.field
    samples, requests = samples_of(batch.indices, facts)
    if field.values is None or field.shape[:1] != (len(samples),):
        return []
    alone = loads(facts, experiments.RowOfSample(facts, field.path), requests)
    if len(alone) < len(samples) or not all(isinstance(each, Observation) for each in alone):
        return []
    culprits = []
    for row in rows_of(match):
        equal = [
            each for each in _culprits(samples, alone) if experiments.begins(field.values[row], each.observation.row)
        ]
        if len(equal) != 1:
            return []
        culprits += equal
    return culprits


def _controls(loads: Loads, facts: LoaderFacts, batch: Batch) -> list[Field]:
    """The fields of other samples, from all over the dataset."""
    own = samples_of(batch.indices, facts)[0]
    others = [index for index in spread_over(facts.dataset, _CONTROLS) if index not in own]
    requests = [[index] if isinstance(batch.indices, tuple) else index for index in others]
    replays = loads(facts, experiments.Replay(facts), requests) if isinstance(own[0], int) else []
    return [field for fields in replays if type(fields) is list for field in fields]


def _are_equal(first: Sequence[Field], second: Sequence[Field]) -> bool:
    def bits(field: Field) -> Any:
        assert field.values is not None
        values = field.values.double()
        return values.masked_fill(values != values, 0)

    alike = [field[:2] for field in first] == [field[:2] for field in second]
    return alike and all(torch.equal(bits(one), bits(other)) for one, other in zip(first, second))
