"""Finds the remembered batch that a failing tensor was made from, and the rows of it that hold the bad values.

A sample is named only where its own data holds such a value, and where no other reading fits as well.
"""

from __future__ import annotations

import math
import re
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from ...explain.finding import Finding
from ...explain.kinds import Kind
from ...explain.text import Fact, listing
from ...runtime.batches import Path, spelled
from ...runtime.tensors import ravel
from .collation import keeps_the_order
from .loading import underlying
from .memory import Batch, Field, probe_step

IsBad = Callable[[Tensor], Tensor]

_PADDING = {-1.0, -100.0}
_LARGEST_SEARCH = 1 << 26  # elements
_FEWEST_FOR_A_LOOSE_MATCH = 4
_LABELS = re.compile("label|target|mask$|^y$|class")
_WHOLE_TENSORS = (
    Kind.LABEL,
    Kind.FUSED_LABEL,
    Kind.CLASS,
    Kind.ANY_CLASS,
    Kind.ID,
    Kind.INDEX,
    Kind.STATED_INDEX,
    Kind.PROBABILITY,
    Kind.PREDICTION,
)


class Match(NamedTuple):
    batch: Batch
    path: Path  # within a sample
    rows: Sequence[int]  # empty if the batch is known, but not its rows


class _Column(NamedTuple):
    """One field of a batch's samples: a tensor with a row for each, or a tensor of each one's own."""

    path: Path
    fields: list[Field]
    rows: list[int] | None  # of each field; None where the field's first dimension is the batch's

    def rows_holding(self, batch: Batch, is_bad: IsBad) -> list[int]:
        data = [field.values for field in self.fields]
        if self.rows is not None:
            return [row for row, tensor in zip(self.rows, data) if tensor is not None and is_bad(tensor).any()]
        return [] if data[0] is None else self.rows_of(batch, is_bad(data[0]))

    def rows_of(self, batch: Batch, bad: Tensor) -> list[int]:
        if not batch.loader_pass.makes_batches:
            return [0]
        size, shape = len(batch.indices or ()), self.fields[0].shape
        is_ambiguous = (
            not batch.loader_pass.is_default_collate and len(shape) == 2 and shape[1] == size > 1
        )  # (time, batch)?
        if shape[:1] != (size,) or is_ambiguous:
            return []
        return bad.reshape(size, -1).any(1).nonzero().flatten().tolist()


def _columns(batch: Batch) -> Iterator[_Column]:
    size = len(batch.indices) if isinstance(batch.indices, tuple) and not batch.loader_pass.is_default_collate else 0
    lists: dict[tuple[int, Path], list[Field]] = {}
    for field in batch.fields:
        yield _Column(field.path, [field], None)
        for at, key in enumerate(field.path):
            if size and isinstance(key, int):
                lists.setdefault((at, field.path[:at] + field.path[at + 1 :]), []).append(field)
    for (at, path), fields in lists.items():
        # With two samples, a pair of batched tensors looks like a list of theirs.
        is_batched = all(field.shape[:1] == (size,) for field in fields) and len(fields[0].path) == 1
        if [field.path[at] for field in fields] == list(range(size)) and not is_batched:
            yield _Column(path, fields, list(range(size)))


def _alignments(values: Tensor, shape: torch.Size) -> Iterator[tuple[Tensor, Tensor]]:
    """`values` laid over a field of this shape, and where they cover it: as they are, or shifted by one."""
    flat = values.reshape(-1)
    layouts = [(slice(None), slice(None), 0)]
    if len(shape) >= 2 and shape[-1] > 1:
        layouts += [(slice(1, None), slice(-1), 0), (slice(1, None), slice(None), 1), (slice(-1), slice(None), 1)]
    for covered, used, shorter in layouts:
        own_shape = (*shape[:-1], shape[-1] - shorter) if shape else (1,)
        if math.prod(own_shape) == len(flat):
            laid, known = flat.new_zeros(shape or (1,)), torch.zeros(shape or (1,), dtype=torch.bool)
            laid[..., covered], known[..., covered] = flat.view(own_shape)[..., used], True
            yield laid.view(shape), known.view(shape)


def _agree(values: Tensor, data: Tensor, ignore: float | None) -> Tensor:
    """A model may mask a label, or clamp a masked one to 0, or cast a number."""
    if values.is_floating_point():
        data = data.to(values.dtype)
        return (values == data) | ((values != values) & (data != data))
    data = data.long()
    agree = (values == data) | ((values == 0) & (data < 0))
    return agree if ignore is None else agree | (values == ignore)


def _exact(batch: Batch, column: _Column, values: Tensor, is_bad: IsBad, ignore: float | None) -> Match | None:
    for field, row in zip(column.fields, column.rows or [None]):  # type: ignore[list-item]
        data = field.values
        for laid, known in _alignments(values, field.shape):
            if data is not None:
                fits = bool((_agree(laid, data, ignore) | ~known).all())
            elif field.probes is not None:
                at = torch.arange(len(field.probes)) * probe_step(laid.numel())
                agree = _agree(laid.view(-1)[at], field.probes, ignore) | ~known.view(-1)[at]
                fits = bool(agree.all()) and len(field.probes.unique()) > 1
            else:
                continue
            bad = is_bad(laid) & known
            if fits and bad.any():
                return Match(batch, column.path, column.rows_of(batch, bad) if row is None else [row])
    return None


