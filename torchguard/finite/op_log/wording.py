"""What the op log shows of a NaN or inf, as a source."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, Sequence

from torch import Tensor

from ...introspect import modules
from ...introspect.modules import Located
from ...messages.text import Fact, listing, summary
from ...runtime import dispatch_modes, job
from ...runtime.tensors import TensorMeta
from .. import weights
from ..source import CHECK_THE_DATA, Phase, Source, kind_of, one_of
from . import MEASURED, OpLog, reasons, rows
from .backtrace import Backtrace, Suspect
from .reader import LoggedValue, LogReader

_MOST_SOURCES = 16
_MOST_REPEATS = 3
_UNSEEN_WRITERS = "numpy, a custom kernel or another thread"


def source_of(op_log: OpLog, reader: LogReader, tensors: Sequence[Tensor]) -> Source | None:
    """Of the first bad value to reach any of the tensors. None if the op log does not show it."""
    return _behind(op_log, reader, [reader.of_tensor(tensor) for tensor in tensors])


def source_of_gradients(op_log: OpLog, reader: LogReader, gradients: Sequence[Tensor]) -> Source | None:
    """No backtrace leads through a collective, so this rank's own part is followed from where it entered one."""
    if not (job.has_other_ranks() and op_log.sent()):
        return source_of(op_log, reader, gradients)
    own = [logged for operand in op_log.sent() if (logged := reader.of_operand(operand)) and logged.values.is_bad]
    if own:
        return _behind(op_log, reader, own)
    later = source_of(op_log, reader, gradients)
    elsewhere = Source(Phase.BACKWARD, "another rank, since this rank's own gradients were finite", advice=None)
    return later if later and later.op else elsewhere


def _behind(op_log: OpLog, reader: LogReader, found: Sequence[LoggedValue | None]) -> Source | None:
    ends = [logged for logged in found if logged and logged.values.is_bad]
    if not ends:
        return None
    diagnosis, builder = Backtrace(reader).follow(ends), _SourceBuilder(reader)
    by_line = collections.defaultdict(list)
    for suspect in diagnosis.suspects:
        by_line[_line_of(suspect.logged)].append(suspect)
    sources = [builder.of_line(suspects) for suspects in list(by_line.values())[:_MOST_SOURCES]]
    if not diagnosis.is_complete:
        sources.append(None)
    if not any(sources):
        return None
    if len(sources) > 1:
        return one_of([source or Source(Phase.FORWARD, "an op that was not seen") for source in sources])
    (source,), first = sources, diagnosis.suspects[0]
    if source and source.phase is Phase.FORWARD and source.op and len(diagnosis.suspects) == 1:
        source.rows = rows.behind(reader, first, ends)
    if source and source.op and len(diagnosis.suspects) == 1:
        source.passes_since = max(
            op_log.backward_passes_since(first.logged.number) - (source.phase is Phase.FORWARD), 0
        )
    return source


def _line_of(logged: LoggedValue) -> Any:
    """The same for one line of code in several layers."""
    if logged.call is None:
        return logged.entry.storage_info
    return logged.op, logged.call.formula, tuple(logged.call.call_site.sites()[:1] if logged.call.call_site else ())


