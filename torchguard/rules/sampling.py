"""Random draws. They are always checked first, so that a refused call leaves the generator as it was."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

from ..conditions import Condition
from .checking import checks


@checks("multinomial", "multinomial multinomial.out")
def multinomial(input: Tensor, num_samples: int, replacement: bool = False, **options: Any) -> Iterator[Condition]:
    """`multinomial`: probabilities are finite and not negative, and each row has one above 0."""
    if input.dim() in (1, 2) and input.is_floating_point() and input.numel() and num_samples > 0:
        yield Condition("weight", "input", input, 0, torch.finfo(input.dtype).max)
        totals = input.sum(-1)
        yield Condition("row_weight", "input", totals, marked=totals == 0, origin=input)


@checks("bernoulli", "bernoulli bernoulli.out")
def bernoulli(input: Tensor, **options: Any) -> Iterator[Condition]:
    """`bernoulli`: each probability lies in [0, 1]. NaN does not."""
    if input.is_floating_point():
        yield Condition("probability", "input", input, 0, 1)


@checks("bernoulli", "bernoulli_.Tensor bernoulli.Tensor bernoulli.Tensor_out")
def bernoulli_fill(input: Tensor, p: Tensor, **options: Any) -> Iterator[Condition]:
    if p.is_floating_point() and input.numel():
        yield Condition("probability", "p", p, 0, 1)


@checks("poisson", "poisson poisson.out")
def poisson(input: Tensor, *_: Any, **out: Any) -> Iterator[Condition]:
    """`poisson`: each rate is 0 or more. NaN is not."""
    if input.is_floating_point():
        yield Condition("not_negative", "input", input)


@checks("normal", "normal.Tensor_Tensor normal.Tensor_Tensor_out normal.float_Tensor normal.float_Tensor_out")
def normal(mean: Tensor | float, std: Tensor, **options: Any) -> Iterator[Condition]:
    """`normal` with a tensor `std`: each is 0 or more. NaN is not."""
    if std.is_floating_point():
        yield Condition("not_negative", "std", std)
