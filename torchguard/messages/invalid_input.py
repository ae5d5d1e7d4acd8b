"""A finding in words, and as an error."""

from __future__ import annotations

import math

from .. import errors, index_errors
from ..state.internal_errors import attempt
from . import notes
from .finding import Finding, Requirement, ValueStats
from .hints import hint
from .kinds import Kind
from .text import Fact, compose, listing, number, summary, whereabouts


def invalid_input(finding: Finding, is_index_error: bool) -> errors.InvalidInputError:
    stats = finding.stats
    error: errors.InvalidInputError = (index_errors if is_index_error else errors).InvalidInputError(
        message(finding),
        op=finding.op,
        argument=finding.requirement.argument,
        value=stats.value if stats else None,
        position=finding.position if stats else None,
        count=stats.count if stats else None,
        module=finding.module.path if finding.module else None,
    )
    notes.attach(error, finding.sample_info)
    return error


def message(finding: Finding) -> str:
    requirement, stats = finding.requirement, finding.stats
    where = attempt(lambda: whereabouts(finding.call_site.sites()))
    if stats is None:
        return compose(f"{finding.op}: {requirement.argument} holds a bad value: {_in_words(requirement)}.", where)
    element = f"{requirement.argument}{requirement.kind.value.suffix}{list(finding.position) or ''}"
    return compose(
        f"{finding.op}: {element} is {number(stats.value)}, but {_in_words(requirement)}.",
        attempt(lambda: _tally(finding, stats)),
        [("assert", requirement.remark)] if requirement.remark else None,
        finding.facts,
        attempt(lambda: _tensor_facts(finding)),
        [("module", str(finding.module))] if finding.module else None,
        where,
        finding.advice or attempt(lambda: hint(finding)),
    )


def _in_words(requirement: Requirement) -> str:
    wording, low, high = requirement.kind.value, requirement.low, requirement.high
    reason: str = wording.reason.format(size=high + 1, high=high, dim=requirement.dim)
    if high == 0:
        reason = reason.replace("1 classes", "1 class").replace("1 rows", "1 row").replace("1 elements", "1 element")
    if not wording.shows_range or high == math.inf:
        return reason
    return f"{reason} (valid: {'none' if high < low else low if high == low else f'{low} to {high}'})"


def _tally(finding: Finding, stats: ValueStats) -> str | None:
    wording, total = finding.requirement.kind.value, finding.size
    if wording.plural is None or total == 1:
        return None
    if stats.count is None:
        return f"There may be more: of {total:,} {wording.plural}, only the extremes were recorded."
    state = "out of range" if wording.shows_range else "invalid"
    if stats.count == 1:
        return f"1 of {total:,} {wording.plural} is {state}."
    if stats.not_finite:
        detail = f"{'all' if stats.not_finite == stats.count else f'{stats.not_finite:,}'} of them are NaN or inf"
    elif len(stats.few) == 1:
        detail = f"all of them are {number(stats.value)}"
    elif stats.few:
        detail = f"their values are {listing([number(value) for value in stats.few])}"
    elif stats.least > finding.requirement.high:
        detail = f"the largest is {number(stats.most)}"
    else:
        detail = f"they run from {number(stats.least)} to {number(stats.most)}"
    return f"{stats.count:,} of {total:,} {wording.plural} are {state}; {detail}."


def _tensor_facts(finding: Finding) -> list[Fact]:
    label = finding.requirement.kind.value.subject if finding.has_subject else finding.requirement.argument
    link = {Kind.LABEL: "from", Kind.FUSED_LABEL: "of"}.get(finding.requirement.kind, "as wide as")
    return [(label, summary(finding.tensor) + (f", {link} {finding.layer}" if finding.layer else ""))]
