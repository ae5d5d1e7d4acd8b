"""An optimizer that makes NaN out of finite gradients: in float16, `eps` rounds to 0, and so does a small square."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...runtime import internals

_ROUNDS_TO_ZERO = 2**-25

watched: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()  # with the steps that each has begun


class Blame(NamedTuple):
    name: str
    why: str
    advice: str = "Keep the weights in float32 and use autocast, or use bfloat16, or raise eps to 1e-4."


def _at_risk(group: dict[str, Any]) -> list[Tensor]:
    eps = group.get("eps")
    if not isinstance(eps, float) or eps > _ROUNDS_TO_ZERO or group.get("fused"):  # the fused kernels work in float32
        return []
    return [parameter for parameter in group["params"] if parameter.dtype == torch.float16]


def blame_for(parameter: Tensor) -> Blame | None:
    for optimizer in list(watched):
        for group in optimizer.param_groups:
            if any(each is parameter for each in _at_risk(group)):
                name = type(optimizer).__name__
                return Blame(
                    name,
                    f"{name}'s eps, {group['eps']:g}, underflows to 0 in float16, as does a small gradient's square",
                )
    return None


def forecast(optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
    """For each parameter at risk, a tensor that is inf wherever Adam is about to divide by 0."""
    pairs: list[tuple[Tensor, Tensor]] = []
    for group in optimizer.param_groups if isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW)) else ():
        parameters = [each for each in _at_risk(group) if each.grad is not None and type(each.grad) is Tensor]
        if not parameters:
            continue
        gradients, beta = [each.grad for each in parameters], float(group["betas"][1])
        if group["weight_decay"] and not group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW)):
            gradients = internals.ops.foreach("add")(gradients, parameters, alpha=group["weight_decay"])
        states = [optimizer.state.get(each, {}) for each in parameters]
        before = [state.get("max_exp_avg_sq", state.get("exp_avg_sq")) for state in states]
        squares = internals.ops.foreach("mul")(
            [torch.zeros_like(p) if v is None else v for p, v in zip(parameters, before)], beta
        )
        internals.ops.foreach("addcmul_")(squares, gradients, gradients, 1 - beta)
        internals.ops.foreach("sign_")(squares)
        internals.ops.foreach("reciprocal_")(squares)
        pairs += zip(parameters, squares)
    return pairs
