"""Follows a NaN or inf back along the tape, to the op that made it from finite inputs, and says why it did."""

from __future__ import annotations

import functools
import math
import re
from typing import Iterator, NamedTuple

import torch
from torch import Tensor

from ...explain import modules
from ...explain.non_finite import Phase, Source
from ...explain.text import Fact, number, summary
from ...runtime import internals
from . import eager, search, tape
from .tape import Entry, OpCall, Outsider, ParameterAt, Tape, Writer

_WHOLE_COPIES = {"copy", "to_copy", "clone"}
_ONLY_COPY = {*_WHOLE_COPIES, "cat", "stack", "index", "index_select", "gather", "embedding", "where"}
_NO_CALL = OpCall(op=None, inputs=(), origin=None, formula=None, was_asked_for=False)


class _Seen(NamedTuple):
    """An entry, with its extremes read."""

    number: int
    entry: Entry
    least: float
    most: float

    @property
    def call(self) -> OpCall:
        return self.entry.made_by if isinstance(self.entry.made_by, OpCall) else _NO_CALL

    @property
    def dtype(self) -> torch.dtype:
        return self.entry.least.dtype

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.most)

    @property
    def is_bad(self) -> bool:
        return not (math.isfinite(self.least) and math.isfinite(self.most))

    @property
    def inner_op(self) -> str:
        return re.sub(r"^_|^native_|^cudnn_|_$|_forward$|^linalg_", "", self.call.op.overloadpacket.__name__)

    @property
    def op(self) -> str:
        """For a backward op, the forward op that it belongs to."""
        return search.op_named(self.call.formula) if self.call.formula else self.inner_op


