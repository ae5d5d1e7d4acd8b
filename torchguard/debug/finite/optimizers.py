"""An optimizer that makes NaN out of finite gradients: in float16, `eps` rounds to 0, and so does a small square."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...runtime import internals, stack

_ROUNDS_TO_ZERO = 2**-25


class Blame(NamedTuple):
    name: str
    why: str
    advice: str = "Keep the weights in float32 and use autocast, or use bfloat16, or raise eps to 1e-4."


def _at_risk(group: dict[str, Any]) -> list[Tensor]:
    eps = group.get("eps")
    if not isinstance(eps, float) or eps > _ROUNDS_TO_ZERO or group.get("fused"):  # the fused kernels work in float32
        return []
    return [parameter for parameter in group["params"] if parameter.dtype == torch.float16]


def members(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_within_its_own_step(optimizer: Optimizer) -> bool:
    """As when a subclass calls `super().step()`."""
    overrides_a_step = sum("step" in vars(kind) for kind in type(optimizer).__mro__) > 2
    return overrides_a_step and internals.optimizers.steps_underway(optimizer, stack.frames()) > 1


def steps_to_every_point(optimizer: Optimizer) -> bool:
    """Whether it goes on from each point at which it calls the closure, and so makes no line search."""
    return type(optimizer) is torch.optim.LBFGS and optimizer.param_groups[0]["line_search_fn"] is None


class Optimizers:
    """Those that have stepped under `finite`."""

    def __init__(self) -> None:
        self.steps_begun: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def begin_step(self, optimizer: Optimizer) -> int:
        """The step's number, from 1."""
        self.steps_begun[optimizer] = self.steps_begun.get(optimizer, 0) + 1
        return self.steps_begun[optimizer]

    def blame_for(self, parameter: Tensor) -> Blame | None:
        for optimizer in list(self.steps_begun):
            for group in optimizer.param_groups:
                if any(member is parameter for member in _at_risk(group)):
                    name, eps = type(optimizer).__name__, group["eps"]
                    why = f"{name}'s eps, {eps:g}, underflows to 0 in float16, as does a small gradient's square"
                    return Blame(name, why)
        return None


def forecast(optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
    """For each parameter at risk, a tensor that is inf wherever Adam is about to divide by 0."""
    pairs: list[tuple[Tensor, Tensor]] = []
    for group in optimizer.param_groups if isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW)) else ():
        parameters = [
            parameter for parameter in _at_risk(group) if parameter.grad is not None and type(parameter.grad) is Tensor
        ]
        if not parameters:
            continue
        gradients, beta = [parameter.grad for parameter in parameters], float(group["betas"][1])
        if group["weight_decay"] and not group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW)):
            gradients = internals.ops.foreach("add")(gradients, parameters, alpha=group["weight_decay"])
        states = [optimizer.state.get(parameter, {}) for parameter in parameters]
        before = [state.get("max_exp_avg_sq", state.get("exp_avg_sq")) for state in states]
        squares = internals.ops.foreach("mul")(
            [torch.zeros_like(parameter) if old is None else old for parameter, old in zip(parameters, before)], beta
        )
        internals.ops.foreach("addcmul_")(squares, gradients, gradients, 1 - beta)
        internals.ops.foreach("sign_")(squares)
        internals.ops.foreach("reciprocal_")(squares)
        pairs += zip(parameters, squares)
    return pairs
