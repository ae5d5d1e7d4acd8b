"""Causes that no batch is small enough for: the weights, and what an optimizer keeps beside them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ..introspect import objects
from ..introspect.model_tree import trained_by
from ..messages.amounts import amount
from ..runtime import internals
from ..runtime.call_sites import is_module
from .allocator import own_bytes
from .breakdown import OomContext
from .reach import state_of

_NEARLY_ALL = 0.75  # of the memory
_SMALLER_MODEL = "Use a smaller model, a narrower dtype or quantized weights, or spread it over several cards."
# How many tensors of a parameter's size torch's optimizers keep for it, and the options that each add one.
_STATES = {"Adam": 2, "AdamW": 2, "NAdam": 2, "RAdam": 2, "Adamax": 2, "Adadelta": 2, "Rprop": 2}
_STATES.update({"Adagrad": 1, "ASGD": 1, "RMSprop": 1, "SGD": 0})
_OPTIONS_WITH_A_STATE = ("amsgrad", "momentum", "centered")


class Training(NamedTuple):
    """What a step needs before any activation, in bytes."""

    weights: int
    gradients: int
    state: int
    optimizers: str

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.state

    def __str__(self) -> str:
        parts = f"{amount(self.weights)} of weights, {amount(self.gradients)} of gradients"
        return f"{amount(self.total)} ({parts} and {amount(self.state)} of state)"


def of_loading(oom: OomContext) -> str | None:
    if not any(map(internals.frames.is_loading_a_file, oom.call.frames)):
        return None
    return (
        'torch.load is putting the file\'s tensors straight onto the GPU. Pass map_location="cpu": load_state_dict '
        "then copies them into the model one at a time."
    )


def of_building_a_model(oom: OomContext) -> str | None:
    constructors = (frame for frame in reversed(oom.call.frames) if frame.f_code.co_name == "__init__")
    model = next(filter(is_module, (objects.named(frame, "self") for frame in constructors)), None)
    if model is None or oom.call.forward_frames:
        return None
    fact = f"{type(model).__name__} is being built on the GPU, and its weights do not fit."
    own = sum(map(oom.breakdown.of_owner, oom.labels_at_work)) + oom.breakdown.freed + (oom.shortage.asked_for or 0)
    return f"{fact} {_SMALLER_MODEL}" if oom.share(own) >= _NEARLY_ALL else fact


def of_a_model_that_never_fits(oom: OomContext) -> str | None:
    shortage = oom.shortage
    most = min(shortage.total, shortage.allowed or shortage.total)
    room = f"which is more than {'the card has' if most == shortage.total else 'this process may use'} ({amount(most)})"
    if (moving := _model_being_moved(oom)) is not None:
        size = _size_once_moved(moving)
        fact = f"{type(moving).__name__} can never fit: its weights take {amount(size)}, {room}."
        return f"{fact} {_SMALLER_MODEL}" if size > most else None
    training = _training(oom)
    if training is None or training.total <= most:
        return None
    fact = f"With {training.optimizers}, this model can never fit: whatever the batch, a step needs {training}"
    is_proven = oom.stepping is not None or any(map(state_of, oom.optimizers))
    proviso = "" if is_proven else " That is so if all the parameters that it was given get gradients."
    return f"{fact}, {room}.{proviso} {_ways_to_save(training, training.total - most)}"


def of_the_optimizers_step(oom: OomContext) -> str | None:
    training = _training(oom)
    if oom.stepping is None or training is None:
        return None
    fact = f"The step of {training.optimizers} needs {training}."
    short = still_to_allocate(oom) - (oom.shortage.capacity - oom.shortage.allocated + oom.breakdown.freed)
    if short > 0 or not any(map(internals.frames.is_a_foreach_step, oom.call.frames)):
        return f"{fact} {_ways_to_save(training, max(short, oom.shortage.shortfall))}"
    options = "fused=True or foreach=False" if "fused" in oom.stepping.defaults else "foreach=False"
    return (
        f"{fact} That fits, but its foreach kernels also make temporaries for all the parameters at once, which take "
        f"another {amount(training.gradients)} or more. Pass {options} to do without them."
    )


def of_weights_that_leave_no_room(oom: OomContext) -> str | None:
    if (moving := _model_being_moved(oom)) is not None:
        size = amount(_size_once_moved(moving))
        return (
            f"The weights of {type(moving).__name__} take {size}, which does not fit beside what else is on the card."
        )
    training, weights = _training(oom), _weights_at_work(oom)
    if training is not None and oom.share(training.total) >= _NEARLY_ALL:
        fact = f"Whatever the batch, a step needs {training}, which leaves little for a batch."
        return f"{fact} {_ways_to_save(training, oom.shortage.shortfall)}"
    if oom.share(weights) >= _NEARLY_ALL:
        return f"The weights take {amount(weights)}, which leaves little for a batch. {_SMALLER_MODEL}"
    return None


def _ways_to_save(training: Training, short: int) -> str:
    """Those that would save that much, and are not in use already."""
    ways = []
    if training.state > max(short, training.gradients):
        ways.append("use an optimizer with less state, such as SGD or Adafactor")
    if training.gradients + training.state > short and 2 * training.gradients > training.weights:
        ways.append("train fewer parameters, as LoRA does")
    return f"To save memory, {', or '.join([*ways, 'shard the model over more cards'])}." if ways else _SMALLER_MODEL


def still_to_allocate(oom: OomContext) -> int:
    """The weights, gradients and state that are sure to come."""
    if (moving := _model_being_moved(oom)) is not None:
        return _size_once_moved(moving) - _weights_at_work(oom)
    training = _training(oom)
    return 0 if training is None else max(0, training.total - sum(map(oom.breakdown.of_owner, oom.labels_at_work)))


def lacking(oom: OomContext, activations_to_come: int) -> int:
    """The least that has to be freed for the whole step to fit, and not only the request that failed."""
    shortage = oom.shortage
    room_at_the_end = shortage.capacity - shortage.allocated + oom.breakdown.of_the_step
    return max(shortage.shortfall + activations_to_come, still_to_allocate(oom) - room_at_the_end)


def _weights_at_work(oom: OomContext) -> int:
    return sum(oom.breakdown.parameters[label] for label in oom.labels_at_work)


def _model_being_moved(oom: OomContext) -> Module | None:
    frames = filter(internals.frames.is_moving_a_module, reversed(oom.call.frames))
    return next((objects.named(frame, "self") for frame in frames), None)


def _size_once_moved(model: Module) -> int:
    """`to` may change the dtype too, which shows in the part that has arrived."""
    tensors = [*Module.parameters(model), *Module.buffers(model)]
    arrived = [tensor.element_size() for tensor in tensors if tensor.is_cuda and tensor.is_floating_point()]
    return sum(tensor.numel() * min([tensor.element_size(), *arrived[:1]]) for tensor in tensors)


def _training(oom: OomContext) -> Training | None:
    gradients, state, names = 0, 0.0, []
    seen: set[int] = set()
    for optimizer in oom.optimizers:
        for group in objects.attributes_of(optimizer).get("param_groups", ()):
            fresh = (tensor for tensor in group["params"] if id(tensor) not in seen)
            trained = [tensor for tensor in fresh if _gets_a_gradient(oom, optimizer, tensor)]
            seen.update(map(id, trained))
            if size := sum(own_bytes(tensor, oom.shortage.gpu) for tensor in trained):
                gradients += size
                state += size * _states_per_parameter(optimizer, group, oom.shortage.gpu)
                names.append(type(optimizer).__name__)
    return Training(_weights_at_work(oom), gradients, int(state), " and ".join(dict.fromkeys(names))) if names else None


def _gets_a_gradient(oom: OomContext, optimizer: Optimizer, parameter: torch.Tensor) -> bool:
    """One that requires a gradient may still be unused, or be used only under `no_grad`."""
    if oom.stepping is not None:
        return parameter.grad is not None
    state = objects.attributes_of(optimizer).get("state")
    return parameter in state if state else parameter.requires_grad


def _states_per_parameter(optimizer: Optimizer, group: dict[str, Any], gpu: int) -> float:
    """For another library's optimizer, as many as the parameters have that it has got to."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim.") and kind.__name__ in _STATES:
        return _STATES[kind.__name__] + sum(bool(group.get(option)) for option in _OPTIONS_WITH_A_STATE)
    done = {tensor: state for tensor in trained_by(optimizer) if (state := state_of(optimizer, tensor))}
    size = sum(own_bytes(tensor, gpu) for tensor in done)
    return sum(own_bytes(tensor, gpu) for state in done.values() for tensor in state) / size if size else 0
