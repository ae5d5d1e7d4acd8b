"""A blame in words: enough to find the sample in the data."""

from __future__ import annotations

import inspect
from types import WrapperDescriptorType
from typing import Any, Sequence

from ..introspect.objects import attribute, literal, spelled
from ..messages.notes import SampleInfo
from ..messages.text import Fact, listing, shown, without_secrets
from ..runtime.internals.loaders import LoaderFacts
from ..runtime.internals.tables import is_a_table
from ..runtime.tensors import unravel
from ..state.internal_errors import unless_it_fails
from . import records
from .batches import Batch
from .blame import Blame, Culprit, Doubt, name_of_row, samples_of
from .fields import FieldMatch
from .indices import below_subsets, underlying

_MOST_SAMPLES = 3
_MOST_INDICES = 64
_FEWEST_IN_A_RUN = 8
_LONGEST_NAME = 200
_STORED_LENGTHS = tuple(f"{kind}.__len__" for kind in ("Tensor", "TensorDataset", "ConcatDataset", "DatasetFolder"))


def in_words(blame: Blame, facts: LoaderFacts | None = None, indices: Any = None) -> SampleInfo:
    """`indices` are those of a batch that is being collated."""
    batch, where, about_dataset = blame.batch, "the batch that was being collated", []
    if batch is not None:
        loader_pass, where = batch.loader_pass, f"batch {batch.number} of this pass"
        facts = facts or loader_pass.facts()
        indices = None if facts is None and loader_pass.is_a_subset else batch.indices  # which could not be translated
        about_dataset = [("dataset", loader_pass.dataset_class)]
    dataset = None if facts is None else facts.dataset
    if dataset is not None:
        about_dataset = [("dataset", describe_dataset(dataset))]
    if blame.culprits and indices is not None:
        named = [_spelled(dataset, culprit) for culprit in blame.culprits[:_MOST_SAMPLES]]
        samples = tuple(dict.fromkeys(underlying(dataset, culprit.index) for culprit in blame.culprits))
        about_samples = ("sample", f"{listing(named, total=len(blame.culprits))}, in {where}")
        return SampleInfo(samples, [about_samples, *about_dataset], classes=records.classes_of(dataset))
    if indices is None and batch is not None and blame.match is not None:
        return SampleInfo(facts=[("batch", _place_in(batch, blame.match, where)), *about_dataset])
    if blame.doubt is Doubt.NOT_AT_WORK:
        where = f"perhaps {where}"
    elif not blame.is_sure_of_batch:
        where = f"perhaps {where}, which a trainer may have fetched ahead"
    if indices is not None:
        where += f", with {all_of(dataset, indices)}"
    about_batch = ("batch", f"{where}. {blame.doubt.value}".strip())
    classes = () if blame.doubt is Doubt.MADE_LATER else records.classes_of(dataset)
    return SampleInfo(facts=[about_batch, *about_dataset], classes=classes)


def one_earlier_batch(blame: Blame, batches: Sequence[Batch], count: int) -> list[Fact]:
    last = blame.batch
    for batch in batches if last is not None else ():
        if last is not None and batch.loader_pass is last.loader_pass and batch.number == last.number - count:
            about_batch, *rest = in_words(blame._replace(batch=batch)).facts
            why = f"it was made {count:,} backward {'pass' if count == 1 else 'passes'} before the last"
            return [about_batch, ("earlier", f"{why}. That is the batch, if each pass has taken one"), *rest]
    return []


def earlier_batches(blame: Blame, batches: Sequence[Batch], count: int) -> list[Fact]:
    """For gradients that have been accumulated, which any of the batches may have spoilt."""
    last = blame.batch
    if last is None or count < 1:
        return []
    same_pass = (batch for batch in batches if batch.loader_pass is last.loader_pass and batch.indices is not None)
    earlier = [batch.indices for batch in same_pass if last.number - count <= batch.number < last.number]
    text = f"{count + 1:,} backward passes have run since the last step, so it may be in an earlier batch"
    facts = last.loader_pass.facts()
    if earlier and facts is not None:
        indices = tuple(index for some in earlier for index in samples_of(some, facts)[0])
        text += f". Those had {all_of(facts.dataset, indices)}"
    return [("earlier", text)]


