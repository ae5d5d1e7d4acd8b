"""All that the causes are judged on."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Sequence

from torch.nn import Module
from torch.optim import Optimizer

from ...explain.failed_call import FailedCall
from ...runtime import objects
from .account import Account
from .shortage import Blocks, Shortage


@dataclass
class Scene:
    call: FailedCall
    shortage: Shortage
    blocks: Blocks
    account: Account
    optimizers: Sequence[Optimizer]
    models: Sequence[Module]  # that the step works with

    def share(self, size: float) -> float:
        """Of what torch could have had."""
        return size / max(1, self.shortage.capacity)

    @property
    def is_training(self) -> bool:
        return self.call.backward_frame is not None or self.account.of_activations > 0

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
