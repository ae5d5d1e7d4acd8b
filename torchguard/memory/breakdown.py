"""Where the allocated memory went, in bytes, and all else that the causes are judged on."""

from __future__ import annotations

import collections
import enum
import functools
from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

from torch.nn import Module
from torch.optim import Optimizer

from ..introspect import objects
from ..introspect.failed_call import FailedCall
from ..runtime.stack import Site
from .allocator import Blocks, Shortage


class Role(enum.Enum):
    """Of the tensors that a variable holds."""

    OF_THE_STEP = enum.auto()  # made from this batch, or the batch itself
    GRAPHS = enum.auto()  # of several forward passes
    RESULTS = enum.auto()  # many of one kind
    WEIGHTS = enum.auto()  # a second copy of them
    OTHER = enum.auto()


class Held(NamedTuple):
    size: int
    name: str
    role: Role
    example: str  # the dtype and the shape of its largest tensor
    is_a_container: bool
    is_an_operand: bool  # of the call that failed
    site: Site | None
    steps: int  # of forward passes, or of like items


class HeldByError(NamedTuple):
    size: int
    name: str | None  # None while it is being handled
    kind: str
    site: Site


@dataclass
class Breakdown:
    parameters: collections.Counter[str] = field(default_factory=collections.Counter)  # by model, with its buffers
    cast_weights: int = 0
    gradients: int = 0
    ddp_buckets: int = 0
    optimizers: collections.Counter[str] = field(default_factory=collections.Counter)  # by class
    activations: collections.Counter[str] = field(default_factory=collections.Counter)  # by layers; "" if unknown
    is_checkpointed: bool = False
    held: list[Held] = field(default_factory=list)  # the largest first
    held_by_errors: list[HeldByError] = field(default_factory=list)
    garbage: int = 0
    unnamed: int = 0  # tensors that are alive, and that no variable was found for
    workspaces: int = 0
    freed: int = 0  # between the failure and the count
    unknown: int = 0

    @property
    def of_activations(self) -> int:
        return sum(self.activations.values())

    @property
    def of_the_step(self) -> int:
        """What shrinks with the batch."""
        return self.of_activations + self.freed + self.held_as(Role.OF_THE_STEP)

    @property
    def of_the_models(self) -> int:
        """What does not."""
        weights = sum(self.parameters.values()) + self.cast_weights
        return weights + self.gradients + self.ddp_buckets + sum(self.optimizers.values())

    def held_as(self, *roles: Role) -> int:
        return sum(held.size for held in self.held if held.role in roles)

    def largest_layers(self) -> list[tuple[str, int]]:
        return [(layers, size) for layers, size in self.activations.most_common() if layers and size]


@dataclass
class OomContext:
    call: FailedCall
    shortage: Shortage
    blocks: Blocks
    breakdown: Breakdown
    optimizers: Sequence[Optimizer]
    models: Sequence[Module]  # that the step works with

    def share(self, size: float) -> float:
        """Of what torch could have had."""
        return size / max(1, self.shortage.capacity)

    @property
    def is_training(self) -> bool:
        return self.call.backward_frame is not None or self.breakdown.of_activations > 0

    @functools.cached_property
    def stepping(self) -> Optimizer | None:
        """The optimizer in whose own work it failed, and not in a closure that it has called."""
        for frame in self.call.frames:
            if frame is self.call.backward_frame or frame in self.call.forward_frames[-1:]:
                return None
            owner = objects.named(frame, "self") if frame.f_code.co_name == "step" else None
            if issubclass(type(owner), Optimizer):
                return owner
        return None
