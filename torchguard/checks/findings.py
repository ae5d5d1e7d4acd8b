"""From a violated condition to a finding."""

from __future__ import annotations

import functools
from typing import Sequence

import torch

from ..explain import modules, spelling
from ..explain.finding import Finding, Requirement, Survey, witnesses
from ..explain.kinds import Kind
from ..runtime.origin import Origin
from ..runtime.tensors import Outline, ravel, unravel
from ..state.faults import attempt
from .conditions import Condition


def assemble(
    op_path: str,
    requirement: Requirement,
    survey: Survey | None,
    shapes: tuple[torch.Size, Sequence[int]],
    tensor: Outline,
    has_subject: bool,
    origin: Origin,
    values: torch.Tensor | None,
) -> Finding:
    """The one way to a finding, for a live call and for a record. `shapes` are the op's, and the user's."""
    shape, passed_shape = shapes
    if requirement.kind is Kind.LABEL and tensor.dim() == len(shape) + 1 > 2 and passed_shape:
        tensor = Outline((*tensor.shape[:2], *passed_shape[1:]), tensor.dtype, tensor.device)  # reshaped alike
    op = attempt(lambda: spelling.op_name(op_path, origin)) or op_path
    position = unravel(ravel(survey.position, shape), passed_shape) if survey else ()
    finding = Finding(op, requirement, survey, position, shape.numel(), tensor, has_subject, origin)
    finding.module = attempt(lambda: modules.module_of(origin))
    for witness in witnesses[:] if survey else ():
        attempt(functools.partial(witness, finding, values))
    return finding


def of_live_call(
    op_path: str, condition: Condition, survey: Survey | None, passed_shape: Sequence[int] | None, origin: Origin
) -> Finding:
    values, subject = condition.values, condition.subject
    if passed_shape is None:
        passed_shape = attempt(lambda: spelling.shape_as_passed(condition.argument, values))
    shapes = values.shape, values.shape if passed_shape is None else passed_shape
    tensor = Outline.of(condition.culprit if subject is None else subject)
    finding = assemble(op_path, condition.requirement, survey, shapes, tensor, subject is not None, origin, values)
    if isinstance(subject, torch.Tensor) and attempt(lambda: finding.concerns_labels):
        classes = int(condition.high) + 1
        finding.layer = attempt(lambda: modules.layer_that_made(subject, classes))
        if finding.layer is None and condition.kind is Kind.INDEX:
            finding.layer = attempt(lambda: modules.last_layer_of_width(classes))
    return finding
