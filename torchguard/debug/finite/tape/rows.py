"""The rows of the batch behind a NaN that an op made.

A bad row of a tensor that is still alive is traced back, as a span of addresses, through ops that keep rows apart.
It proves a sample if all that differs from one row to the next is that sample's own data.
"""

from __future__ import annotations

import heapq
import re
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from ....runtime import internals
from .. import ops
from . import Entry, Operand, View
from .playback import Playback, Seen, Span
from .trail import Suspect

_MOST_ROWS = 32
_MOST_LOOKS = 64  # for a tensor that is alive
_CONSTANTS = re.compile(r"^(new_)?(zeros|ones|full)(_like)?$|^(fill|zero|scalar_tensor)$")
_BY_ROWS_OF_FIRST = re.compile(
    r"^(mm|linear|convolution|conv\dd|layer_norm|(fused_)?rms_norm|group_norm|batch_norm_legit_no_training)$"
    r"|pool\dd|^upsample_|pad(\dd|_nd)$"
)
_BY_ROWS_OF_SECOND = ("addmm", "embedding")
_BY_ROWS_OF_ALL = re.compile(r"^(bmm|baddbmm)$|^scaled_dot_product")
# By the position of the argument that says along which dimensions they work.
_ALONG_DIMENSIONS = {
    **dict.fromkeys(("softmax", "safe_softmax", "log_softmax", "logsumexp", "cumsum", "cat", "stack", "gather"), 1),
    **dict.fromkeys(("sum", "mean", "var", "std", "amax", "amin", "max", "min", "any", "all"), 1),
    **dict.fromkeys(("norm", "vector_norm"), 2),
}


class Rows(NamedTuple):
    """The same rows of each of these tensors, which came from outside the tape."""

    tensors: Sequence[Tensor]
    numbers: Sequence[int]


def behind(playback: Playback, culprit: Suspect, ends: Sequence[Seen]) -> Rows | None:
    """None unless they are proven, and the fewer part of the batch. With most rows bad, the model is at fault."""
    witness = _witness(playback, culprit.seen, ends)
    if witness is None:
        return None
    seen, is_bad = witness
    found: dict[int, Sequence[Tensor]] = {}
    for row in _marked_rows(is_bad, culprit.used if seen is culprit.seen else None):
        tensors = next(iter(found.values()), ())
        if tensors and row * len(tensors[0]) // len(is_bad) in found:
            continue  # as in [batch x tokens, width]
        traced = _Tracer(playback, culprit.seen).trace(seen, _span_of(seen.entry.view, (row, row)))
        if traced is None or len(found) == _MOST_ROWS:
            return None
        found[traced.numbers[0]] = traced.tensors
    tensors = next(iter(found.values()), ())
    is_exact = culprit.is_all_guilty and (culprit.used is None or seen is culprit.seen)
    if not tensors or 2 * len(found) > len(tensors[0]) or (len(found) > 1 and not is_exact):
        return None
    return Rows(tensors, sorted(found))


def _marked_rows(is_bad: Tensor, used: Tensor | None) -> list[int]:
    marked = is_bad if used is None else is_bad.cpu() & used
    rows: list[int] = marked.reshape(len(marked), -1).any(1).nonzero().flatten().tolist()
    return rows


def _witness(playback: Playback, culprit: Seen, ends: Sequence[Seen]) -> tuple[Seen, Tensor] | None:
    """The bad elements of the culprit's result, or else of the first tensor after it that is alive."""
    trail, waiting = set(ends), list(ends)
    while waiting:
        earlier = (each for each in playback.inputs(waiting.pop()) if each.number >= culprit.number)
        fresh = {each for each in earlier if each.values.is_bad} - trail
        trail |= fresh
        waiting += fresh
    after = {culprit}
    for seen in sorted(trail, key=lambda seen: seen.number):
        if seen is not culprit and after.isdisjoint(playback.inputs(seen)):
            continue
        after.add(seen)
        tensor = playback.tensor_of(seen)
        tensor = _computed_again(playback, seen) if tensor is None and seen is culprit else tensor
        if tensor is not None and tensor.dim():
            return seen, tensor.isnan() if seen.values.has_nan else tensor.isinf()
        if len(after) > _MOST_LOOKS:
            break
    return None


def _computed_again(playback: Playback, seen: Seen) -> Tensor | None:
    if seen.call is None or seen.family not in ops.WITH_A_DOMAIN or seen.call.formula:
        return None
    given = [playback.tensor_given_as(each) if isinstance(each, Operand) else each for each in seen.call.arguments]
    if any(each is None for each in given):
        return None
    result: Tensor = getattr(torch, seen.family)(*given)
    return result if result.shape == seen.entry.view.shape else None


