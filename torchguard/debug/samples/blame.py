"""From the failing tensor to the samples that are proven to hold its bad values."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple, Sequence

import torch

from ...runtime.internals.loaders import LoaderFacts
from ...runtime.tensors import unravel
from . import experiments
from .alignment import layouts
from .experiments import Sighting
from .failure import EDGES, Failure, name_of
from .fields import FieldFinder, Source, rows_of
from .memory import Batch, Field
from .reloading import Loads, in_bounded_time, spread_over

_ROUNDS = 3  # a random crop or mask may hide the value
_MOST_REPLAYS = 4  # where no variable shows which batch is in use, and the host has not run ahead
_CONTROLS = 16
_LAST_START = 2  # positions count from 0, or from just past the padding's


class Doubt(enum.Enum):
    """Why no sample is named."""

    MADE_LATER = "No field of it equals these values, so they were made or rearranged after it was loaded."
    MADE_BY_COLLATE = (
        "None of its samples shows the value when loaded again alone, so the collate function or a random transform "
        "put it there."
    )
    PADDING = "The value fills the end of several samples, as padding does."
    UNPROVEN = "There is no proof that any one of its samples holds the value."
    ALL_TOO_LONG = "All its samples are equally long."
    NO_INDICES = ""


class Culprit(NamedTuple):
    index: Any  # as the sampler gave it
    sighting: Sighting


class Blame(NamedTuple):
    batch: Batch | None  # None while it is being collated
    culprits: Sequence[Culprit] = ()
    doubt: Doubt = Doubt.UNPROVEN
    source: Source | None = None
    is_sure_of_batch: bool = True


def samples_of(indices: Any, facts: LoaderFacts) -> tuple[list[Any], list[Any]]:
    """The indices of a batch's samples, and the request that loads each alone."""
    if facts.makes_batches or isinstance(indices, tuple):
        return list(indices), [[index] for index in indices]
    return [indices], [indices]


def only_the_batch(batches: Sequence[Batch], in_use: Sequence[Batch]) -> Blame:
    batch = (in_use or batches)[-1]
    return Blame(batch, is_sure_of_batch=[each.loader_pass for each in in_use].count(batch.loader_pass) == 1)


def in_collation(failure: Failure, facts: LoaderFacts, indices: Any) -> Blame:
    def work(loads: Loads) -> Blame:
        return _by_loading(loads, facts, indices, experiments.HoldsTheValue(facts, None, failure.bad))

    return in_bounded_time((facts.dataset, facts.collate), work) or Blame(None)


def _by_loading(loads: Loads, facts: LoaderFacts, indices: Any, experiment: Any) -> Blame:
    samples, requests = samples_of(indices, facts)
    for _ in range(_ROUNDS):
        results = loads(facts, experiment, requests)
        if culprits := _culprits(samples, results):
            runs = [culprit.sighting.run_at_an_end for culprit in culprits]
            is_padding = len(runs) > 1 and min(runs) > 0 and max(runs) > 1
            return Blame(None, doubt=Doubt.PADDING) if is_padding else Blame(None, culprits)
        if len(results) < len(requests) or any(isinstance(result, Exception) for result in results):
            return Blame(None)
    return Blame(None, doubt=Doubt.MADE_BY_COLLATE)


def _culprits(samples: Sequence[Any], results: Sequence[Any]) -> list[Culprit]:
    found = {index: result for index, result in zip(samples, results) if isinstance(result, Sighting)}
    return [Culprit(index, sighting) for index, sighting in found.items()]


