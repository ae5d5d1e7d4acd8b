"""Why an op gave NaN or inf. There is a reason only where the values in the op log bear it out."""

from __future__ import annotations

import math
import re
from typing import Sequence

import torch

from ...messages.text import number
from .. import ops
from .reader import LoggedValue, MinMax

_SQUARES_ITS_INPUT = re.compile(r"norm|var|std|loss|dist|attention")
_ARITHMETIC = ops.SUMS | ops.LAYERS | {"mul", "addcmul", "lerp"}
_STEEP_AT_ZERO = (ops.LOGS_AND_ROOTS - {"log1p"}) | {"pow", "reciprocal", "div"}
_WRITES_A_NUMBER = re.compile(r"full|fill|scalar_tensor|pad|scatter|where|threshold|nan_to_num")
_MARGIN = 1.01  # for rounding


def of_finite_inputs(logged: LoggedValue, inputs: Sequence[LoggedValue]) -> str | None:
    """`inputs` are its floating-point operands."""
    if logged.was_asked_for:
        return "it was asked to write that value"
    own = logged.of_own_making
    if own is not None:
        return _out_of_domain(logged, own, inputs) if own.is_bad else None
    if logged.values.has_nan and (reason := _too_few_elements(logged, inputs)):
        return reason
    if logged.family == "ctc_loss" and not logged.values.has_nan:
        return "no alignment is possible, as when a target is longer than its input"
    if not _may_overflow(logged, inputs):
        return None
    return f"{_overflow(logged)}, inside the op" if logged.values.has_nan else _overflow(logged)


def of_infinite_inputs(logged: LoggedValue, inputs: Sequence[LoggedValue]) -> str:
    """Why it made NaN of an inf."""
    family = logged.family
    if ("softmax" in family and "backward" not in family) or "attention" in family or family == "logsumexp":
        has_plus = any(each.values.most == math.inf for each in inputs)
        return "softmax of +inf" if has_plus else "a softmax row that is all -inf, as when every key is masked"
    if family == "div":
        return "inf / inf"
    if family == "mul" or ("backward" in family and logged.call and logged.call.plan.is_pointwise):
        return "0 x inf"
    if family in ops.SUMS or _SQUARES_ITS_INPUT.search(family):
        return "inf - inf"
    if family in ops.PRODUCTS or "backward" in family:
        return "inf - inf, or 0 x inf"
    return f"{logged.op} of inf"


def was_handed_it(logged: LoggedValue) -> bool:
    """As a Python number, which the program has computed and not chosen."""
    return logged.was_asked_for and not _WRITES_A_NUMBER.search(logged.family)


def cannot_have_made_it(logged: LoggedValue) -> bool:
    """For an op with no reason: whether every way in which it could have is known, and so ruled out."""
    return logged.family in ops.MOVES | ops.TAME | ops.WITH_A_DOMAIN | (_ARITHMETIC - ops.NORMS)


def _overflow(logged: LoggedValue) -> str:
    dtype = logged.entry.view.dtype
    return f"overflow of {str(dtype).rpartition('.')[2]}, whose largest value is {torch.finfo(dtype).max:.6g}"


def _out_of_domain(logged: LoggedValue, made: MinMax, inputs: Sequence[LoggedValue]) -> str:
    assert logged.call is not None
    family, first = logged.family, inputs[0].values if inputs and not inputs[0].values.has_nan else None
    if logged.entry.view.dtype.is_complex:
        return f"{family} is not finite at this argument"
    least = f" (the least is {number(first.least)})" if first and first.least < 0 else ""
    if family in ops.LOGS_AND_ROOTS:
        if not made.has_nan:
            return f"{family} of {-1 if family == 'log1p' else 0}"
        return f"{family} of {'a number below -1' if family == 'log1p' else 'a negative number'}{least}"
    if family == "xlogy":
        return (
            "log of a negative number, as when the target of kl_div is no probability" if made.has_nan else "log of 0"
        )
    if family in ops.BOUNDED_DOMAINS:
        span = f" (its input runs from {number(first.least)} to {number(first.most)})" if first else ""
        return f"{family} {'outside' if made.has_nan else 'at the edge of'} its domain{span}"
    if family in ops.EXPONENTIALS:
        return _overflow(logged)
    if family == "pow" and made.has_nan:
        return f"a fractional power of a negative number{least}"
    if family in ("div", "reciprocal", "pow"):
        return _division(logged, made, inputs)
    return f"{family} is not finite at this argument"


