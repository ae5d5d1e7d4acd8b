"""The samples that hold a bad value, or why none is named. Where a row is a sample, they are read off the batch."""

from __future__ import annotations

import bisect
import enum
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from ..runtime.internals.loaders import LoaderFacts
from ..runtime.tensors import Shape
from . import experiments
from .batches import Batch, Field
from .collators import filled_in
from .experiments import Observation
from .failing_tensor import FailingTensor, name_of
from .fields import FieldMatch

_MOST_PLACES = 10_000


class Doubt(enum.Enum):
    """Why no sample is named."""

    MADE_LATER = "No field of it equals these values, so they were made or rearranged after it was loaded."
    MADE_BY_COLLATE = (
        "None of its samples shows the value when loaded again alone, so the collate function or a random transform "
        "put it there."
    )
    PADDING = "The value lies where padding or a masked token does, so no sample is blamed."
    UNPROVEN = "There is no proof against any one of them here, but torchguard.scan(loader, step) tries each."
    NOT_AT_WORK = "It is at hand, but the failing call may have been given another."
    ALL_TOO_LONG = "All its samples are equally long."
    NO_INDICES = ""


class Culprit(NamedTuple):
    index: Any  # as the sampler gave it
    observation: Observation


class Blame(NamedTuple):
    batch: Batch | None  # None while it is being collated
    culprits: Sequence[Culprit] = ()
    doubt: Doubt = Doubt.UNPROVEN
    match: FieldMatch | None = None
    is_sure_of_batch: bool = True


def samples_of(indices: Any, facts: LoaderFacts) -> tuple[list[Any], list[Any]]:
    """The indices of a batch's samples, and the request that loads each alone."""
    if facts.makes_batches or isinstance(indices, tuple):
        return list(indices), [[index] for index in indices]
    return [indices], [indices]


def only_the_batch(batches: Sequence[Batch], in_use: Sequence[Batch]) -> Blame:
    batch = (in_use or batches)[-1]
    return Blame(batch, is_sure_of_batch=[each.loader_pass for each in in_use].count(batch.loader_pass) == 1)


def by_row(failing: FailingTensor, match: FieldMatch, fields: Sequence[Field]) -> Blame | None:
    """Where a row is a sample by construction."""
    batch, field, collator = match.batch, match.field, match.batch.loader_pass.collator
    makes_batches = batch.loader_pass.settings.makes_batches
    if batch.indices is None:
        return None if match.bad_positions is None else Blame(batch, doubt=Doubt.NO_INDICES, match=match)
    if not batch.loader_pass.has_a_row_for_each or makes_batches != isinstance(batch.indices, tuple):
        return None
    if collator is None or field.values is None:
        return None
    if match.bad_positions is None:
        is_bad = failing.bad.found_in(field.values)
    else:
        is_bad = torch.zeros(field.shape.numel(), dtype=torch.bool).index_fill_(0, match.bad_positions, True)
        is_bad = is_bad.view(field.shape)
    if not makes_batches:
        observation = Observation(field.path, experiments.first_position(is_bad))
        return Blame(batch, [Culprit(batch.indices, observation)], match=match)
    beside = {
        name_of(each.path): each.values for each in fields if each.shape == field.shape and each.values is not None
    }
    filled = None if failing.marks_whole_rows else filled_in(collator, name_of(field.path), field.values, beside)
    is_bad = is_bad if filled is None else is_bad & ~filled
    if not is_bad.any():
        return Blame(batch, doubt=Doubt.PADDING, match=match)
    if field.slices is not None:
        places = _places_in_graphs(failing, field, is_bad, fields)
    else:
        places = _places_in_rows(is_bad) if field.shape[:1] == (len(batch.indices),) else {}
        may_be_padding = len(places) > 1 and not (field.dtype.is_floating_point or failing.marks_whole_rows)
        if may_be_padding and looks_like_padding([experiments.end_run(is_bad[row]) for row in places]):
            return Blame(batch, doubt=Doubt.PADDING, match=match)
    start = int(collator.is_torchs)  # another may have renamed a field, padded it in front or renumbered it
    found = {
        batch.indices[row]: Observation(field.path, place[start:], name_of_row(batch, row), in_batch=not start)
        for row, place in places.items()
    }
    return Blame(batch, [Culprit(*pair) for pair in found.items()], match=match) if found else None


def looks_like_padding(runs: Sequence[int]) -> bool:
    """For each sample that holds the value: how many times, if they are all at one end."""
    return len(runs) > 1 and min(runs) > 0 and max(runs) > 1


def _places_in_rows(is_bad: Tensor) -> dict[int, Shape]:
    """The first in each."""
    rows = torch.nonzero(is_bad.reshape(len(is_bad), -1).any(1), as_tuple=True)[0].tolist()
    return {row: (row, *experiments.first_position(is_bad[row])) for row in rows}


def _places_in_graphs(
    failing: FailingTensor, field: Field, is_bad: Tensor, fields: Sequence[Field]
) -> dict[int, Shape]:
    """PyG joins the graphs' fields along their first dimension, and their edges along the last."""
    name, slices = str(name_of(field.path)), field.slices or (-1,)
    dim = -1 if "index" in name or name == "face" else 0
    if dim:  # it has added to these, which is known to be right only for the edges of a plain graph
        ends = [
            each.values[-1] for each in fields if each.path == (*field.path[:-1], "ptr") and each.values is not None
        ]
        if name != "edge_index" or ends != [failing.bad.high + 1]:
            return {}
    if not field.shape or field.shape[dim] != slices[-1] or "batch" in name:
        return {}
    places = reversed(torch.nonzero(is_bad, as_tuple=False)[:_MOST_PLACES].tolist())
    return dict(sorted({bisect.bisect_right(slices, place[dim]) - 1: tuple(place) for place in places}.items()))


def lengths_by_mask(batch: Batch, fields: Sequence[Field], shape: Shape) -> list[Culprit]:
    """Of every sample, where a padded field of this shape comes with a mask of its tokens."""
    masks = (field.values for field in fields if name_of(field.path) == "attention_mask" and field.shape == shape)
    mask = next(masks, None)
    has_rows = batch.loader_pass.has_a_row_for_each and isinstance(batch.indices, tuple)
    if mask is None or not has_rows or mask.dim() != 2 or len(mask) != len(batch.indices):
        return []
    lengths = enumerate((mask != 0).sum(1).tolist())
    return [
        Culprit(batch.indices[row], Observation((), (), name_of_row(batch, row), length)) for row, length in lengths
    ]


def name_of_row(batch: Batch, row: int) -> tuple[str, Any] | None:
    for field in batch.fields:
        if field.path == ("id",) and field.values is not None and field.values[row].numel() == 1:
            return "id", field.values[row].item()
    return (batch.names[0], batch.names[1][row]) if batch.names and row < len(batch.names[1]) else None