class Inquiry:
    """It tries what was remembered first, and loads samples again only where that proves nothing."""

    def __init__(self, failure: Failure, batches: Sequence[Batch], in_use: Sequence[Batch], is_live: bool) -> None:
        self._failure, self._batches, self._in_use = failure, batches, in_use
        self._finder = FieldFinder(failure, batches, in_use)
        self._suspects = list(in_use or batches[-_MOST_REPLAYS if is_live else 0 :])[::-1]
        self._saw_everything = True  # of the batches that were loaded again
        self.has_loaded = False

    def blame(self, may_load: bool) -> Blame:
        found = self._blame(may_load)
        if not self._failure.marks_whole_rows:
            return found
        whole = [culprit._replace(sighting=Sighting((), name=culprit.sighting.name)) for culprit in found.culprits]
        return found._replace(culprits=whole)

    def _blame(self, may_load: bool) -> Blame:
        finder = self._finder
        equal = [source for batch in self._batches for source in finder.equal_to_it(batch, batch.fields)]
        source = finder.likeliest(equal)
        if source is None and equal:
            return self._only_the_batch(Doubt.UNPROVEN)
        if source is not None and (blame := _by_position(source)):
            return blame
        batches = [source.batch] if source else [batch for batch in self._suspects if self._may_tell_more(batch)]
        loadable = {batch: facts for batch in batches if may_load and (facts := facts_for_loading(batch))}
        if loadable:
            self.has_loaded = True
            owners = [part for facts in loadable.values() for part in (facts.dataset, facts.collate)]
            if blame := in_bounded_time(owners, lambda loads: self._by_experiment(loads, loadable, source)):
                return blame
        if source is not None:
            return Blame(source.batch, source=source)
        return self._only_the_batch(Doubt.UNPROVEN if batches else Doubt.MADE_LATER)

    def _only_the_batch(self, doubt: Doubt) -> Blame:
        blame = only_the_batch(self._batches, self._in_use)
        return blame if self._finder.doubted or not blame.is_sure_of_batch else blame._replace(doubt=doubt)

    def _may_tell_more(self, batch: Batch) -> bool:
        is_by_name = self._finder.made_for_it(batch, batch.fields) is not None
        is_doubted = batch in self._finder.doubted and not self._failure.may_be_a_count
        return is_by_name or is_doubted or self._needs_a_replay(batch) or self._sequences(batch) is not None

    def _needs_a_replay(self, batch: Batch) -> bool:
        count = self._failure.values.numel()
        return not batch.is_complete or any(
            self._failure.is_named_for_it(field.path) or any(layouts(field.shape, count))
            for field in batch.fields
            if field.values is None
        )

    def _by_experiment(self, loads: Loads, loadable: dict[Batch, LoaderFacts], known: Source | None) -> Blame | None:
        for batch, facts in loadable.items():
            source = known or self._source_in(loads, batch, facts)
            blame = source and (_by_position(source) or self._confirmed(loads, source, facts))
            if blame is None or not blame.culprits:
                blame = self._by_length(loads, batch, facts) or blame
            # A field that is only named or sized like the tensor says nothing unless a sample bears it out.
            if blame is not None and (blame.culprits or source is None or source.bad_positions is not None):
                return blame
        return self._only_the_batch(Doubt.MADE_LATER) if loads.seconds_left() and self._saw_everything else None

    def _source_in(self, loads: Loads, batch: Batch, facts: LoaderFacts) -> Source | None:
        finder = self._finder
        if batch in finder.doubted:
            finder.controls[batch] = _controls(loads, facts, batch)
            if source := finder.likeliest(list(finder.equal_to_it(batch, batch.fields))):
                return source
        if not self._needs_a_replay(batch):
            return finder.made_for_it(batch, batch.fields)
        request = list(batch.indices) if isinstance(batch.indices, tuple) else batch.indices
        replays = [fields for fields in loads(facts, experiments.Replay(facts), [request] * 2) if type(fields) is list]
        if not replays:
            self._saw_everything = False
            return None
        if source := finder.likeliest(list(finder.equal_to_it(batch, replays[0]))):
            return source
        is_random = len(replays) < 2 or not _are_equal(*replays)
        self._saw_everything &= not is_random
        field = finder.of_its_size(batch) if is_random else None
        return Source(batch, field, bad_positions=None) if field else finder.made_for_it(batch, replays[0])

    def _confirmed(self, loads: Loads, source: Source, facts: LoaderFacts) -> Blame:
        batch, field, failure = source.batch, source.field, self._failure
        indices = batch.indices
        if failure.marked is not None:
            return Blame(batch, _with_equal_rows(loads, source, facts), source=source)
        if batch.loader_pass.is_in_torchs_order and facts.makes_batches and field.values is None:
            is_bad = failure.bad.found_in(failure.values) if failure.known is None else failure.known
            rows = is_bad.reshape(len(indices), -1).any(1).tolist()
            indices = tuple(index for index, is_bad_row in zip(indices, rows) if is_bad_row)
        if failure.usual_names is EDGES and field.values is not None:
            samples, requests = samples_of(indices, facts)
            graphs = loads(facts, experiments.Graph(facts, field.path), requests)
            if culprits := _culprits(samples, experiments.past_their_own_nodes(field.values, graphs, failure.bad)):
                return Blame(batch, culprits, source=source)
        experiment = experiments.HoldsTheValue(facts, field.path, failure.bad)
        blame = _by_loading(loads, facts, indices, experiment)._replace(batch=batch, source=source)
        if not blame.culprits or field.values is None or not isinstance(indices, tuple):
            return blame
        # A dataset with state may give other data than it did for the batch.
        again = _by_loading(loads, facts, tuple(culprit.index for culprit in blame.culprits), experiment)
        is_too_many = sum(culprit.sighting.bad_values for culprit in again.culprits) > self._count_bad(batch, field)
        return blame._replace(culprits=() if is_too_many else again.culprits)

    def _count_bad(self, batch: Batch, field: Field) -> int:
        """Also in the fields of the same name, since each sample may have its own."""
        alike = [other for other in batch.fields if name_of(other.path) == name_of(field.path)]
        counts = [self._failure.bad.found_in(each.values).sum() for each in alike if each.values is not None]
        assert field.values is not None
        return max(int(sum(counts)), int(self._failure.bad.found_in(field.values).sum()))

    def _sequences(self, batch: Batch) -> tuple[Field, int] | None:
        """For positions that count past their table: the field that is as long, and the length that fits."""
        failure = self._failure
        if not failure.may_be_positions or failure.known is not None or not failure.values.dim():
            return None
        length = failure.values.size(-1) if failure.values.size(-1) > 1 else failure.values.numel()
        rows = failure.values.reshape(-1, length)
        end, longest = experiments.first_position(failure.bad.out_of_range(rows).t())
        positions = rows[longest, : end + 1].tolist()
        fits = next((count for count in range(end) if positions[end - count] != positions[end - count - 1] + 1), end)
        least_rank = 1 + batch.loader_pass.settings.makes_batches
        fields = [field for field in batch.fields if length in field.shape[:2] and len(field.shape) >= least_rank]
        fields.sort(key=lambda field: (not failure.is_named_for_it(field.path), field.dtype.is_floating_point))
        return (fields[0], fits) if fields and fits and positions[end - fits] <= _LAST_START else None

    def _by_length(self, loads: Loads, batch: Batch, facts: LoaderFacts) -> Blame | None:
        if (found := self._sequences(batch)) is None:
            return None
        (field, fits), (samples, requests) = found, samples_of(batch.indices, facts)
        measured = _culprits(samples, loads(facts, experiments.Length(facts, field.path), requests))
        too_long = [culprit for culprit in measured if culprit.sighting.length > fits]
        lengths = {culprit.sighting.length for culprit in measured}
        if not too_long or max(lengths) > self._failure.values.numel():
            return None
        # One size for all is the model's or the data set's choice. A row of features is no sequence at all.
        if len(lengths) == 1 and (len(samples) > 1 or field.dtype.is_floating_point):
            return Blame(batch, doubt=Doubt.UNPROVEN if field.dtype.is_floating_point else Doubt.ALL_TOO_LONG)
        return Blame(batch, too_long)


