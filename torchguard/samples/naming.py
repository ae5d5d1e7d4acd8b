"""A blame in words: enough to find the sample in the data."""

from __future__ import annotations

import bisect
import inspect
from types import WrapperDescriptorType
from typing import Any, Sequence

from torch.utils.data import ConcatDataset

from ..introspect.objects import attribute, literal, spelled
from ..messages.notes import SampleInfo
from ..messages.text import Fact, listing, shown, without_secrets
from ..runtime.internals.loaders import LoaderFacts
from ..runtime.tensors import unravel
from ..state.internal_errors import unless_it_fails
from .batches import Batch
from .blame import Blame, Culprit, name_of_row, samples_of
from .collators import is_a_table
from .fields import FieldMatch
from .indices import below_subsets, underlying

_MOST_SAMPLES = 3
_MOST_INDICES = 64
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
        return SampleInfo(
            samples, [("sample", f"{listing(named, total=len(blame.culprits))}, in {where}"), *about_dataset]
        )
    if indices is None and batch is not None and blame.match is not None:
        return SampleInfo(facts=[("batch", _place_in(batch, blame.match, where)), *about_dataset])
    if not blame.is_sure_of_batch:
        where = f"perhaps {where}, which a trainer may have fetched ahead"
    if indices is not None:
        where += f", with {all_of(dataset, indices)}"
    return SampleInfo(facts=[("batch", f"{where}. {blame.doubt.value}".strip()), *about_dataset])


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
    remarks += name_in_words(observation.name or file_of(below_subsets(dataset), index))
    remarks += [f"at batch{within}"] if observation.in_batch else []
    place = f"dataset[{shown(index)}]{'' if observation.in_batch else within}"
    return f"{place} ({', '.join(remarks)})" if remarks else place


def with_name(facts: LoaderFacts, number: Any, name: tuple[str, Any] | None) -> str:
    """`number` is an index in the dataset below any Subsets, or a position in an iterable one."""
    remarks = name_in_words(name or file_of(below_subsets(facts.dataset), number))
    sample = f"dataset[{shown(number)}]" if facts.is_map_style else f"number {number}"
    return sample + "".join(f" ({remark})" for remark in remarks)


def name_in_words(name: tuple[str, Any] | None) -> list[str]:
    return [] if name is None else [f"{name[0]} {literal(without_secrets(name[1]))[:_LONGEST_NAME]}"]


def file_of(dataset: Any, index: Any) -> tuple[str, Any] | None:
    """torchvision's ImageFolder knows the file of a sample, and the sample does not."""
    if type(dataset) is ConcatDataset and isinstance(index, int):
        which = bisect.bisect_right(dataset.cumulative_sizes, index)
        part, index = dataset.datasets[which], index - [0, *dataset.cumulative_sizes][which]
        return file_of(below_subsets(part), underlying(part, index))
    # A subclass with a `__getitem__` of its own may number the files differently.
    loads_by = getattr(getattr(type(dataset), "__getitem__", None), "__qualname__", "")
    return ("path", str(dataset.samples[index][0])) if loads_by == "DatasetFolder.__getitem__" else None


def all_of(dataset: Any, indices: Any) -> str:
    every: Sequence[Any] = indices if isinstance(indices, tuple) else [indices]
    first = [shown(underlying(dataset, index)) for index in every[:_MOST_INDICES]]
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
