"""What the tape shows of a NaN or inf, as a source."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, Sequence

from torch import Tensor

from ....explain import modules
from ....explain.modules import Located
from ....explain.non_finite import CHECK_THE_DATA, Phase, Source, kind_of, one_of
from ....explain.text import Fact, listing, summary
from ....runtime import dispatch_modes, job
from ....runtime.tensors import Outline
from .. import holders
from . import MEASURED, Tape, reasons, rows
from .playback import Playback, Seen
from .trail import Suspect, Trail

_MOST_SOURCES = 16
_MOST_REPEATS = 3
_UNSEEN_WRITERS = "numpy, a custom kernel or another thread"


def source_of(tape: Tape, playback: Playback, tensors: Sequence[Tensor]) -> Source | None:
    """Of the first bad value to reach any of the tensors. None if the tape does not show it."""
    return _behind(tape, playback, [playback.of_tensor(tensor) for tensor in tensors])


def source_of_gradients(tape: Tape, playback: Playback, gradients: Sequence[Tensor]) -> Source | None:
    """No trail leads through a collective, so this rank's own part is followed from where it entered one."""
    if not (job.has_other_ranks() and tape.sent()):
        return source_of(tape, playback, gradients)
    own = [seen for operand in tape.sent() if (seen := playback.of_operand(operand)) and seen.values.is_bad]
    if own:
        return _behind(tape, playback, own)
    later = source_of(tape, playback, gradients)
    elsewhere = Source(Phase.BACKWARD, "another rank, since this rank's own gradients were finite", advice=None)
    return later if later and later.op else elsewhere


def _behind(tape: Tape, playback: Playback, found: Sequence[Seen | None]) -> Source | None:
    ends = [seen for seen in found if seen and seen.values.is_bad]
    if not ends:
        return None
    verdict, account = Trail(playback).follow(ends), _Account(playback)
    by_line = collections.defaultdict(list)
    for suspect in verdict.suspects:
        by_line[_line_of(suspect.seen)].append(suspect)
    sources = [account.of_line(suspects) for suspects in list(by_line.values())[:_MOST_SOURCES]]
    if not verdict.is_complete:
        sources.append(None)
    if not any(sources):
        return None
    if len(sources) > 1:
        return one_of([source or Source(Phase.FORWARD, "an op that was not seen") for source in sources])
    (source,), first = sources, verdict.suspects[0]
    if source and source.phase is Phase.FORWARD and source.op and len(verdict.suspects) == 1:
        source.rows = rows.behind(playback, first, ends)
    if source and source.op and len(verdict.suspects) == 1:
        source.passes_since = max(tape.backward_passes_since(first.seen.number) - (source.phase is Phase.FORWARD), 0)
    return source


def _line_of(seen: Seen) -> Any:
    """The same for one line of code in several layers."""
    if seen.call is None:
        return seen.entry.ledger
    return seen.op, seen.call.formula, tuple(seen.call.origin.sites()[:1] if seen.call.origin else ())