class _Tracer:
    def __init__(self, playback: Playback, culprit: Seen) -> None:
        self._playback, self._culprit = playback, culprit
        self._spans: dict[int, tuple[Seen, Span]] = {}
        self._waiting: list[int] = []  # a heap, with the latest entry first
        self._sources: list[tuple[Tensor, tuple[int, int] | None]] = []  # with the rows used. None stands for all
        self._is_lost = False

    def trace(self, start: Seen, span: Span) -> Rows | None:
        self._reach(start, span)
        while self._waiting and not self._is_lost:
            self._step_back(*self._spans.pop(-heapq.heappop(self._waiting)))
        by_row = {id(tensor): tensor for tensor, rows in self._sources if rows is not None}
        choices = {(len(tensor), *rows) for tensor, rows in self._sources if rows is not None}
        if self._is_lost or len(choices) != 1:
            return None
        ((size, first, last),) = choices
        mixes_rows = any(rows is None and tensor.shape[:1] == (size,) for tensor, rows in self._sources)
        return None if mixes_rows or first != last else Rows(list(by_row.values()), [first])

    def _reach(self, seen: Seen, span: Span) -> None:
        if seen.number in self._spans:
            other = self._spans[seen.number][1]
            span = Span(min(span.start, other.start), max(span.end, other.end))
        else:
            heapq.heappush(self._waiting, -seen.number)
        self._spans[seen.number] = seen, span

    def _step_back(self, seen: Seen, span: Span) -> None:
        entry, inputs = seen.entry, self._playback.inputs(seen)
        is_after_the_culprit = seen.number > self._culprit.number
        if not is_after_the_culprit and self._is_from_outside(seen) and self._add_source(entry, span):
            return
        if entry.call is None:
            writers = [each for each in inputs if span.meets(Span.of(each.entry.view))]
            self._is_lost |= not writers and entry.view.shape.numel() > 1
            self._is_lost |= len(inputs) > 1 and not is_after_the_culprit  # its rows were filled in different ways
            for writer in writers:
                self._reach(writer, span)
            return
        if not entry.call.operands:  # such as noise, or a count
            self._is_lost |= not (_CONSTANTS.match(seen.family) or span.holds(Span.of(entry.view)))
        self._is_lost |= entry.call.has_hidden_operand
        rows = _rows_of(entry.view, span)
        for operand in entry.call.operands:
            given = self._playback.of_operand(operand)
            if is_after_the_culprit and not (given and given.values.is_bad):
                continue
            part = _span_of(operand.view, rows if _keeps_rows_apart(seen, operand) else None)
            if operand.ledger.is_parameter:  # with a row for each sample, it may be the one that differs
                self._is_lost |= part != Span.of(operand.view)
            elif given is not None:
                self._reach(given, part)
            else:  # integers from outside, unless the tape has forgotten them
                self._is_lost |= operand.number is not None or not self._add_source(operand, part)

    def _is_from_outside(self, seen: Seen) -> bool:
        """Or a copy of such a tensor, since the program may have let go of a batch once it was on the GPU."""
        if seen.call is not None and not (seen.family in ops.COPIES and seen.entry.is_whole):
            return False
        return not seen.entry.ledger.is_parameter and all(map(self._is_from_outside, self._playback.inputs(seen)))

    def _add_source(self, place: Entry | Operand, span: Span) -> bool:
        holders = [each for each in self._playback.tensors_on(place.ledger) if Span.of(View.of(each)).holds(span)]
        if not holders:
            return False
        tensor = max(holders, key=lambda each: (each.numel(), internals.tensors.view_base(each) is None))
        rows = _rows_of(View.of(tensor), span)
        self._sources.append((tensor, None if rows == (0, tensor.shape[:1].numel() - 1) else rows))
        return True


def _keeps_rows_apart(seen: Seen, operand: Operand) -> bool:
    """Whether row i of the result depends on no other row of this operand."""
    assert seen.call is not None
    shape, own_shape, arguments = seen.entry.view.shape, operand.view.shape, seen.call.arguments
    if not shape or own_shape[:1] != shape[:1]:
        return False
    if seen.call.plan.is_pointwise or _BY_ROWS_OF_ALL.search(seen.family):
        return len(own_shape) == len(shape)
    if seen.family in _ALONG_DIMENSIONS:
        dims: Any = next(iter(arguments[_ALONG_DIMENSIONS[seen.family] :]), None)
        dims = dims if type(dims) is list else [dims]
        return bool(dims) and all(type(dim) is int and dim not in (0, -len(own_shape)) for dim in dims)
    is_in_evaluation = seen.family == "batch_norm" and arguments[5] is False
    if _BY_ROWS_OF_FIRST.search(seen.family) or is_in_evaluation:
        is_normed_as_a_whole = seen.family.endswith(("layer_norm", "rms_norm")) and len(arguments[1]) == len(own_shape)
        return operand is arguments[0] and len(own_shape) > 1 and not is_normed_as_a_whole
    return seen.family in _BY_ROWS_OF_SECOND and operand is arguments[1]


def _rows_of(view: View, span: Span) -> tuple[int, int] | None:
    """The first and the last that lie in the span. None unless each row has a stretch of memory to itself."""
    if not view.shape:
        return None
    first_row, step = _span_of(view, (0, 0)), view.strides[0] * view.dtype.itemsize
    if step < first_row.end - first_row.start:
        return None
    first = max((span.start - first_row.end) // step + 1, 0)
    last = min((span.end - 1 - first_row.start) // step, view.shape[0] - 1)
    return (first, last) if first <= last else None


def _span_of(view: View, rows: tuple[int, int] | None) -> Span:
    if rows is None:
        return Span.of(view)
    first, last = rows
    address = view.address + first * view.strides[0] * view.dtype.itemsize
    return Span.of(view._replace(shape=torch.Size([last - first + 1, *view.shape[1:]]), address=address))
