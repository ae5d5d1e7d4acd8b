"""What a step that was cut short leaves behind. The skip has jumped over its `zero_grad()` and its `update()`."""

from __future__ import annotations

import gc
import threading
from traceback import walk_tb
from types import TracebackType
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ...explain import modules
from ...runtime import internals, stack
from ...runtime.heap import instances_of
from ...runtime.patching import Patches
from ..finite.optimizers import members
from ..finite.values import holds_nan, is_bad


class BackwardPasses:
    """Counts those that begin while any block is open, and so tells whether a step has added to the gradients."""

    def __init__(self) -> None:
        self.count = 0
        self._users = 0
        self._patches = Patches()
        self._lock = threading.Lock()

    def start(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._patches.wrap(torch.autograd, "backward", self._backward)

    def stop(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._patches.undo()

    @internals.dynamo.never_compiled
    def _backward(self, backward: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        self.count += 1
        return backward(*args, **kwargs)


class Reach:
    """The models and optimizers that the block's code can reach."""

    def __init__(self, traceback: TracebackType | None) -> None:
        # The step's frames have left the stack, but are in the traceback.
        self._frames = [*(frame for frame, _ in walk_tb(traceback)), *stack.frames()]
        found = {id(model): model for model in modules.models_in(self._frames)}
        self.models: Sequence[Module] = list(found.values()) or _every_live_model()

    def optimizers(self) -> list[Optimizer]:
        known = {id(parameter) for model in self.models for parameter in model.parameters()}
        known |= {id(value) for value in modules.values_in(self._frames)}
        every = (optimizer for optimizer in instances_of(Optimizer) if "param_groups" in vars(optimizer))
        return [optimizer for optimizer in every if known & {id(optimizer), *map(id, members(optimizer))}]

    def spoilt(self) -> Iterator[str]:
        """Only NaN counts, since a mask or a bound may be infinite on purpose."""
        for model in self.models:
            for name, tensor in (*model.named_parameters(), *model.named_buffers()):
                if holds_nan(tensor):
                    yield f"{type(model).__name__}.{name}"


def _every_live_model() -> list[Module]:
    gc.collect()  # a model that was discarded for its NaN may linger in a reference cycle
    return modules.all_models()


def clear_up(reach: Reach, has_run_backward: bool) -> None:
    """Gradients that earlier steps have accumulated stay, unless this step's are mixed in or they are not finite."""
    optimizers = reach.optimizers()
    parameters: list[Tensor] = [parameter for model in reach.models for parameter in model.parameters()]
    parameters += [parameter for optimizer in optimizers for parameter in members(optimizer)]
    if has_run_backward or any(is_bad(parameter.grad) for parameter in parameters):
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = None
    for scaler in instances_of(internals.scalers.SCALER) if internals.scalers.SCALER else ():
        internals.scalers.make_ready(scaler, optimizers)
