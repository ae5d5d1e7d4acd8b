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

from ...runtime import internals
from .. import ops
from . import Entry, LoggedInput, View
from .backtrace import Suspect
from .reader import LoggedValue, LogReader, Span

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
    """The same rows of each of these tensors, which came from outside the op log."""

    tensors: Sequence[Tensor]
    numbers: Sequence[int]


def behind(reader: LogReader, culprit: Suspect, ends: Sequence[LoggedValue]) -> Rows | None:
    """None unless they are proven, and the fewer part of the batch. With most rows bad, the model is at fault."""
    alive = _first_alive(reader, culprit.logged, ends)
    if alive is None:
        return None
    logged, is_bad = alive
    found: dict[int, Sequence[Tensor]] = {}
    for row in _marked_rows(is_bad, culprit.used if logged is culprit.logged else None):
        tensors = next(iter(found.values()), ())
        if tensors and row * len(tensors[0]) // len(is_bad) in found:
            continue  # as in [batch x tokens, width]
        traced = _Tracer(reader, culprit.logged).trace(logged, _span_of(logged.entry.view, (row, row)))
        if traced is None or len(found) == _MOST_ROWS:
            return None
        found[traced.numbers[0]] = traced.tensors
    tensors = next(iter(found.values()), ())
    is_exact = culprit.is_all_guilty and (culprit.used is None or logged is culprit.logged)
    if not tensors or 2 * len(found) > len(tensors[0]) or (len(found) > 1 and not is_exact):
        return None
    return Rows(tensors, sorted(found))


def _marked_rows(is_bad: Tensor, used: Tensor | None) -> list[int]:
    marked = is_bad if used is None else is_bad.cpu() & used
    rows: list[int] = marked.reshape(len(marked), -1).any(1).nonzero().flatten().tolist()
    return rows


def _first_alive(
    reader: LogReader, culprit: LoggedValue, ends: Sequence[LoggedValue]
) -> tuple[LoggedValue, Tensor] | None:
    """The bad elements of the culprit's result, or else of the first tensor after it that is alive."""
    reached, waiting = set(ends), list(ends)
    while waiting:
        earlier = (each for each in reader.inputs(waiting.pop()) if each.number >= culprit.number)
        fresh = {each for each in earlier if each.values.is_bad} - reached
        reached |= fresh
        waiting += fresh
    after = {culprit}
    for logged in sorted(reached, key=lambda logged: logged.number):
        if logged is not culprit and after.isdisjoint(reader.inputs(logged)):
            continue
        after.add(logged)
        tensor = reader.tensor_of(logged)
        tensor = _computed_again(reader, logged) if tensor is None and logged is culprit else tensor
        if tensor is not None and tensor.dim():
            return logged, tensor.isnan() if logged.values.has_nan else tensor.isinf()
        if len(after) > _MOST_LOOKS:
            break
    return None


def _computed_again(reader: LogReader, logged: LoggedValue) -> Tensor | None:
    if logged.call is None or logged.family not in ops.WITH_A_DOMAIN or logged.call.formula:
        return None
    given = [reader.tensor_given_as(each) if isinstance(each, LoggedInput) else each for each in logged.call.arguments]
    if any(each is None for each in given):
        return None
    result: Tensor = getattr(torch, logged.family)(*given)
    return result if result.shape == logged.entry.view.shape else None


