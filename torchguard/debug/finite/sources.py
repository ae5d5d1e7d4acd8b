"""The best account of a NaN that there is proof for: from the tape if it shows one, or else from a search."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ...explain import modules
from ...explain.non_finite import TO_FIND_THE_OP, Phase, Source, spoilt_buffers
from ...state import policy
from ...state.faults import attempt
from ..samples import Samples
from . import search
from .optimizers import Optimizers
from .tape import Tape
from .trail import Trail

_MOST_GRADIENTS_TO_FOLLOW = 8


class SourceFinder:
    def __init__(self, tape: Tape, optimizers: Optimizers, samples: Samples) -> None:
        self._tape, self._optimizers, self._samples = tape, optimizers, samples

    def of_value(self, value: Tensor) -> Source | None:
        """For the loss, or the argument of a guarded op."""
        models = search.models_behind(value)
        source = self._followed(value) or attempt(lambda: search.source_of(value, models))
        return source and self._completed(source, models)

    def of_gradients(self, bad: Sequence[Tensor], every: Sequence[Tensor]) -> Source:
        """`bad` and `every` are parameters."""
        models = [model for model in modules.all_models() if any(own is bad[0] for own in model.parameters())][:1]
        last_ones = bad[::-1][:_MOST_GRADIENTS_TO_FOLLOW]
        followed = (self._followed(parameter.grad) for parameter in last_ones if parameter.grad is not None)
        source = next(filter(None, followed), None) or search.source_of_gradients(bad, every, models)
        return self._completed(source, models)

    def _followed(self, tensor: Tensor) -> Source | None:
        return None if self._tape.is_blank() else attempt(lambda: Trail(self._tape).follow(tensor))

    def _completed(self, source: Source, models: Sequence[torch.nn.Module]) -> Source:
        tensor, source.tensor = source.tensor, None
        if tensor is not None and source.phase is Phase.INPUT:
            source.samples, facts = attempt(lambda: self._samples.holding_non_finite(tensor)) or ((), [])
            source.more += facts
        if tensor is not None and source.phase is Phase.PARAMETER and (blame := self._optimizers.blame_for(tensor)):
            source.phase, source.op, source.advice = Phase.OPTIMIZER, blame.name, blame.advice
            source.what += f": {blame.why}"
        source.more += spoilt_buffers([name for model in models for name, _ in search.bad_buffers(model)])
        if source.advice == TO_FIND_THE_OP and policy.enclosing().finite is policy.FiniteLevel.OP:
            source.advice = (
                'finite="op" did not see it made, as in a compiled or custom kernel, a sparse op or another rank.'
            )
        return source
