"""From a violated condition to a finding."""

from __future__ import annotations

from typing import Sequence

import torch

from .. import debug
from ..explain import modules, spelling
from ..explain.finding import Finding, Requirement, Survey
from ..explain.kinds import Kind
from ..runtime.origin import Origin
from ..runtime.tensors import Outline, ravel, unravel
from ..state.faults import attempt
from .request import Check


def assemble(
    op_path: str,
    requirement: Requirement,
    survey: Survey | None,
    *,
    shape: torch.Size,
    passed_shape: Sequence[int],
    described: Outline,
    has_subject: bool,
    origin: Origin,
    values: torch.Tensor | None,
) -> Finding:
    """The one way to a finding, for a live call and for a record. `shape` is that in which the op saw the values."""
    has_classes_second = requirement.kind is Kind.LABEL and requirement.dim is None
    if has_classes_second and described.dim() == len(shape) + 1 > 2 and passed_shape:
        logits_as_passed = (*described.shape[:2], *passed_shape[1:])
        described = Outline(logits_as_passed, described.dtype, described.device)
    finding = Finding(
        op=attempt(lambda: spelling.op_name(op_path, origin)) or op_path,
        requirement=requirement,
        survey=survey,
        position=unravel(ravel(survey.position, shape), passed_shape) if survey else (),
        shape=tuple(passed_shape),
        tensor=described,
        has_subject=has_subject,
        origin=origin,
        module=attempt(lambda: modules.module_of(origin)),
    )
    if survey is not None:
        debug.explain_finding(finding, values)
    return finding


def of_live_call(check: Check, survey: Survey | None, origin: Origin) -> Finding:
    request, condition = check
    values, subject = condition.values, condition.subject
    passed_shape = attempt(lambda: request.passed_shape(condition, has_failed=True))
    finding = assemble(
        request.op_path,
        condition.requirement,
        survey,
        shape=values.shape,
        passed_shape=values.shape if passed_shape is None else passed_shape,
        described=Outline.of(condition.described),
        has_subject=subject is not None,
        origin=origin,
        values=values,
    )
    if isinstance(subject, torch.Tensor) and attempt(lambda: finding.concerns_labels):
        classes = int(condition.high) + 1
        finding.layer = attempt(lambda: modules.layer_that_made(subject, classes))
        if finding.layer is None and condition.kind is Kind.INDEX:
            finding.layer = attempt(lambda: modules.last_layer_of_width(classes))
    return finding