class Trail:
    """For one failure."""

    def __init__(self, along: Tape) -> None:
        self._tape = along

    def follow(self, tensor: Tensor) -> Source | None:
        """None if the tape does not show it."""
        writers = self._read(tape.writer_of(internals.tensors.local_part(tensor)))
        here = next((seen for seen in writers if seen.is_bad), None)
        first_nan = None  # where an inf became the NaN
        passed: list[_Seen] = []
        while here is not None:
            if (parameter := self._bad_parameter(here)) is not None:
                return search.of_parameter(parameter, modules.all_models())
            bad = sorted((seen for seen in self._inputs(here) if seen.is_bad), key=lambda seen: not seen.has_nan)
            if not (bad and bad[0].has_nan):
                culprits = [seen for seen in bad if not self._is_a_mask(seen)]
                if bad and not culprits and not here.has_nan and here.most < math.inf and not here.call.was_asked_for:
                    culprits = bad  # the mask itself is on its way to the loss
                if not culprits:
                    return self._source(here, passed, first_nan)
                bad, first_nan = culprits, (here if here.has_nan else first_nan)
            passed.append(here)
            here = bad[0]
        return None

    @functools.cached_property
    def _live_tensors(self) -> list[tuple[int, Tensor]]:
        return list(tape.live_tensors())

    @functools.cached_property
    def _bad_parameters(self) -> list[Tensor]:
        parameters = (tensor for _, tensor in self._live_tensors if type(tensor) is torch.nn.Parameter)
        return [parameter for parameter in parameters if search.is_bad(parameter)]

    def _read(self, writer: Writer | None) -> Iterator[_Seen]:
        """The latest entry of a storage, and those that wrote its other parts."""
        while isinstance(writer, int) and (entry := self._tape.entry(writer)):
            yield _Seen(writer, entry, entry.least.item(), entry.most.item())
            writer = entry.rest_of_storage

    def _inputs(self, seen: _Seen) -> list[_Seen]:
        """One for each input: of several writers, the worst."""
        by_input = (list(self._read(writer)) for writer in seen.call.inputs)
        return [max(writers, key=lambda one: (one.has_nan, one.is_bad)) for writers in by_input if writers]

    def _bad_parameter(self, seen: _Seen) -> Tensor | None:
        for address in (writer.address for writer in seen.call.inputs if isinstance(writer, ParameterAt)):
            for parameter in self._bad_parameters:
                if parameter.data_ptr() <= address < parameter.data_ptr() + parameter.nbytes:
                    return parameter
        return None

    def _is_a_mask(self, seen: _Seen) -> bool:
        """Whether its -inf goes back to a constant, or came in from outside."""
        if seen.has_nan or seen.most == math.inf:
            return False
        while not seen.call.was_asked_for and (earlier := [one for one in self._inputs(seen) if one.is_bad]):
            seen = earlier[0]
        return seen.call.was_asked_for or isinstance(seen.entry.made_by, Outsider)

    def _source(self, seen: _Seen, passed: list[_Seen], first_nan: _Seen | None) -> Source | None:
        made_by, value = seen.entry.made_by, "NaN" if seen.has_nan else "inf"
        later = [] if first_nan is None else [self._how_it_became_nan(first_nan)]
        if isinstance(made_by, Outsider):
            if made_by.is_computed or eager.compiled_code_may_run_unseen():
                return None  # by a kernel that is not an op, such as a compiled one
            what = f"an input, {summary(made_by.outline)}, already holds {value}"
            tensor = self._input_or_its_copy(seen.number, made_by, passed)
            return Source(Phase.INPUT, what, more=later, tensor=tensor, advice=search.CHECK_THE_DATA)
        inputs = self._inputs(seen)
        is_narrowing = any(_largest(one) > _largest(seen) for one in inputs)
        if seen.inner_op in _ONLY_COPY and not (is_narrowing or made_by.was_asked_for) and inputs:
            return None  # something wrote to its input unseen: another rank, or a kernel that is not an op
        module = modules.module_of(made_by.origin) if made_by.origin else None
        what = f"{_name(seen)}{f', in {module},' if module else ''} made {value}: {_why(seen, inputs)}"
        lines = made_by.origin.sites() if made_by.origin else []
        phase = Phase.BACKWARD if made_by.formula else Phase.FORWARD
        return Source(phase, what, seen.op, module, lines=lines, more=later, advice=None)

    def _how_it_became_nan(self, seen: _Seen) -> Fact:
        place = f", at {sites[0]}" if seen.call.origin and (sites := seen.call.origin.sites()) else ""
        return "then", f"the inf became NaN in {_name(seen)}{place}: {_why(seen, self._inputs(seen))}"

    def _input_or_its_copy(self, number: int, outsider: Outsider, passed: list[_Seen]) -> Tensor | None:
        """The program may have let go of a batch once it was on the GPU."""
        alike = [(writer, tensor) for writer, tensor in self._live_tensors if tensor.shape == outsider.outline.shape]
        for writer, tensor in alike:
            if writer == number and tensor.data_ptr() == outsider.address:
                return tensor
        copy = passed[-1] if passed and passed[-1].inner_op in _WHOLE_COPIES else None
        return next((tensor for writer, tensor in alike if copy and writer == copy.number), None)


def _name(seen: _Seen) -> str:
    return f"the backward pass of {seen.op}" if seen.call.formula else seen.op


def _largest(seen: _Seen) -> float:
    return torch.finfo(seen.dtype).max


def _why(seen: _Seen, inputs: list[_Seen]) -> str:
    op, dtype = seen.inner_op, str(seen.dtype).rpartition(".")[2]
    first, last = (inputs[0], inputs[-1]) if inputs else (None, None)
    overflow = f"overflow of {dtype}, whose largest value is {_largest(seen):.6g}"
    if any(one.is_bad for one in inputs):
        if "softmax" in op or "attention" in op or op == "logsumexp":
            has_plus = any(one.most == math.inf for one in inputs)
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
    if seen.call.was_asked_for:
        return "it was asked to write that value"
    touches_zero = last is not None and 0 in (last.least, last.most)
    if (
        seen.call.formula
        and op in ("div", "pow", "reciprocal", "rsqrt")
        and not (dtype == "float16" and not touches_zero)
    ):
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
