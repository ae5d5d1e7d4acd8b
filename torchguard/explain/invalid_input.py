"""The error for bad data."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from .. import errors, index_errors
from ..callers import Site, sites
from ..conditions import Condition
from . import modules, spelling
from .hints import Evidence, hint
from .invocation import Invocation
from .kinds import KINDS
from .reproducer import bad_data_script
from .survey import Survey, ravel, take_survey, unravel
from .text import Fact, attempt, compose, listing, number, summary, whereabouts


class Provenance(NamedTuple):
    """Where a call came from, for compiled code, whose Python stack no longer shows it."""

    op: str
    sites: Sequence[Site]
    module: modules.Located | None


def invalid_input(
    invocation: Invocation, condition: Condition, cpu_error: Exception | None, provenance: Provenance | None = None
) -> errors.InvalidInputError | None:
    """The error for a suspect condition, or None if a full count finds it met."""
    survey = attempt(lambda: take_survey(condition))
    if survey is not None and not survey.count:
        return None
    op = provenance.op if provenance else invocation.op_name()
    error_class = errors.InvalidInputError
    if isinstance(cpu_error, IndexError) if cpu_error else attempt(lambda: _cpu_raises_index_error(condition, survey)):
        error_class = index_errors.InvalidInputError
    where = attempt(lambda: whereabouts([*(provenance.sites if provenance else ()), *sites()]))
    if survey is None:
        headline = f"{op}: {condition.argument} holds a bad value: {_requirement(condition)}."
        return error_class(compose(headline, where), op=op, argument=condition.argument)

    module = provenance.module if provenance else attempt(modules.running_module)
    layer = attempt(lambda: _layer(condition))
    position = attempt(lambda: _position_as_passed(condition, survey)) or survey.position
    element = f"{condition.argument}{KINDS[condition.kind].suffix}{list(position) or ''}"
    message = compose(
        f"{op}: {element} is {number(survey.value)}, but {_requirement(condition)}.",
        attempt(lambda: _tally(condition, survey)),
        attempt(lambda: _tensor_facts(condition, layer)),
        [("module", str(module))] if module else None,
        where,
        attempt(lambda: hint(Evidence(condition, survey, module, layer))),
    )
    error = error_class(
        message,
        op=op,
        argument=condition.argument,
        value=survey.value,
        position=position,
        count=survey.count,
        module=module.path if module else None,
    )
    error._script = attempt(lambda: bad_data_script(invocation, condition, survey))
    return error


def _cpu_raises_index_error(condition: Condition, survey: Survey | None) -> bool:
    if callable(condition.index_error):
        return condition.index_error(int(survey.value) if survey else -1)
    return condition.index_error


def _layer(condition: Condition) -> modules.Located | None:
    if condition.kind != "label" or condition.subject is None:
        return None
    return modules.layer_that_made(condition.subject, int(condition.high) + 1)


def _position_as_passed(condition: Condition, survey: Survey) -> tuple[int, ...]:
    return unravel(ravel(survey.position, condition.values.shape), spelling.values_as_passed(condition).shape)


def _requirement(condition: Condition) -> str:
    kind, low, high = KINDS[condition.kind], condition.low, condition.high
    reason = kind.reason.format(size=high + 1, high=high, dim=condition.dim)
    if high == 0:
        reason = reason.replace("1 classes", "1 class").replace("1 rows", "1 row").replace("1 elements", "1 element")
    if not kind.shows_range or high == math.inf:
        return reason
    return f"{reason} (valid: {'none' if high < low else low if high == low else f'{low} to {high}'})"


def _tally(condition: Condition, survey: Survey) -> str | None:
    kind, total = KINDS[condition.kind], condition.values.numel()
    if kind.plural is None or total == 1:
        return None
    state = "out of range" if kind.shows_range else "invalid"
    if survey.count == 1:
        return f"1 of {total:,} {kind.plural} is {state}."
    if survey.not_finite:
        detail = f"{'all' if survey.not_finite == survey.count else f'{survey.not_finite:,}'} of them are NaN or inf"
    elif len(survey.few) == 1:
        detail = f"all of them are {number(survey.value)}"
    elif survey.few:
        detail = f"their values are {listing([number(value) for value in survey.few])}"
    elif survey.least > condition.high:
        detail = f"the largest is {number(survey.most)}"
    else:
        detail = f"they run from {number(survey.least)} to {number(survey.most)}"
    return f"{survey.count:,} of {total:,} {kind.plural} are {state}; {detail}."


def _tensor_facts(condition: Condition, layer: modules.Located | None) -> list[Fact]:
    if condition.subject is None:
        return [(condition.argument, summary(condition.values if condition.origin is None else condition.origin))]
    subject = spelling.as_passed("input", condition.subject) if condition.kind == "label" else condition.subject
    return [(KINDS[condition.kind].subject, summary(subject) + (f", from {layer}" if layer else ""))]
