"""The batch behind an error that is not the guard's, from a model or its loss, and what is unusual about that batch."""

from __future__ import annotations

import re
from typing import Any, Callable, Sequence

from torch.nn import Embedding

from ..introspect import model_tree, objects
from ..introspect.failed_call import FailedCall
from ..messages import notes
from ..messages.notes import SampleInfo
from ..messages.text import compose, first_line, listing
from ..runtime.internals.loaders import LoaderFacts
from . import experiments, naming, records
from .batches import Batch, Field
from .blame import Blame, Culprit, Doubt, lengths_by_mask, samples_of
from .in_use import Variables, at_work, still_in_use
from .postponed import Postponements
from .reloading import Loads

_OF_A_MODEL_OR_LOSS = re.compile(r"(?i)loss|entropy|criterion|forward|(training|validation|test)_step")
_ABOUT_FLOAT_LABELS = re.compile(  # transformers takes float labels for several to a sample, and fails on their size
    r"Target size \(torch.Size\(\[\d+\]\)\).*\[\d+, (?!1\])"
    r"|target dtype|scalar type Long|implemented for '(Float|Double)'"
)
_MOST_ROWS = 5
_MOST_BATCHES = 4


def about(error: BaseException, call: FailedCall, batches: Sequence[Batch], postponed: Postponements) -> str | None:
    if not _is_in_a_model_or_loss(call):
        return None
    places = [place for place in call.places if place.frame in call.unchanged_frames]
    variables = Variables(batches, call.unchanged_frames)
    used = still_in_use(variables.batches_in_use(), batches, places)
    given = at_work(batches, places, with_loops=False) if used else []
    suspects = [batch for batch in given or (used and at_work(batches, places)) if _fits(call, batch)]
    if not suspects or len(suspects) > _MOST_BATCHES:
        return None
    doubt = Doubt.NO_INDICES if given else Doubt.NOT_AT_WORK
    if suspects[1:]:
        facts = [fact for batch in suspects for fact in naming.in_words(Blame(batch, doubt=doubt)).facts]
        return compose("this happened in one of these batches from DataLoaders", facts)
    (batch,) = suspects
    earlier = [each for each in batches[: batches.index(batch)] if each.loader_pass is batch.loader_pass]
    if field_and_size := _field_with_a_size_in(error, call, batch, earlier):
        field, size = field_and_size
        culprits = _as_long_as(size, lengths_by_mask(batch, variables.with_masks(batch), field.shape))
        later = None if culprits else postponed.for_batches([batch], _search_for_the_longest(batch, field, size))
        info = naming.in_words(Blame(batch, culprits, doubt))
        notes.attach(error, SampleInfo(info.samples, info.facts, later))
        remark: str | None = _about_a_length(size, _rows_of_a_table(error, call, size))
    else:
        of_loader = batch.loader_pass.facts()
        remark = _about_a_short_batch(error, call, batch, earlier) or (
            of_loader and about_missing_labels(error, of_loader.dataset)
        )
        may_be_one_samples = given and not remark and (earlier or not call.is_raised_by_torch)
        info = naming.in_words(Blame(batch, doubt=Doubt.UNPROVEN if may_be_one_samples else doubt))
    return compose("this happened in a batch from a DataLoader", info.facts, remark)


def _is_in_a_model_or_loss(call: FailedCall) -> bool:
    if call.backward_frame is not None:
        return False
    words = [frame.f_code.co_name for frame in call.frames] + [
        place.site.source() for place in call.programs_places[:1]
    ]
    return bool(call.forward_frames) or any(map(_OF_A_MODEL_OR_LOSS.search, words))


def _fits(call: FailedCall, batch: Batch) -> bool:
    """Whether the model's input can have come from the batch. A loop may also score a tensor of its own."""
    rows = {field.shape[0] for field in batch.fields if field.shape and field.shape[0]}
    sizes = [size for tensor in call.inputs_of_the_model() for size in tensor.shape[:2]]
    return not (sizes and rows and batch.is_complete) or any(size % count == 0 for size in sizes for count in rows)


