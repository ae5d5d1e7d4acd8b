"""The hooks that run before an optimizer's step."""

from __future__ import annotations

from types import FrameType
from typing import Any, Iterable


def own_pre_hooks(optimizer: Any) -> dict[int, Any]:
    """In the order in which they run, which is after the global ones."""
    return getattr(optimizer, "_optimizer_step_pre_hooks", {})


def steps_underway(optimizer: Any, frames: Iterable[FrameType]) -> int:
    """torch wraps the `step` of each class, so the hooks run again when a subclass calls `super().step()`."""
    wrappers = (frame for frame in frames if "profile_name" in frame.f_code.co_varnames)
    return sum(frame.f_locals.get("self") is optimizer for frame in wrappers)