def _division(logged: LoggedValue, made: MinMax, inputs: Sequence[LoggedValue]) -> str:
    assert logged.call is not None
    exponent = logged.call.arguments[1] if logged.family == "pow" else None
    if isinstance(exponent, (int, float)) and exponent > 0:
        return _overflow(logged)
    by_number = logged.family == "div" and type(logged.call.arguments[1]) in (int, float)
    divisor = MinMax() if by_number or not inputs else inputs[0 if logged.family == "pow" else -1].values
    is_zero = made.has_nan or 0 in divisor or len(inputs) < len(logged.call.operands)  # integers are not measured
    if divisor.least > 0 or divisor.most < 0:
        return _overflow(logged) if not is_zero else "0/0" if made.has_nan else "division by 0"
    if logged.is_in_a_formula:
        return _of_derivative(str(logged.op)) if is_zero else "its derivative is too large at this value"
    by_zero = "0/0" if made.has_nan else "a negative power of 0" if logged.family == "pow" else "division by 0"
    return by_zero if is_zero else f"{by_zero}, or {_overflow(logged)}"


def _of_derivative(op: str) -> str:
    if op in _STEEP_AT_ZERO:
        return "its derivative is infinite at 0"
    is_a_decomposition = ops.family_of(op) in ("eig", "eigh", "svd")
    return f"its formula divides by 0{', as when two eigenvalues or singular values are equal' * is_a_decomposition}"


def _too_few_elements(logged: LoggedValue, inputs: Sequence[LoggedValue]) -> str | None:
    assert logged.call is not None
    if logged.call.formula:
        return None
    count = inputs[0].entry.view.shape.numel() // logged.entry.view.shape.numel() if inputs else 0
    if re.search("^(var|std)", logged.family) and count <= 1:
        return "0/0, from too few elements"
    if re.search("mean|loss|entropy|^(var|std)", logged.family) and not logged.call.operands:
        return "0/0, since its input is empty"
    if re.search("^nll_loss|^cross_entropy", logged.family):
        return "0/0, since no label counts towards the mean"
    return None


def _may_overflow(logged: LoggedValue, inputs: Sequence[LoggedValue]) -> bool:
    assert logged.call is not None
    largest = torch.finfo(logged.entry.view.dtype).max
    sizes = [each.values.magnitude for each in inputs]
    numbers = [abs(each) for each in logged.call.arguments if type(each) in (int, float)]
    if logged.family in ops.MOVES or logged.family.startswith(("full", "fill", "scalar_tensor")):
        return not logged.values.has_nan and max(sizes + numbers, default=0) > largest
    is_arithmetic = (
        logged.family in _ARITHMETIC or logged.family in ("div", "pow") or logged.family.endswith("backward")
    )
    if not (is_arithmetic or _SQUARES_ITS_INPUT.search(logged.family)):
        return False
    if (
        logged.call.plan.is_pointwise
        and logged.values.has_nan
        and logged.family in ("add", "sub", "rsub", "mul", "div", "pow")
    ):
        return False  # one rounding makes at most an inf
    is_pointwise = logged.call.plan.is_pointwise
    terms = 1 if is_pointwise else max((each.entry.view.shape.numel() for each in inputs), default=1)
    if logged.family == "div":
        numbers = [1 / each for each in numbers if each]
    power = max(numbers, default=1) if logged.family == "pow" else 2 if _SQUARES_ITS_INPUT.search(logged.family) else 1
    factors = [sum(sizes + numbers)] if logged.family in ops.SUMS else [*sizes, *(numbers if is_pointwise else ())]
    digits = sum(math.log(max(factor, 1) * power) * power for factor in factors) + math.log(terms * _MARGIN)
    return digits >= math.log(largest)
