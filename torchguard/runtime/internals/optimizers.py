"""The hooks that run before an optimizer's step."""

from __future__ import annotations

import importlib
from types import FrameType
from typing import Any, Iterable

from ...frames import variables_of


def own_pre_hooks(optimizer: Any) -> dict[int, Any]:
    """In the order in which they run, which is after the global ones."""
    return getattr(optimizer, "_optimizer_step_pre_hooks", {})


def around_every_step(before: Any, after: Any) -> list[Any]:
    """Ahead of any other hook, which may raise. It returns their handles."""
    module = importlib.import_module("torch.optim.optimizer")
    handles = [module.register_optimizer_step_pre_hook(before), module.register_optimizer_step_post_hook(after)]
    for handle in handles:
        handle.hooks_dict_ref().move_to_end(handle.id, last=False)
    return handles


def steps_underway(optimizer: Any, frames: Iterable[FrameType]) -> int:
    """torch wraps the `step` of each class, so the hooks run again when a subclass calls `super().step()`."""
    wrappers = (frame for frame in frames if "profile_name" in frame.f_code.co_varnames)
    return sum(variables_of(frame).get("self") is optimizer for frame in wrappers)