def _field_with_a_size_in(
    error: BaseException, call: FailedCall, batch: Batch, earlier: Sequence[Batch]
) -> tuple[Field, int] | None:
    """Every padded batch has a longest sample. It counts if all before were shorter, or a table has fewer rows."""
    sizes = _sizes_in(error)
    for field in (field for field in batch.fields if len(field.shape) in (2, 3) and field.shape[1] in sizes):
        size = field.shape[1]
        before = [
            other.shape[1] for each in earlier for other in each.fields if other.path == field.path and other.shape[1:]
        ]
        if size > max(before) if before else _rows_of_a_table(error, call, size):
            return field, size
    return None


def _sizes_in(error: BaseException) -> set[int]:
    return {int(word) for word in re.findall(r"\b\d{1,9}\b", first_line(error))}


def _rows_of_a_table(error: BaseException, call: FailedCall, length: int) -> int | None:
    """Another size in the error, if one of the model's embeddings has that many rows."""

    def has_a_table_of(rows: int) -> bool:
        def is_it(module: Any) -> bool:
            return objects.is_a(module, Embedding) and module.num_embeddings == rows

        return any(model_tree.find(model, is_it) for model in call.modules[-1:])

    return next((size for size in sorted(_sizes_in(error)) if 8 < size < length and has_a_table_of(size)), None)


def _about_a_length(length: int, rows: int | None) -> str:
    fact = f"The size {length:,} in this error is a length in this batch"
    if rows is None:
        return f"{fact}, and the last batches were all shorter."
    return f"{fact}, and an embedding has {rows:,} rows. If those are its positions, split or truncate long samples."


def _as_long_as(size: int, measured: Sequence[Culprit]) -> list[Culprit]:
    longest = [culprit for culprit in measured if culprit.observation.length == size]
    return longest if len(longest) < len(measured) or len(measured) == 1 else []


def _search_for_the_longest(batch: Batch, field: Field, size: int) -> Callable[..., SampleInfo | None]:
    def search(loads: Loads, facts_of: Callable[[Batch], LoaderFacts | None]) -> SampleInfo | None:
        if batch.indices is None or (facts := facts_of(batch)) is None:
            return None
        indices, requests = samples_of(batch.indices, facts)
        results = zip(indices, loads(facts, experiments.Length(facts, field.path), requests))
        measured = [Culprit(index, found) for index, found in results if isinstance(found, experiments.Observation)]
        culprits = _as_long_as(size, measured)
        return naming.in_words(Blame(batch, culprits), facts) if culprits else None

    return search


def _about_a_short_batch(error: BaseException, call: FailedCall, batch: Batch, earlier: Sequence[Batch]) -> str | None:
    counts = {each.count for each in earlier}
    if not call.is_raised_by_torch or len(counts) != 1 or not 0 < batch.count < max(counts):
        return None
    fact = f"It has {batch.count} {'sample' if batch.count == 1 else 'samples'}, and those before it had {max(counts)}."
    if "more than 1 value per channel" in first_line(error):
        return f"{fact} Batch norm cannot train on one: pass drop_last=True, or call eval() if this is not training."
    if not re.search(r"(?i)size|shape|dimension|\b\d-?d\b", first_line(error)):
        return fact
    squeeze = " If it calls squeeze(), give that a `dim`, or it removes the batch's too." * (batch.count == 1)
    return f"{fact} If the code assumes that number, take it from the batch.{squeeze}"


def about_missing_labels(error: BaseException, dataset: Any) -> str | None:
    """The error comes at the first batch, wherever the empty cell is."""
    found = records.missing_labels(dataset) if _ABOUT_FLOAT_LABELS.search(first_line(error)) else None
    if found is None:
        return None
    holder, column, rows = found
    named = listing([f"{holder}[{row}]" for row in rows[:_MOST_ROWS]], total=len(rows))
    return (
        f'"{column}" is missing in {named}. One empty cell turns a column of whole numbers into floats. If these are '
        "classes, fill in or leave out the rows without one, and convert the column to integers."
    )