class _SourceBuilder:
    def __init__(self, reader: LogReader) -> None:
        self._reader = reader

    def of_line(self, suspects: Sequence[Suspect]) -> Source | None:
        first, *later = suspects
        if first.logged.call is None:
            source = self._of_snapshot(first if not later else first._replace(is_all_guilty=False))
        else:
            source = self._of_op(first)
            if source and later:
                source.more.append(("again", _repeats(later, self._reader)))
        if source and first.became_nan_in:
            maker = first.became_nan_in
            why = reasons.of_infinite_inputs(maker, self._reader.inputs(maker))
            source.more.append(("then", f"the inf became NaN in {_name(maker)}{_at(maker)}: {why}"))
        return source

    def _of_op(self, suspect: Suspect) -> Source | None:
        logged, reader = suspect.logged, self._reader
        assert logged.call is not None
        inputs = [each for each in reader.inputs(logged) if each.entry.view.dtype in MEASURED]
        kind, module = suspect.kind, _module_of(logged, reader)
        subject = f"{_name(logged)}{f', in {module},' if module else ''}"
        source = Source(_phase_of(logged), "", logged.op, module, lines=_lines_of(logged), advice=None)
        if suspect.mask is not None:
            source.what = f"{subject} made NaN: {reasons.of_infinite_inputs(logged, inputs)}"
            source.more.append(self._about_mask(suspect.mask))
            return source
        if reasons.was_handed_it(logged):
            what = f"{subject} was given a Python number that was already not finite, as `.item()` of a NaN is"
            return Source(source.phase, what, more=_facts_at(logged), advice="Look at where that number is computed.")
        is_known = reader.knows_every_input(logged) or logged.of_own_making is not None
        why = reasons.of_finite_inputs(logged, inputs) if is_known else None
        if why is not None:
            return dataclasses.replace(source, what=f"{subject} made {kind}: {why}")
        gave = f"{subject} gave {logged.values.kind}"
        if not is_known:
            what = f"not known. {gave}, but it has an input that could not be watched, or was made too long ago"
        elif reasons.cannot_have_made_it(logged):
            what = f"not known. {gave}, which it cannot make from its inputs as they were last seen. "
            what += f"Something has written to one since, such as {_UNSEEN_WRITERS}"
        else:
            return dataclasses.replace(
                source, what=f"{gave} from finite inputs, for a reason that their values do not show"
            )
        return dataclasses.replace(source, what=what, op=None, module=None, lines=(), more=_facts_at(logged))

    def _of_snapshot(self, suspect: Suspect) -> Source | None:
        logged, reader = suspect.logged, self._reader
        entry, tensor, kind = logged.entry, reader.tensor_of(logged), suspect.kind
        if tensor is not None and suspect.used is not None:
            kind = kind_of(tensor.cpu()[suspect.used])
        if (held := weights.of_memory(reader.tensors_on(entry.storage_info), reader.models)) is not None:
            return held
        described = _summary_of(logged)
        writers = reader.inputs(logged)
        unfilled = next((each for each in writers if each.entry.extremes is None), None)
        if unfilled is not None:
            what = f"memory from {unfilled.op}, {described}, holds {kind} that no op has written. "
            what += "It was never filled, or a custom kernel wrote that"
            return Source(
                _phase_of(unfilled), what, None, _module_of(unfilled, reader), _lines_of(unfilled), advice=None
            )
        if any(each.call for each in writers):
            others = f"{_UNSEEN_WRITERS}{', or it came from another rank' * job.has_other_ranks()}"
            what = f"a tensor, {described}, holds {kind} that no op has written. It was written by {others}"
            phase = _phase_of(writers[0]) if entry.was_computed else Phase.INPUT
            return Source(phase, what, tensor=tensor if phase is Phase.INPUT else None, advice=None)
        if entry.was_computed or dispatch_modes.compiled_code_may_run_unseen():
            return None  # by a kernel that is not an op, such as a compiled one, or too long ago
        return Source(
            Phase.INPUT,
            f"an input, {described}, already holds {kind}",
            advice=CHECK_THE_DATA,
            tensor=reader.copy_of(logged) if tensor is None else tensor,
            used=suspect.used,
            is_all_guilty=suspect.is_all_guilty,
        )

    def _about_mask(self, mask: LoggedValue) -> Fact:
        if mask.call is not None:
            return "mask", f"the inf was put there by {_name(mask)}{_at(mask)}"
        held = weights.of_memory(self._reader.tensors_on(mask.entry.storage_info), self._reader.models)
        return "mask", held.what if held else f"the -inf came from an input, {_summary_of(mask)}"


def _repeats(later: Sequence[Suspect], reader: LogReader) -> str:
    layers = dict.fromkeys(module.name for each in later[:_MOST_REPEATS] if (module := _module_of(each.logged, reader)))
    where = f", as in {listing(list(layers))}" if layers else ""
    return f"that is the first call of this line to do so. {len(later):,} more did{where}"


def _name(logged: LoggedValue) -> str:
    if logged.is_in_a_formula:
        return f"the backward pass of {logged.op}"
    return f"{logged.op}{' (in a hook or a custom backward method)' * (_phase_of(logged) is Phase.BACKWARD)}"


def _phase_of(logged: LoggedValue) -> Phase:
    return Phase.BACKWARD if logged.call and logged.call.formula else Phase.FORWARD


def _summary_of(logged: LoggedValue) -> str:
    assert logged.entry.extremes is not None
    return summary(TensorMeta(logged.entry.view.shape, logged.entry.view.dtype, logged.entry.extremes[0].device))


def _module_of(logged: LoggedValue, reader: LogReader) -> Located | None:
    return modules.module_of(logged.call.call_site, reader.models) if logged.call and logged.call.call_site else None


def _lines_of(logged: LoggedValue) -> Sequence[Any]:
    return logged.call.call_site.sites() if logged.call and logged.call.call_site else ()


def _at(logged: LoggedValue) -> str:
    return "".join(f", at {site}" for site in _lines_of(logged)[:1])


def _facts_at(logged: LoggedValue) -> list[Fact]:
    return [("seen at", site.with_source()) for site in _lines_of(logged)[:1]]
