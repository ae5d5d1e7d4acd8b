"""Follows a NaN or inf back along the tape, to the op that made it from finite inputs, and says why it did."""

from __future__ import annotations

import math
import re
import weakref
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from ...explain import modules
from ...explain.non_finite import Phase, Source
from ...explain.text import Fact, number, summary
from ...runtime import internals
from . import eager, search, tape
from .tape import Note

_ONLY_COPY = {"copy", "to_copy", "clone", "cat", "stack", "index", "index_select", "gather", "embedding", "where"}


class _Seen(NamedTuple):
    """A note, with its extremes read."""

    number: int
    note: Note
    least: float
    most: float

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.most)

    @property
    def is_bad(self) -> bool:
        return not (math.isfinite(self.least) and math.isfinite(self.most))

    @property
    def inner_op(self) -> str:
        return re.sub(r"^_|^native_|^cudnn_|_$|_forward$|^linalg_", "", self.note.op.overloadpacket.__name__)

    @property
    def op(self) -> str:
        """For a backward op, the forward op that it belongs to."""
        return search.op_named(self.note.node) if self.note.node else self.inner_op


def _read(writer: Any) -> Iterator[_Seen]:
    """The latest note of a storage, and those that wrote its other parts."""
    while isinstance(writer, int) and (note := tape.note_numbered(writer)):
        yield _Seen(writer, note, *(extreme.item() for extreme in note.extremes))
        writer = note.rest_of_storage


def _inputs(seen: _Seen) -> list[_Seen]:
    """One for each input: of several writers, the worst."""
    writers = (list(_read(each)) for each in seen.note.inputs)
    return [max(each, key=lambda one: (one.has_nan, one.is_bad)) for each in writers if each]


def _bad_parameter(seen: _Seen) -> Tensor | None:
    parameters = (each() for each in seen.note.inputs if isinstance(each, weakref.ref))
    return next((each for each in parameters if search.is_bad(each)), None)


def _is_a_mask(seen: _Seen) -> bool:
    """Whether its -inf goes back to a constant, or came in from outside."""
    if seen.has_nan or seen.most == math.inf:
        return False
    while not seen.note.was_asked_for and (earlier := [each for each in _inputs(seen) if each.is_bad]):
        seen = earlier[0]
    return seen.note.was_asked_for or seen.note.op is None


def follow(tensor: Tensor) -> Source | None:
    """None if the tape does not show it."""
    here = next((each for each in _read(tape.writer_of(internals.tensors.local_part(tensor))) if each.is_bad), None)
    first_nan = None  # where an inf became the NaN
    while here is not None:
        if (parameter := _bad_parameter(here)) is not None:
            return search.of_parameter(parameter, modules.all_models())
        inputs = _inputs(here)
        bad = sorted((each for each in inputs if each.is_bad), key=lambda each: not each.has_nan)
        if not (bad and bad[0].has_nan):
            culprits = [each for each in bad if not _is_a_mask(each)]
            if bad and not culprits and not here.has_nan and here.most < math.inf and not here.note.was_asked_for:
                culprits = bad  # the mask itself is on its way to the loss
            if not culprits:
                return _source(here, inputs, first_nan)
            bad, first_nan = culprits, (here if here.has_nan else first_nan)
        here = bad[0]
    return None


def _source(seen: _Seen, inputs: list[_Seen], first_nan: _Seen | None) -> Source | None:
    note, value = seen.note, "NaN" if seen.has_nan else "inf"
    later: list[Fact] = []
    if first_nan is not None:
        place = f", at {sites[0]}" if first_nan.note.origin and (sites := first_nan.note.origin.sites()) else ""
        later = [("then", f"the inf became NaN in {_name(first_nan)}{place}: {_why(first_nan, _inputs(first_nan))}")]
    if note.op is None:
        tensor = next((each for at, each in tape.outside if at == seen.number), None)
        if eager.compiled_code_may_run_unseen() or (tensor is not None and _is_computed(tensor)):
            return None  # by a kernel that is not an op, such as a compiled one
        what = f"an input{'' if tensor is None else f', {summary(tensor)},'} already holds {value}"
        return Source(Phase.INPUT, what, more=later, tensor=tensor, advice=search.CHECK_THE_DATA)
    is_narrowing = any(torch.finfo(each.note.extremes[0].dtype).max > _largest(seen) for each in inputs)
    if seen.inner_op in _ONLY_COPY and not (is_narrowing or note.was_asked_for) and inputs:
        return None  # something wrote to its input unseen: another rank, or a kernel that is not an op
    module = modules.module_of(note.origin) if note.origin else None
    what = f"{_name(seen)}{f', in {module},' if module else ''} made {value}: {_why(seen, inputs)}"
    lines = note.origin.sites() if note.origin else []
    return Source(Phase.BACKWARD if note.node else Phase.FORWARD, what, seen.op, module, lines, later, advice=None)


def _is_computed(tensor: Tensor) -> bool:
    """Whether autograd saw it made by more than a view."""
    base = internals.tensors.view_base(tensor)
    return (tensor if base is None else base).grad_fn is not None


def _name(seen: _Seen) -> str:
    return f"the backward pass of {seen.op}" if seen.note.node else seen.op


def _largest(seen: _Seen) -> float:
    return torch.finfo(seen.note.extremes[0].dtype).max


def _why(seen: _Seen, inputs: list[_Seen]) -> str:
    op, dtype = seen.inner_op, str(seen.note.extremes[0].dtype).rpartition(".")[2]
    first, last = (inputs[0], inputs[-1]) if inputs else (None, None)
    overflow = f"overflow of {dtype}, whose largest value is {_largest(seen):.6g}"
    if any(each.is_bad for each in inputs):
        if "softmax" in op or "attention" in op or op == "logsumexp":
            has_plus = any(each.most == math.inf for each in inputs)
            return "softmax of +inf" if has_plus else "a softmax row that is all -inf, as when every key is masked"
        if op == "div":
            return "inf / inf"
        if re.search("mm$|convolution|^dot", op):
            return "inf - inf, or 0 x inf"
        return (
            "0 x inf"
            if op == "mul" or op.endswith("backward")
            else "inf - inf"
            if re.search("add|sub|sum|mean|norm|var|std|loss", op)
            else f"{op} of inf"
        )
    if seen.note.was_asked_for:
        return "it was asked to write that value"
    touches_zero = last is not None and 0 in (last.least, last.most)
    if seen.note.node and op in ("div", "pow", "reciprocal", "rsqrt") and not (dtype == "float16" and not touches_zero):
        return f"its derivative is infinite at {'0' if touches_zero or op != 'div' else 'this value'}"
    least = f" (the least is {number(first.least)})" if first else ""
    if op in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "xlogy"):
        return f"{op} of a negative number{least}" if seen.has_nan else f"{op} of {-1 if op == 'log1p' else 0}"
    if op in ("acos", "asin", "atanh", "acosh", "logit", "erfinv"):
        return f"{op} outside its domain" + (
            f" (its input runs from {number(first.least)} to {number(first.most)})" if first else ""
        )
    if op == "pow" and (seen.has_nan or touches_zero):
        return (
            f"a fractional power of a negative number{least}"
            if seen.has_nan
            else f"a negative power of 0, or {overflow}"
        )
    if op in ("div", "reciprocal"):
        return "0/0" if seen.has_nan else "division by 0" if touches_zero else f"division by 0, or {overflow}"
    if seen.has_nan and re.search("mean|var|std|nll_loss", op):
        return "0/0, from too few elements" + ", as when every target is ignored" * ("nll" in op)
    return f"{overflow}, inside the op" if seen.has_nan else overflow