def _with_equal_rows(loads: Loads, source: Source, facts: LoaderFacts) -> list[Culprit]:
    """For each row in question, the one sample that begins as it does. A collate function may pad and sort."""
    batch, field = source.batch, source.field
    samples, requests = samples_of(batch.indices, facts)
    if field.values is None or field.shape[:1] != (len(samples),):
        return []
    alone = loads(facts, experiments.Row(facts, field.path), requests)
    if len(alone) < len(samples) or not all(isinstance(each, Sighting) for each in alone):
        return []
    culprits = []
    for row in rows_of(source):
        equal = [each for each in _culprits(samples, alone) if experiments.begins(field.values[row], each.sighting.row)]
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


def facts_for_loading(batch: Batch) -> LoaderFacts | None:
    return batch.loader_pass.facts() if batch.indices is not None and batch.loader_pass.can_load_here() else None


def _by_position(source: Source) -> Blame | None:
    """Where row i of every field is the i-th sample that was asked for."""
    batch, field, loader_pass = source.batch, source.field, source.batch.loader_pass
    if source.bad_positions is None:
        return None
    if batch.indices is None:
        return Blame(batch, doubt=Doubt.NO_INDICES, source=source)
    makes_batches = loader_pass.settings.makes_batches
    if not loader_pass.is_in_torchs_order or makes_batches != isinstance(batch.indices, tuple):
        return None
    if not makes_batches:
        position = unravel(int(source.bad_positions[0]), field.shape)
        return Blame(batch, [Culprit(batch.indices, Sighting(field.path, position))], source=source)
    if field.shape[:1] != (len(batch.indices),):
        return None
    row_length = field.shape[1:].numel()
    firsts = {at // row_length: at % row_length for at in reversed(source.bad_positions.tolist())}
    found = {
        batch.indices[row]: Sighting(field.path, unravel(firsts[row], field.shape[1:]), name_of_row(batch, row))
        for row in rows_of(source)
    }
    return Blame(batch, [Culprit(index, sighting) for index, sighting in found.items()], source=source)


def name_of_row(batch: Batch, row: int) -> tuple[str, Any] | None:
    for field in batch.fields:
        if field.path == ("id",) and field.values is not None and field.values[row].numel() == 1:
            return "id", field.values[row].item()
    return (batch.names[0], batch.names[1][row]) if batch.names and row < len(batch.names[1]) else None


def _are_equal(first: Sequence[Field], second: Sequence[Field]) -> bool:
    def bits(field: Field) -> Any:
        assert field.values is not None
        values = field.values.double()
        return values.masked_fill(values != values, 0)

    alike = [field[:2] for field in first] == [field[:2] for field in second]
    return alike and all(torch.equal(bits(one), bits(other)) for one, other in zip(first, second))
