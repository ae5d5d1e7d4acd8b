"""What a training step uses beside its model: losses, optimizers, GradScaler, checkpointing, DDP and FSDP."""

from __future__ import annotations

import importlib
import sys
from types import FrameType
from typing import Any, Callable, Collection, Iterable

import torch

from ...frames import variables_of
from .names import lookup, private

_OPTIMIZER = "torch.optim.optimizer"


def own_pre_hooks(optimizer: Any) -> dict[int, Any]:
    """In the order in which they run, which is after the global ones."""
    return getattr(optimizer, "_optimizer_step_pre_hooks", {})


def around_every_step(before: Any, after: Any) -> list[Any]:
    """Ahead of any other hook, which may raise. It returns their handles."""
    module = importlib.import_module(_OPTIMIZER)
    handles = [module.register_optimizer_step_pre_hook(before), module.register_optimizer_step_post_hook(after)]
    for handle in handles:
        handle.hooks_dict_ref().move_to_end(handle.id, last=False)
    return handles


def after_every_step(hook: Any) -> Any:
    """It returns the hook's handle."""
    return importlib.import_module(_OPTIMIZER).register_optimizer_step_post_hook(hook)


def optimizer_stepping_in(frame: FrameType) -> Any:
    """If the frame is that of torch's wrapper around a `step`."""
    is_the_wrapper = "profile_name" in frame.f_code.co_varnames and frame.f_globals.get("__name__") == _OPTIMIZER
    return variables_of(frame).get("self") if is_the_wrapper else None


def steps_underway(optimizer: Any, frames: Iterable[FrameType]) -> int:
    """torch wraps the `step` of each class, so the hooks run again when a subclass calls `super().step()`."""
    return sum(optimizer_stepping_in(frame) is optimizer for frame in frames)


SCALER = lookup("torch.amp.GradScaler") or lookup("torch.cuda.amp.GradScaler")  # None before 1.6


def make_ready(scaler: Any, optimizers: Collection[Any]) -> None:
    """So that each may be unscaled and stepped again. What overflowed stays on record for `update()`."""
    ids = set(map(id, optimizers))
    for key, state in getattr(scaler, "_per_optimizer_states", {}).items():
        if key in ids:
            state["stage"] = type(state["stage"]).READY


def overflow_flags(scaler: Any, optimizer: Any) -> list[Any]:
    """After `step`: for each device, a tensor that is not 0 if the optimizer's gradients there were not finite."""
    state = getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer), {})
    return list(state.get("found_inf_per_device", {}).values())


def scale_of(scaler: Any) -> Any:
    """On its device. None before the first loss is scaled."""
    return getattr(scaler, "_scale", None)


CHECKPOINT_MODULE = "torch.utils.checkpoint"

# Where torch takes the function that it will run again, and the position of that argument. A release has some of them.
TAKERS_OF_THE_FUNCTION = {
    "CheckpointFunction.forward": 1,
    "_CheckpointFrame.__init__": 0,
    "_checkpoint_without_reentrant": 0,
}


def is_a_placeholder(packed: object) -> bool:
    """What a checkpoint stores in the graph in place of a tensor."""
    return type(packed).__module__ == CHECKPOINT_MODULE


def gathered_parameters(instances_of: Callable[[type], list[Any]]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """FSDP2's whole parameters, which are those in the graph, each with the shard that stands for it in its module."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param"), "FSDPParam", None)
    records = [] if kind is None else [vars(record) for record in instances_of(kind)]
    return [(record["_unsharded_param"], record["sharded_param"]) for record in records if "_unsharded_param" in record]


def is_checkpointing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == CHECKPOINT_MODULE


# What the losses of `torch.nn.functional` call, with every argument by position.
CROSS_ENTROPY, NLL_LOSS = "torch._C._nn.cross_entropy_loss", "torch._C._nn.nll_loss_nd"
private(CROSS_ENTROPY, (2, 4))
private(NLL_LOSS, (2, 4))


def has_never_run(ddp: Any) -> bool:
    """Whether no forward pass has gone through it. With a reducer in Python, none has to."""
    return vars(ddp).get("_lazy_init_ran") is False and not vars(ddp).get("_use_python_reducer")


def collectives_so_far() -> int:
    """In all process groups. Asking makes none. Some backends do not count, and raise."""
    groups = list(torch.distributed.distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined,unused-ignore]


def reduced_parameters(ddp: Any) -> list[torch.Tensor]:
    """In the order of DDP's numbers. They are those that needed a gradient when it was made, whatever they need now."""
    reduced = {id(own) for bucket in ddp.reducer._get_zeros_like_grad_buckets() for own in bucket.parameters()}
    return [parameter for parameter in ddp._module_parameters if id(parameter) in reduced]
