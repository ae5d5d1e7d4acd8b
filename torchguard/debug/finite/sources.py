"""The best account of a NaN that there is proof for: from the tape if it shows one, or else from a search."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Sequence

import torch
from torch import Tensor

from ...explain import modules
from ...explain.non_finite import TO_FIND_THE_OP, Phase, Source, spoilt_buffers
from ...runtime import internals, stack
from ...runtime.installed import HAS_DISPATCHER_HOOKS
from ...state import policy
from ...state.faults import attempt
from ..samples import Samples
from . import data, holders, labels, search
from .optimizers import Optimizers
from .tape import Tape
from .values import is_readable

_UNSEEN = 'finite="op" did not see it made, as in a compiled or custom kernel, another rank, or an earlier step.'


class SourceFinder:
    def __init__(self, tape: Tape, optimizers: Optimizers, samples: Samples) -> None:
        self._tape, self._optimizers, self._samples = tape, optimizers, samples

    def of_value(self, value: Tensor, frames: Sequence[FrameType] | None = None) -> Source | None:
        """For the loss, or the argument of a guarded op. `frames` are those that failed, innermost first."""
        frames = list(stack.frames()) if frames is None else frames
        models = holders.models_behind(value, frames)
        source = self.on_the_tape([value])
        if HAS_DISPATCHER_HOOKS and (source is None or source.op in ("nll_loss", "nll_loss2d", "div", None)):
            source = _with_lines_of(source, attempt(lambda: labels.all_ignored(value)))
        source = source or attempt(lambda: search.source_of(value, models, frames))
        return source and self._completed(source, models, frames)

    def unknown(self) -> Source:
        return self._completed(Source(Phase.FORWARD, "not known"), (), ())

    def of_gradients(self, bad: Sequence[Tensor], every: Sequence[Tensor]) -> Source:
        """`bad` and `every` are parameters."""
        models = [model for model in modules.all_models() if any(own is bad[0] for own in model.parameters())][:1]
        gradients = [parameter.grad for parameter in bad if parameter.grad is not None]
        may_be_clipped = len(bad) == len(every) > 1 and all(map(_is_all_nan, gradients))
        source = self.on_the_tape(gradients, are_gradients=True) or search.source_of_gradients(
            bad, models, may_be_clipped
        )
        return self._completed(source, models, list(stack.frames()))

    def on_the_tape(self, tensors: Sequence[Tensor], are_gradients: bool = False) -> Source | None:
        if self._tape.is_blank():
            return None
        from .tape import account

        follow = account.source_of_gradients if are_gradients else account.source_of
        return attempt(lambda: follow(self._tape, tensors))

    def with_its_batch(self, source: Source, frames: Sequence[FrameType] | None = None, passes: int = 1) -> Source:
        """`passes` is the number of backward passes that the gradients come from."""
        if source.phase not in (Phase.PARAMETER, Phase.OPTIMIZER) and "dataset" not in dict(source.more):
            source.more += attempt(lambda: self._samples.the_batch(frames, passes, source.passes_since)) or []
        return source

    def _completed(self, source: Source, models: Sequence[torch.nn.Module], frames: Sequence[FrameType]) -> Source:
        attempt(functools.partial(data.add_samples, source, self._samples, frames))
        tensor = source.tensor
        if tensor is not None and source.phase is Phase.PARAMETER and (blame := self._optimizers.blame_for(tensor)):
            source.phase, source.op, source.advice = Phase.OPTIMIZER, blame.name, blame.advice
            source.what += f": {blame.why}"
        source.more += spoilt_buffers([name for model in models for name, _ in holders.bad_buffers(model)])
        if source.advice and policy.enclosing().finite is policy.FiniteLevel.OP:
            source.advice = source.advice.replace(TO_FIND_THE_OP, _UNSEEN)
        return source


def _with_lines_of(on_the_tape: Source | None, ignored: Source | None) -> Source | None:
    if ignored is not None and on_the_tape is not None:
        ignored.module, ignored.lines = on_the_tape.module, on_the_tape.lines
    return ignored or on_the_tape


def _is_all_nan(gradient: Tensor) -> bool:
    return is_readable(gradient) and bool(internals.tensors.local_part(gradient).isnan().all())
