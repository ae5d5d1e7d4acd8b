"""An error that a library raises of its own when it meets a NaN, as `torch.distributions` and DETR's matchers do."""

from __future__ import annotations

import re
from types import FrameType
from typing import Iterator, NamedTuple, Sequence

from torch import Tensor

from ..errors import GuardError
from ..introspect import objects
from ..introspect.values import holds_nan
from ..messages import notes
from ..messages.text import compose, summary
from ..runtime import device, stack
from ..runtime.tensors import holds_its_data
from .finder import SourceFinder
from .source import Phase

_ERRORS_ABOUT_VALUES = (ValueError, AssertionError, ArithmeticError, RuntimeError)
_MENTIONS_IT = re.compile(
    r"(?i)\b(nans?|inf|infs|infinity|(non-?|in)?finite|invalid (numeric|values)|converge|definite)\b"
)
_ABOUT_SOMETHING_ELSE = re.compile(
    r"(?i)shape|size|dimension|device|dtype|type\b|\bgrad|\bindex|memory|literal|convert"
)
_TEST_OF_VALUES = re.compile(r"\b(all|any|isnan|isinf|isfinite|allclose)\(")
_MOST_FRAMES = 3
_MOST_TENSORS = 256


class NanVariable(NamedTuple):
    name: str
    tensor: Tensor
    frame: FrameType


def may_be_about_a_nan(error: BaseException) -> bool:
    """It does not touch the device."""
    links = list(notes.chain_of(error))
    if not isinstance(error, _ERRORS_ABOUT_VALUES) or isinstance(error, (NotImplementedError, RecursionError)):
        return False
    if any(isinstance(link, GuardError) or device.is_kernel_failure(link) for link in links):
        return False
    if any(map(device.is_out_of_memory, links)):
        return False
    return bool(_MENTIONS_IT.search(str(error)) or not _ABOUT_SOMETHING_ELSE.search(str(error)))


def nan_variable_in(frames: Sequence[FrameType]) -> NanVariable | None:
    """In the innermost frame that has tensors. A NaN further out is more likely to be there by chance."""
    for frame in frames[:_MOST_FRAMES]:
        if variables := list(_variables_of(frame))[:_MOST_TENSORS]:
            bad = [variable for variable in variables if holds_nan(variable.tensor)]
            return max(bad[::-1], key=lambda variable: variable.tensor.grad_fn is not None, default=None)
    return None


def _variables_of(frame: FrameType) -> Iterator[NanVariable]:
    for found in objects.tensors_within(objects.variables_in(frame)):
        if holds_its_data(found.value) and found.value.is_floating_point():
            yield NanVariable(objects.variable_name(found), found.value, frame)


def note_for(
    error: BaseException, variable: NanVariable, frames: Sequence[FrameType], finder: SourceFinder
) -> str | None:
    source = finder.of_value(variable.tensor, frames) or finder.unknown()
    is_data = variable.tensor.grad_fn is None and not source.op and source.phase is not Phase.PARAMETER
    if is_data and not (_MENTIONS_IT.search(str(error)) or _has_tested_values(variable.frame)):
        return None  # it may well be a missing label
    finder.with_its_batch(source, frames)
    notes.attach(error, source.sample_info)
    place = f"in {variable.frame.f_code.co_name}, at {stack.Site.of(variable.frame)}"
    headline = (
        f"`{variable.name}`, {summary(variable.tensor)}, holds NaN {place}. That may be what this error is about."
    )
    return compose(headline, source.facts(), source.advice)


def _has_tested_values(frame: FrameType) -> bool:
    """On the line that raised, or on the `if` before it."""
    site = stack.Site.of(frame)
    return any(_TEST_OF_VALUES.search(site._replace(line=line).source()) for line in (site.line, site.line - 1))
