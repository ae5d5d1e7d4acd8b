"""What a GradScaler remembers of the step that is underway."""

from __future__ import annotations

from typing import Any, Collection

from .names import lookup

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
