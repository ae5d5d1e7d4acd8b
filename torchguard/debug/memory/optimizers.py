"""What an optimizer holds, read without running its code."""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from ...runtime.objects import attributes_of
from .reach import Reach, Reached, Root


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    groups = attributes_of(optimizer).get("param_groups", ())  # a wrapper has none of its own
    return [parameter for group in groups for parameter in group["params"]]


def state_of(optimizer: Optimizer, parameter: Tensor | None = None) -> list[Tensor]:
    state = attributes_of(optimizer).get("state", {})
    entries = list(state.values()) if parameter is None else [state.get(parameter)]
    return [found.value for found in Reach((Reached(Root(""), (), entry) for entry in entries), {}).tensors]