def _loose(batch: Batch, column: _Column, values: Tensor, is_bad: IsBad, ignore: float | None) -> Match | None:
    """For labels that were selected or repeated, as by a detector: the field has the same bad values, and the rest."""
    data = [field.values for field in column.fields]
    if any(tensor is None or tensor.is_floating_point() for tensor in data):
        return None
    # With few values, or where the true field may not be among those remembered, any other could fit by chance.
    is_weak = values.numel() < _FEWEST_FOR_A_LOOSE_MATCH or not batch.is_complete
    if is_weak and not _looks_like_labels(column.path):
        return None
    theirs, ours = (
        torch.cat([tensor.long().reshape(-1) for tensor in data if tensor is not None]).unique(),
        values.unique(),
    )
    bad = set(ours[is_bad(ours)].tolist())
    if set(theirs[is_bad(theirs)].tolist()) - (_PADDING - bad) != bad or set(ours.tolist()) - {
        0,
        ignore,
        *theirs.tolist(),
    }:
        return None
    bad_values = torch.tensor(sorted(bad))
    rows = column.rows_holding(batch, lambda tensor: (tensor.long()[..., None] == bad_values).any(-1))
    return Match(batch, column.path, rows)


def _looks_like_labels(path: Path) -> bool:
    return bool(path) and bool(_LABELS.search(str(path[-1])))


def _best(matches: list[Match], prefers_labels: bool, is_loose: bool) -> Match | None:
    matches = [match for match in matches if match.rows] or matches
    if prefers_labels:
        matches = [match for match in matches if _looks_like_labels(match.path)] or matches
    else:
        matches = [match for match in matches if not _looks_like_labels(match.path)] or matches
    readings = {(id(match.batch), *match.rows) for match in matches}
    # Equal copies of one field are all guilty, so the latest will do.
    is_one_field = len({match.path for match in matches}) == 1 and not is_loose
    return matches[-1] if len(readings) == 1 or is_one_field else None


def _search(
    batches: list[Batch],
    values: Tensor,
    is_bad: IsBad,
    ignore: float | None,
    prefers_labels: bool,
    is_loose_allowed: bool,
) -> Match | None:
    values = values.detach().cpu()
    values = values if values.is_floating_point() else values.long()
    columns = [(batch, column) for batch in batches for column in _columns(batch)]
    for test in (_exact, _loose) if is_loose_allowed and not values.is_floating_point() else (_exact,):
        found = [match for batch, column in columns if (match := test(batch, column, values, is_bad, ignore))]
        by_probes_alone = any(
            field.values is None for match in found for field in match.batch.fields if field.path == match.path
        )
        if found:
            return _best(found, prefers_labels, is_loose=test is _loose or by_probes_alone)
    return None


def for_finding(batches: list[Batch], finding: Finding, values: Tensor | None) -> Match | None:
    requirement, survey = finding.requirement, finding.survey
    assert survey is not None
    if values is None:
        return _by_one_value(batches, finding, survey.value)
    if values.numel() > _LARGEST_SEARCH:
        return None

    def is_bad(tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.is_floating_point() else tensor.long()
        bad = ~((tensor >= requirement.low) & (tensor <= requirement.high))
        return bad if requirement.ignore is None else bad & (tensor != requirement.ignore)

    if requirement.kind not in _WHOLE_TENSORS:
        return None  # as with padded CTC labels, a value out of range may be harmless
    return _search(
        batches,
        values,
        is_bad,
        requirement.ignore,
        prefers_labels=requirement.kind is not Kind.ID,
        is_loose_allowed=True,
    )


def _by_one_value(batches: list[Batch], finding: Finding, value: float) -> Match | None:
    """Of a large tensor that nothing waited for, only one bad value and its position were recorded."""
    found = []
    for batch in batches:
        for column in _columns(batch):
            data, shape = column.fields[0].values, column.fields[0].shape
            is_alike = data is not None and column.rows is None and data.numel() == finding.size
            if data is not None and is_alike and len(shape) == len(finding.position):
                bad = torch.zeros(finding.size, dtype=torch.bool)
                at = ravel(finding.position, shape)
                bad[at % len(bad)] = bool(data.reshape(-1)[at % len(bad)].item() == value)
                found += [Match(batch, column.path, column.rows_of(batch, bad))] if bad.any() else []
    return _best(found, prefers_labels=True, is_loose=True)


def for_non_finite(batches: list[Batch], tensor: Tensor) -> Match | None:
    def is_bad(tensor: Tensor) -> Tensor:
        return ~torch.isfinite(tensor)

    if tensor.numel() > _LARGEST_SEARCH:
        return None
    return _search(batches, tensor, is_bad, ignore=None, prefers_labels=False, is_loose_allowed=False)


def in_words(match: Match | None, batches: list[Batch]) -> tuple[tuple[Any, ...], list[Fact]]:
    if match is None:
        return (), [("batch", f"the last one fetched was batch {batches[-1].number} of its pass")]
    batch, loader_pass = match.batch, match.batch.loader_pass
    where, indices = f"batch {batch.number} of this pass", batch.indices
    subset = loader_pass.subset() if loader_pass.subset else None
    is_one_index = not loader_pass.makes_batches and not isinstance(indices, tuple)
    collate = loader_pass.collate() if loader_pass.collate else None
    is_in_order = collate is not None and keeps_the_order(collate)
    is_known = indices is not None and is_in_order and (subset is not None or not loader_pass.subset)
    if not (is_known and match.rows and (loader_pass.makes_batches or is_one_index)):
        return (), [("batch", where)]
    samples = tuple(underlying(subset, indices[row] if loader_pass.makes_batches else indices) for row in match.rows)
    shown = [f"dataset[{index!r}]{spelled(match.path)}" for index in samples[:3]]
    shown += [f"{len(samples) - 3:,} more"] if samples[3:] else []
    return samples, [("sample", f"{listing(shown)}, in {where}")]
