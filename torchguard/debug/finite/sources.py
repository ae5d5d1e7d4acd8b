"""The best account of a NaN that there is proof for: from the tape if it shows one, or else from a search."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Sequence

from torch import Tensor

from ...explain import modules
from ...explain.model_tree import ModelTree
from ...explain.non_finite import UNDER_THE_TAPE, Phase, Source, spoilt_buffers
from ...explain.notes import SampleInfo
from ...runtime import internals, stack
from ...runtime.installed import HAS_DISPATCHER_HOOKS
from ...state import policy
from ...state.faults import attempt
from ..samples import Samples
from . import data, holders, labels, search
from .optimizers import Optimizers
from .tape import Tape
from .values import is_readable


class SourceFinder:
    def __init__(self, tape: Tape, optimizers: Optimizers, samples: Samples) -> None:
        self._tape, self._optimizers, self._samples = tape, optimizers, samples

    def of_value(self, value: Tensor, frames: Sequence[FrameType] | None = None) -> Source | None:
        """For the loss, or the argument of a guarded op. `frames` are those that failed, innermost first."""
        frames = list(stack.frames()) if frames is None else frames
        known = modules.models_in(frames)
        models = ModelTree(holders.models_behind(value, known, frames))
        source = self.on_the_tape([value], frames, known)
        if HAS_DISPATCHER_HOOKS and (source is None or source.op in ("nll_loss", "nll_loss2d", "div", None)):
            source = _with_lines_of(source, attempt(lambda: labels.all_ignored(value)))
        source = source or attempt(lambda: search.source_of(value, models, frames))
        return source and self._completed(source, models, frames)

    def unknown(self) -> Source:
        return self._completed(Source(Phase.FORWARD, "not known"), ModelTree(()), ())

    def of_gradients(self, bad: Sequence[Tensor], every: Sequence[Tensor]) -> Source:
        """`bad` and `every` are parameters."""
        frames = list(stack.frames())
        known = modules.models_in(frames)
        models = ModelTree(known.model_of(user.module) for user in known.users.get(id(bad[0]), ())[:1])
        gradients = [parameter.grad for parameter in bad if parameter.grad is not None]
        may_be_clipped = len(bad) == len(every) > 1 and all(map(_is_all_nan, gradients))
        source = self.on_the_tape(gradients, frames, known, are_gradients=True)
        return self._completed(source or search.source_of_gradients(bad, models, may_be_clipped), models, frames)

    def on_the_tape(
        self, tensors: Sequence[Tensor], frames: Sequence[FrameType], known: ModelTree, are_gradients: bool = False
    ) -> Source | None:
        if self._tape.is_blank():
            return None
        from .tape import account
        from .tape.playback import Playback

        follow = account.source_of_gradients if are_gradients else account.source_of
        return attempt(lambda: follow(self._tape, Playback(self._tape, tensors, frames, known), tensors))

    def with_its_batch(self, source: Source, frames: Sequence[FrameType] | None = None, passes: int = 1) -> Source:
        """`passes` is the number of backward passes that the gradients come from."""
        if source.phase not in (Phase.PARAMETER, Phase.OPTIMIZER) and not source.sample_info.facts:
            facts = attempt(lambda: self._samples.the_batch(frames, passes, source.passes_since))
            source.add_samples(SampleInfo(facts=facts or ()))
        return source

    def _completed(self, source: Source, models: ModelTree, frames: Sequence[FrameType]) -> Source:
        attempt(functools.partial(data.add_samples, source, self._samples, frames))
        tensor = source.tensor
        if tensor is not None and source.phase is Phase.PARAMETER and (blame := self._optimizers.blame_for(tensor)):
            source.phase, source.op, source.advice = Phase.OPTIMIZER, blame.name, blame.advice
            source.what += f": {blame.why}"
        source.more += spoilt_buffers([name for name, _ in holders.bad_buffers(models)])
        if source.advice and policy.enclosing().finite is policy.FiniteLevel.OP:
            source.advice = UNDER_THE_TAPE.get(source.advice, source.advice)
        return source


def _with_lines_of(on_the_tape: Source | None, ignored: Source | None) -> Source | None:
    if ignored is not None and on_the_tape is not None:
        ignored.module, ignored.lines = on_the_tape.module, on_the_tape.lines
    return ignored or on_the_tape


def _is_all_nan(gradient: Tensor) -> bool:
    return is_readable(gradient) and bool(internals.tensors.local_part(gradient).isnan().all())