class _Account:
    def __init__(self, playback: Playback) -> None:
        self._playback = playback

    def of_line(self, suspects: Sequence[Suspect]) -> Source | None:
        first, *later = suspects
        if first.seen.call is None:
            source = self._of_reading(first if not later else first._replace(is_all_guilty=False))
        else:
            source = self._of_op(first)
            if source and later:
                source.more.append(("again", _repeats(later, self._playback)))
        if source and first.became_nan_in:
            maker = first.became_nan_in
            why = reasons.of_infinite_inputs(maker, self._playback.inputs(maker))
            source.more.append(("then", f"the inf became NaN in {_name(maker)}{_at(maker)}: {why}"))
        return source

    def _of_op(self, suspect: Suspect) -> Source | None:
        seen, playback = suspect.seen, self._playback
        assert seen.call is not None
        inputs = [each for each in playback.inputs(seen) if each.entry.view.dtype in MEASURED]
        kind, module = suspect.kind, _module_of(seen, playback)
        subject = f"{_name(seen)}{f', in {module},' if module else ''}"
        source = Source(_phase_of(seen), "", seen.op, module, lines=_lines_of(seen), advice=None)
        if suspect.mask is not None:
            source.what = f"{subject} made NaN: {reasons.of_infinite_inputs(seen, inputs)}"
            source.more.append(self._about_mask(suspect.mask))
            return source
        if reasons.was_handed_it(seen):
            what = f"{subject} was given a Python number that was already not finite, as `.item()` of a NaN is"
            return Source(source.phase, what, more=_facts_at(seen), advice="Look at where that number is computed.")
        is_known = playback.knows_every_input(seen) or seen.of_own_making is not None
        why = reasons.of_finite_inputs(seen, inputs) if is_known else None
        if why is not None:
            return dataclasses.replace(source, what=f"{subject} made {kind}: {why}")
        gave = f"{subject} gave {seen.values.kind}"
        if not is_known:
            what = f"not known. {gave}, but it has an input that could not be watched, or was made too long ago"
        elif reasons.cannot_have_made_it(seen):
            what = f"not known. {gave}, which it cannot make from its inputs as they were last seen. "
            what += f"Something has written to one since, such as {_UNSEEN_WRITERS}"
        else:
            return dataclasses.replace(
                source, what=f"{gave} from finite inputs, for a reason that their values do not show"
            )
        return dataclasses.replace(source, what=what, op=None, module=None, lines=(), more=_facts_at(seen))

    def _of_reading(self, suspect: Suspect) -> Source | None:
        seen, playback = suspect.seen, self._playback
        entry, tensor, kind = seen.entry, playback.tensor_of(seen), suspect.kind
        if tensor is not None and suspect.used is not None:
            kind = kind_of(tensor.cpu()[suspect.used])
        if (held := holders.of_memory(playback.tensors_on(entry.ledger), playback.models)) is not None:
            return held
        outline = _summary_of(seen)
        writers = playback.inputs(seen)
        unfilled = next((each for each in writers if each.entry.extremes is None), None)
        if unfilled is not None:
            what = f"memory from {unfilled.op}, {outline}, holds {kind} that no op has written. "
            what += "It was never filled, or a custom kernel wrote that"
            return Source(
                _phase_of(unfilled), what, None, _module_of(unfilled, playback), _lines_of(unfilled), advice=None
            )
        if any(each.call for each in writers):
            others = f"{_UNSEEN_WRITERS}{', or it came from another rank' * job.has_other_ranks()}"
            what = f"a tensor, {outline}, holds {kind} that no op has written. It was written by {others}"
            phase = _phase_of(writers[0]) if entry.was_computed else Phase.INPUT
            return Source(phase, what, tensor=tensor if phase is Phase.INPUT else None, advice=None)
        if entry.was_computed or dispatch_modes.compiled_code_may_run_unseen():
            return None  # by a kernel that is not an op, such as a compiled one, or too long ago
        return Source(
            Phase.INPUT,
            f"an input, {outline}, already holds {kind}",
            advice=CHECK_THE_DATA,
            tensor=playback.copy_of(seen) if tensor is None else tensor,
            used=suspect.used,
            is_all_guilty=suspect.is_all_guilty,
        )

    def _about_mask(self, mask: Seen) -> Fact:
        if mask.call is not None:
            return "mask", f"the inf was put there by {_name(mask)}{_at(mask)}"
        held = holders.of_memory(self._playback.tensors_on(mask.entry.ledger), self._playback.models)
        return "mask", held.what if held else f"the -inf came from an input, {_summary_of(mask)}"


def _repeats(later: Sequence[Suspect], playback: Playback) -> str:
    layers = dict.fromkeys(module.name for each in later[:_MOST_REPEATS] if (module := _module_of(each.seen, playback)))
    where = f", as in {listing(list(layers))}" if layers else ""
    return f"that is the first call of this line to do so. {len(later):,} more did{where}"


def _name(seen: Seen) -> str:
    if seen.is_in_a_formula:
        return f"the backward pass of {seen.op}"
    return f"{seen.op}{' (in a hook or a custom backward method)' * (_phase_of(seen) is Phase.BACKWARD)}"


def _phase_of(seen: Seen) -> Phase:
    return Phase.BACKWARD if seen.call and seen.call.formula else Phase.FORWARD


def _summary_of(seen: Seen) -> str:
    assert seen.entry.extremes is not None
    return summary(Outline(seen.entry.view.shape, seen.entry.view.dtype, seen.entry.extremes[0].device))


def _module_of(seen: Seen, playback: Playback) -> Located | None:
    return modules.module_of(seen.call.origin, playback.models) if seen.call and seen.call.origin else None


def _lines_of(seen: Seen) -> Sequence[Any]:
    return seen.call.origin.sites() if seen.call and seen.call.origin else ()


def _at(seen: Seen) -> str:
    return "".join(f", at {site}" for site in _lines_of(seen)[:1])


def _facts_at(seen: Seen) -> list[Fact]:
    return [("seen at", site.with_source()) for site in _lines_of(seen)[:1]]