class _Tracer:
    def __init__(self, reader: LogReader, culprit: LoggedValue) -> None:
        self._reader, self._culprit = reader, culprit
        self._spans: dict[int, tuple[LoggedValue, Span]] = {}
        self._waiting: list[int] = []  # a heap, with the latest entry first
        self._sources: list[tuple[Tensor, tuple[int, int] | None]] = []  # with the rows used. None stands for all
        self._is_lost = False

    def trace(self, start: LoggedValue, span: Span) -> Rows | None:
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

    def _reach(self, logged: LoggedValue, span: Span) -> None:
        if logged.number in self._spans:
            other = self._spans[logged.number][1]
            span = Span(min(span.start, other.start), max(span.end, other.end))
        else:
            heapq.heappush(self._waiting, -logged.number)
        self._spans[logged.number] = logged, span

    def _step_back(self, logged: LoggedValue, span: Span) -> None:
        entry, inputs = logged.entry, self._reader.inputs(logged)
        is_after_the_culprit = logged.number > self._culprit.number
        if not is_after_the_culprit and self._is_from_outside(logged) and self._add_source(entry, span):
            return
        if entry.call is None:
            writers = [each for each in inputs if span.meets(Span.of(each.entry.view))]
            self._is_lost |= not writers and entry.view.shape.numel() > 1
            self._is_lost |= len(inputs) > 1 and not is_after_the_culprit  # its rows were filled in different ways
            for writer in writers:
                self._reach(writer, span)
            return
        if not entry.call.operands:  # such as noise, or a count
            self._is_lost |= not (_CONSTANTS.match(logged.family) or span.holds(Span.of(entry.view)))
        self._is_lost |= entry.call.has_hidden_operand
        rows = _rows_of(entry.view, span)
        for operand in entry.call.operands:
            given = self._reader.of_operand(operand)
            if is_after_the_culprit and not (given and given.values.is_bad):
                continue
            part = _span_of(operand.view, rows if _keeps_rows_apart(logged, operand) else None)
            if operand.storage_info.is_parameter:  # with a row for each sample, it may be the one that differs
                self._is_lost |= part != Span.of(operand.view)
            elif given is not None:
                self._reach(given, part)
            else:  # integers from outside, unless the op log has forgotten them
                self._is_lost |= operand.number is not None or not self._add_source(operand, part)

    def _is_from_outside(self, logged: LoggedValue) -> bool:
        """Or a copy of such a tensor, since the program may have let go of a batch once it was on the GPU."""
        if logged.call is not None and not (logged.family in ops.COPIES and logged.entry.is_whole):
            return False
        return not logged.entry.storage_info.is_parameter and all(
            map(self._is_from_outside, self._reader.inputs(logged))
        )

    def _add_source(self, place: Entry | LoggedInput, span: Span) -> bool:
        holders = [each for each in self._reader.tensors_on(place.storage_info) if Span.of(View.of(each)).holds(span)]
        if not holders:
            return False
        tensor = max(holders, key=lambda each: (each.numel(), internals.tensors.view_base(each) is None))
        rows = _rows_of(View.of(tensor), span)
        self._sources.append((tensor, None if rows == (0, tensor.shape[:1].numel() - 1) else rows))
        return True


def _keeps_rows_apart(logged: LoggedValue, operand: LoggedInput) -> bool:
    """Whether row i of the result depends on no other row of this operand."""
    assert logged.call is not None
    shape, own_shape, arguments = logged.entry.view.shape, operand.view.shape, logged.call.arguments
    if not shape or own_shape[:1] != shape[:1]:
        return False
    if logged.call.plan.is_pointwise or _BY_ROWS_OF_ALL.search(logged.family):
        return len(own_shape) == len(shape)
    if logged.family in _ALONG_DIMENSIONS:
        dims: Any = next(iter(arguments[_ALONG_DIMENSIONS[logged.family] :]), None)
        dims = dims if type(dims) is list else [dims]
        return bool(dims) and all(type(dim) is int and dim not in (0, -len(own_shape)) for dim in dims)
    is_in_evaluation = logged.family == "batch_norm" and arguments[5] is False
    if _BY_ROWS_OF_FIRST.search(logged.family) or is_in_evaluation:
        is_normed_as_a_whole = logged.family.endswith(("layer_norm", "rms_norm")) and len(arguments[1]) == len(
            own_shape
        )
        return operand is arguments[0] and len(own_shape) > 1 and not is_normed_as_a_whole
    return logged.family in _BY_ROWS_OF_SECOND and operand is arguments[1]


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
