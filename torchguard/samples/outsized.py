"""A batch that is much larger than those before it, and the sample that made it so."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence

from ..introspect.objects import Path, spelled
from ..messages.notes import SampleInfo
from ..runtime.internals.loaders import LoaderFacts
from . import experiments, naming
from .batches import Batch, Field
from .blame import Culprit, lengths_by_mask, samples_of
from .experiments import Observation
from .indices import below_subsets, underlying
from .reloading import Loads

_LARGER = 1.5  # times the largest of the earlier ones
_LEAST_SHARE = 0.1  # of the batch's elements. A list of boxes may double without any effect


class Outsized(NamedTuple):
    text: str
    info: SampleInfo
    load_again: Callable[[Loads, LoaderFacts], SampleInfo | None] | None = None


def among(batch: Batch, fields: Sequence[Field], batches: Sequence[Batch]) -> Outsized | None:
    """A sampler that groups by length puts the longest first, so the batches that were fetched ahead count too."""
    same_data = [other for other in batches if other.loader_pass.dataset_id == batch.loader_pass.dataset_id]
    others = same_data[: same_data.index(batch)] or same_data[1:]
    known = [field for other in others for field in other.fields]
    least = _LEAST_SHARE * max(field.shape.numel() for field in fields)
    for field in sorted(fields, key=lambda field: -field.shape.numel()):
        before = [other for other in known if _kind_of(other) == _kind_of(field)]
        largest = max(before, key=lambda other: other.shape.numel(), default=None)
        if largest and field.shape.numel() >= max(least, _LARGER * largest.shape.numel()):
            return _explained(batch, fields, field, largest, others)
    return None


def _kind_of(field: Field) -> tuple[Path, int]:
    """A detector's batch has a tensor for each sample, in a list below its top."""
    path = (*field.path[:1], *(key for key in field.path[1:] if type(key) is not int))
    return path, len(field.shape)


def _explained(
    batch: Batch, fields: Sequence[Field], field: Field, largest: Field, others: Sequence[Batch]
) -> Outsized | None:
    if batch.count and batch.count >= _LARGER * max(other.count or batch.count for other in others):
        return None  # it has more samples, and not longer ones
    usual = "the other one was" if len(others) == 1 else f"{len(others)} others were at most"
    subject = f"In this batch, batch{spelled(field.path)}" if field.path else "This batch"
    text = f"{subject} is {list(field.shape)}, and {usual} {list(largest.shape)}."
    advice = "Split such samples, or put fewer of them in a batch. Truncate them only if the rest does not matter."
    measured = lengths_by_mask(batch, fields, field.shape)
    shapes = [
        each._replace(observation=each.observation._replace(shape=(1, each.observation.length))) for each in measured
    ]
    if (facts := batch.loader_pass.facts()) is not None and (found := _longest(shapes, field, facts)):
        return Outsized(f"{text} The longest is {found.facts[0][1]}. {advice}", found)

    def load_again(loads: Loads, facts: LoaderFacts) -> SampleInfo | None:
        indices, requests = samples_of(batch.indices, facts)
        results = loads(facts, experiments.Extent(facts, field.path), requests)
        is_whole = len(results) == len(indices) and all(isinstance(result, Observation) for result in results)
        return _longest([Culprit(*pair) for pair in zip(indices, results)], field, facts) if is_whole else None

    can_load = batch.indices is not None and field.is_on_host  # or else that would take memory on the GPU
    return Outsized(f"{text} {_which_batch(batch)} {advice}", SampleInfo(), load_again if can_load else None)


def _longest(measured: Sequence[Culprit], field: Field, facts: LoaderFacts) -> SampleInfo | None:
    index, longest = max(measured, key=lambda each: math.prod(each.observation.shape), default=(None, None))
    if longest is None or not _accounts_for(longest, [each.observation for each in measured], field):
        return None
    number = underlying(facts.dataset, index)
    sample, dataset = (
        naming.with_name(facts, number, longest.name),
        naming.class_and_length(below_subsets(facts.dataset)),
    )
    return SampleInfo(
        (number,), [("longest", f"{sample}, in the {dataset}, which alone makes it {list(longest.shape)}")]
    )


def _which_batch(batch: Batch) -> str:
    facts, which = batch.loader_pass.facts(), f"It is batch {batch.number} of this pass"
    if batch.indices is None or (facts is None and batch.loader_pass.is_a_subset):
        return f"{which}."
    return f"{which}, with {naming.all_of(facts and facts.dataset, batch.indices)}."


def _accounts_for(longest: Observation, results: Sequence[Observation], field: Field) -> bool:
    """Whether it stands out, and the field is no larger than padding all to it would make it."""
    sizes = sorted(math.prod(result.shape) for result in results)
    stands_out = len(sizes) == 1 or sizes[-1] > sizes[0]
    return stands_out and _LARGER * len(sizes) * math.prod(longest.shape) > field.shape.numel()
