"""From a violated condition to a finding."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import torch

from .. import features
from ..introspect import modules
from ..messages import invocation
from ..messages.finding import FEW, Finding, Requirement, ValueStats
from ..messages.kinds import Kind
from ..messages.text import dtype_name
from ..runtime.call_sites import CallSite
from ..runtime.tensors import TensorMeta, compact, ravel, unravel, widened
from ..state.internal_errors import attempt
from .conditions import Condition
from .guarded_call import Check


def assemble(
    op_path: str,
    requirement: Requirement,
    stats: ValueStats | None,
    *,
    shape: torch.Size,
    passed_shape: Sequence[int],
    described: TensorMeta,
    has_subject: bool,
    call_site: CallSite,
    values: torch.Tensor | None,
) -> Finding:
    """The one way to a finding, for a live call and for a record. `shape` is that in which the op saw the values."""
    has_classes_second = requirement.kind is Kind.LABEL and requirement.dim is None
    if has_classes_second and described.dim() == len(shape) + 1 > 2 and passed_shape:
        logits_as_passed = (*described.shape[:2], *passed_shape[1:])
        described = TensorMeta(logits_as_passed, described.dtype, described.device)
    finding = Finding(
        op=attempt(lambda: invocation.op_name(op_path, call_site)) or op_path,
        requirement=requirement,
        stats=stats,
        position=unravel(ravel(stats.position, shape), passed_shape) if stats else (),
        shape=tuple(passed_shape),
        tensor=described,
        has_subject=has_subject,
        call_site=call_site,
        module=attempt(lambda: modules.module_of(call_site)),
    )
    if stats is not None:
        features.explain_finding(finding, values)
        if dtype_name(described) == "uint64" and not has_subject:
            finding.stats = _unsigned(stats)
    return finding


def _unsigned(stats: ValueStats) -> ValueStats:
    """They were read as int64, for which torch has kernels. Of many on both sides of 2^63, only a few are known."""
    distinct = {value % 2**64 for value in (*stats.distinct, stats.value, stats.least, stats.most)}
    return replace(stats, value=int(stats.value) % 2**64, distinct=distinct, least=min(distinct), most=max(distinct))


def of_live_call(check: Check, stats: ValueStats | None, call_site: CallSite) -> Finding:
    call, condition = check
    values, subject = condition.values, condition.subject
    passed_shape = attempt(lambda: call.passed_shape(condition, has_failed=True))
    finding = assemble(
        call.op_path,
        condition.requirement,
        stats,
        shape=values.shape,
        passed_shape=values.shape if passed_shape is None else passed_shape,
        described=TensorMeta.of(condition.described),
        has_subject=subject is not None,
        call_site=call_site,
        values=values,
    )
    if isinstance(subject, torch.Tensor) and attempt(lambda: finding.concerns_labels):
        classes = int(condition.high) + 1
        finding.layer = attempt(lambda: modules.layer_that_made(subject, classes))
        if finding.layer is None and condition.kind is Kind.INDEX:
            finding.layer = attempt(lambda: modules.last_layer_of_width(classes))
    return finding


CHUNK = 1 << 20
_RUN_UP = 16
_SMALLEST_MASK = 8  # pixels
_FLAT = 0.55  # the share of a mask's pixels that equal their neighbour
_PLACES = 32  # that are looked at


def value_stats(condition: Condition) -> ValueStats:
    """An exact count, on the CPU and a chunk at a time."""
    values = condition.values.detach()
    if condition.marked is None:
        values = compact(values)
    flat = values.reshape(-1)
    marked = None if condition.marked is None else condition.marked.reshape(-1)
    stats, count = ValueStats(), 0
    for start in range(0, len(flat), CHUNK):
        chunk = widened(flat[start : start + CHUNK].cpu())
        is_bad = condition.is_bad(chunk) if marked is None else marked[start : start + CHUNK].cpu()
        if not count and is_bad.any():
            first = int(torch.nonzero(is_bad, as_tuple=True)[0][0])
            stats.value, stats.position = chunk[first].item(), unravel(start + first, values.shape)
            stats.run_up = chunk[max(0, first - min((_RUN_UP, *stats.position[-1:]))) : first + 1].tolist()
        bad, valid = chunk[is_bad], chunk[~is_bad]
        count += len(bad)
        _add_bad(stats, bad)
        _add_valid(stats, valid if condition.ignore is None else valid[valid != condition.ignore])
    copies = condition.values.numel() // len(flat)
    stats.ignored = (len(flat) - count - stats.valid) * copies
    stats.count, stats.valid, stats.not_finite = count * copies, stats.valid * copies, stats.not_finite * copies
    if count and condition.kind in (Kind.LABEL, Kind.CLASS) and values.dim() >= 2:
        stats.lies_on_edges = _lies_on_edges(values[stats.position[:-2]].cpu().long(), condition, stats)
    return stats


def _lies_on_edges(mask: torch.Tensor, condition: Condition, stats: ValueStats) -> bool:
    """A thin class of its own, such as a lane or an outline, has one value and few others around it."""
    if min(mask.shape) < _SMALLEST_MASK or (mask[:, 1:] == mask[:, :-1]).float().mean() < _FLAT:
        return False
    places = torch.nonzero(condition.is_bad(mask) & (mask != 255), as_tuple=False)
    windows = (
        mask[max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3]
        for row, column in places[:: len(places) // _PLACES + 1].tolist()
    )
    kinds = sorted(len(set(window.reshape(-1).tolist())) for window in windows)
    return bool(kinds) and kinds[len(kinds) // 4] >= (3 if len(stats.distinct) > 2 else 4)


def _add_bad(stats: ValueStats, bad: torch.Tensor) -> None:
    if bad.is_floating_point():
        finite = bad[torch.isfinite(bad)]
        stats.not_finite += len(bad) - len(finite)
        bad = finite
    if len(bad):
        least, most = bad.min().item(), bad.max().item()
        stats.least, stats.most = min(stats.least, least), max(stats.most, most)
        if len(stats.distinct) <= FEW:
            stats.distinct.update([least] if least == most else bad.unique()[: FEW + 1].tolist())


def _add_valid(stats: ValueStats, valid: torch.Tensor) -> None:
    if len(valid):
        stats.valid += len(valid)
        stats.least_valid = min(stats.least_valid, valid.min().item())
        stats.most_valid = max(stats.most_valid, valid.max().item())
