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
