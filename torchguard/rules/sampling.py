"""Random draws. They are always checked first, so that a refused call leaves the generator as it was."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

from ..checks.conditions import ABOVE_ZERO, Condition
from ..checks.rule import value_rule
from ..messages.kinds import Kind


@value_rule("multinomial", "multinomial multinomial.out", "input")
def multinomial(input: Tensor, num_samples: int, replacement: bool = False, **options: Any) -> Iterator[Condition]:
    """`multinomial`: probabilities are finite and not negative, and each row has one above 0."""
    if input.dim() in (1, 2) and input.is_floating_point() and input.numel() and num_samples > 0:
        yield Condition(Kind.WEIGHT, "input", input, low=0, high=torch.finfo(input.dtype).max)
        yield Condition(Kind.ROW_WEIGHT, "input", input.sum(-1), low=ABOVE_ZERO, derived_from=input)


@value_rule("bernoulli", "bernoulli bernoulli.out", "input")
def bernoulli(input: Tensor, **options: Any) -> Iterator[Condition]:
    """`bernoulli`: each probability lies in [0, 1]. NaN does not."""
    if input.is_floating_point():
        yield Condition(Kind.PROBABILITY, "input", input, low=0, high=1)


@value_rule("bernoulli", "bernoulli_.Tensor bernoulli.Tensor bernoulli.Tensor_out", "p")
def bernoulli_fill(input: Tensor, p: Tensor, **options: Any) -> Iterator[Condition]:
    if p.is_floating_point() and input.numel():
        yield Condition(Kind.PROBABILITY, "p", p, low=0, high=1)


@value_rule("poisson", "poisson poisson.out", "input")
def poisson(input: Tensor, *_: Any, **out: Any) -> Iterator[Condition]:
    """`poisson`: each rate is 0 or more. NaN is not."""
    if input.is_floating_point():
        yield Condition(Kind.NOT_NEGATIVE, "input", input)


@value_rule(
    "normal",
    "normal.Tensor_Tensor normal.Tensor_Tensor_out normal.float_Tensor normal.float_Tensor_out",
    "std",
    always_syncs=True,
)
def normal(mean: Tensor | float, std: Tensor, **options: Any) -> Iterator[Condition]:
    """`normal` with a tensor `std`: each is 0 or more. NaN is not."""
    if std.is_floating_point():
        yield Condition(Kind.NOT_NEGATIVE, "std", std)