def describe_dataset(dataset: Any, length: int | None = None) -> str:
    base = below_subsets(dataset)
    text = class_and_length(base, length)
    if base is dataset:
        return text
    return f"{text}. The indices are its own, and not those of the loader's {class_and_length(dataset)}"


def class_and_length(dataset: Any, length: int | None = None) -> str:
    length = _length_of(dataset) if length is None else length
    return type(dataset).__name__ + ("" if length is None else f" of {length:,} samples")


def _length_of(dataset: Any) -> int | None:
    """Only if asking runs none of the program's code."""
    method = inspect.getattr_static(type(dataset), "__len__", None)
    is_harmless = type(method) is WrapperDescriptorType or getattr(method, "__qualname__", "") in _STORED_LENGTHS
    if below_subsets(dataset) is not dataset:
        return len(attribute(dataset, "indices"))
    length = unless_it_fails(lambda: len(dataset)) if is_harmless or is_a_table(dataset) else None
    return length if isinstance(length, int) else None


def _spelled(dataset: Any, culprit: Culprit) -> str:
    index, observation = underlying(dataset, culprit.index), culprit.observation
    within = f"{spelled(observation.path)}{list(observation.position) or ''}"
    remarks = [f"length {observation.length:,}"] if observation.length else []
    remarks += remarks_on(dataset, index, observation.name)
    remarks += [f"at batch{within}"] if observation.in_batch else []
    place = f"dataset[{shown(index)}]{'' if observation.in_batch else within}"
    return f"{place} ({', '.join(remarks)})" if remarks else place


def with_name(facts: LoaderFacts, number: Any, name: tuple[str, Any] | None) -> str:
    """`number` is an index in the dataset below any Subsets, or a position in an iterable one."""
    remarks = remarks_on(facts.dataset if facts.is_map_style else None, number, name)
    sample = f"dataset[{shown(number)}]" if facts.is_map_style else f"number {number}"
    return f"{sample} ({', '.join(remarks)})" if remarks else sample


def name_in_words(name: tuple[str, Any] | None) -> list[str]:
    return [] if name is None else [f"{name[0]} {literal(without_secrets(name[1]))[:_LONGEST_NAME]}"]


def remarks_on(dataset: Any, index: Any, name: tuple[str, Any] | None, files: Sequence[str] = ()) -> list[str]:
    """All by which the sample can be found: its own name, its files, and its row before any shuffling."""
    dataset = below_subsets(dataset)
    files = [] if name and name[0] != "id" else records.files_of(dataset, index) or files
    remarks = [remark for each in (name, *(("path", file) for file in files)) for remark in name_in_words(each)]
    return [*remarks, *filter(None, [records.original_row(dataset, index)])]


def all_of(dataset: Any, indices: Any) -> str:
    every: Sequence[Any] = indices if isinstance(indices, tuple) else [indices]
    numbers = [underlying(dataset, index) for index in every[:_MOST_INDICES]]
    is_whole = _FEWEST_IN_A_RUN <= len(every) <= _MOST_INDICES and type(numbers[0]) is int
    if is_whole and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return f"the samples {numbers[0]} to {numbers[-1]}"
    first = list(map(shown, numbers))
    listed = listing(first, total=len(every)) if every[_MOST_INDICES:] else ", ".join(first)
    return f"the {'samples' if every[1:] else 'sample'} {listed}"


def _place_in(batch: Batch, match: FieldMatch, where: str) -> str:
    """For samples that have no index, as those of an iterable dataset."""
    if match.bad_positions is None:
        return where
    field = match.field
    position = unravel(int(match.bad_positions[0]), field.shape)
    place = f"batch{spelled(field.path)}{list(position) or ''}"
    if not (
        batch.loader_pass.collator and field.slices is None and batch.loader_pass.settings.makes_batches and position
    ):
        return f"{place}, in {where}" if field.address else where  # one without an address was joined from several
    name = "".join(f" ({remark})" for remark in name_in_words(name_of_row(batch, position[0])))
    return f"row {position[0]}{name} of {where}, at {place}"
