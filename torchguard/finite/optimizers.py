"""The optimizers under `finite`: how their steps are counted, and when they make NaN out of finite gradients."""

from __future__ import annotations

import inspect
import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..runtime import internals, stack

_ROUNDS_TO_ZERO = 2**-25  # in float16, where a usual `eps` does, and so does a small square


class EpsUnderflow(NamedTuple):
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
    return overrides_a_step and internals.training.steps_underway(optimizer, stack.frames()) > 1


def base_that_it_calls(optimizer: Optimizer) -> type | None:
    """For a subclass of one of torch's optimizers. Its `step` may clean the gradients before it calls the base's."""
    own, *others = [kind for kind in type(optimizer).__mro__ if "step" in vars(kind)]
    base = next((kind for kind in others if kind.__module__.startswith("torch.optim.") and kind is not Optimizer), None)
    code = getattr(inspect.unwrap(vars(own)["step"]), "__code__", None)
    is_its_own = not own.__module__.startswith("torch.")
    return base if is_its_own and code is not None and "step" in code.co_names else None


def after_the_step(optimizer: Optimizer, action: Callable[[], None]) -> None:
    """Once, for the step that is under way."""
    actions = [action]

    def hook(*_: Any) -> None:
        while actions:  # the hook stays, since torch is going through its hooks just now
            actions.pop()()

    optimizer.register_step_post_hook(hook)


def steps_to_every_point(optimizer: Optimizer) -> bool:
    """Whether it goes on from each point at which it calls the closure, and so makes no line search."""
    return type(optimizer) is torch.optim.LBFGS and optimizer.param_groups[0]["line_search_fn"] is None


class OptimizerStep(NamedTuple):
    number: int  # from 1
    follows_another: bool = False  # on the same gradients, by another optimizer or for another group
    is_a_later_iteration: bool = False


class Optimizers:
    """Those that have stepped under `finite`."""

    def __init__(self) -> None:
        self.steps_begun: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self.backward_passes = 0  # that lead up to the next step, or led up to the one under way
        # Since the last of those passes: the ids of the groups with which each optimizer's step began.
        self._groups: weakref.WeakKeyDictionary[Optimizer, set[int]] = weakref.WeakKeyDictionary()
        self._has_stepped = self._has_skipped = False
        self.is_iterating = False  # a step that has been counted is calling its closure again

    def begin_backward(self) -> None:
        if self._has_stepped or self._has_skipped:
            self.begin_afresh()
        self.backward_passes += 1

    def begin_afresh(self) -> None:
        self.backward_passes, self._has_stepped, self._has_skipped = 0, False, False
        self._groups.clear()

    def skip_step(self) -> None:
        self._has_skipped = True

    def begin_step(self, optimizer: Optimizer) -> OptimizerStep:
        """DeepSpeed calls `step` once for each group of parameters, which together count as one step."""
        group = id(optimizer.param_groups[0]) if optimizer.param_groups else 0
        if group in self._groups.get(optimizer, ()):
            self.begin_afresh()
        if optimizer not in self._groups:
            self.steps_begun[optimizer] = self.steps_begun.get(optimizer, 0) + 1
        self._groups.setdefault(optimizer, set()).add(group)
        follows_another, self._has_stepped = self._has_stepped, True
        return OptimizerStep(self.steps_begun[optimizer], follows_another)

    def iterate(self, optimizer: Optimizer) -> OptimizerStep:
        """Within a step, as LBFGS does."""
        self.skip_step()
        return OptimizerStep(self.steps_begun[optimizer], is_a_later_iteration=True)

    def underflow_in(self, parameter: Tensor) -> EpsUnderflow | None:
        for optimizer in list(self.steps_begun):
            for group in optimizer.param_groups:
                if any(member is parameter for member in _at_risk(group)):
                    name, eps = type(optimizer).__name__, group["eps"]
                    why = f"{name}'s eps, {eps:g}, underflows to 0 in float16, as does a small gradient's square"
                    return EpsUnderflow(name, why)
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
            gradients = internals.dispatch.foreach("add")(gradients, parameters, alpha=group["weight_decay"])
        states = [optimizer.state.get(parameter, {}) for parameter in parameters]
        before = [state.get("max_exp_avg_sq", state.get("exp_avg_sq")) for state in states]
        squares = internals.dispatch.foreach("mul")(
            [torch.zeros_like(parameter) if old is None else old for parameter, old in zip(parameters, before)], beta
        )
        internals.dispatch.foreach("addcmul_")(squares, gradients, gradients, 1 - beta)
        internals.dispatch.foreach("sign_")(squares)
        internals.dispatch.foreach("reciprocal_")(squares)
        pairs += zip(parameters, squares)
    return pairs
