"""The best source of a NaN that there is proof for: from the op log if it shows one, or else from a search."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Sequence

from torch import Tensor

from ..introspect import modules
from ..introspect.model_tree import ModelTree
from ..introspect.values import bad_buffers, is_readable
from ..messages.notes import SampleInfo
from ..runtime import internals, stack
from ..samples import Samples
from ..state import policy
from ..state.internal_errors import attempt
from . import data, search, weights
from .op_log import OpLog
from .optimizers import Optimizers
from .source import WITH_THE_OP_LOG, Phase, Source, spoilt_buffers


class SourceFinder:
    def __init__(self, op_log: OpLog, optimizers: Optimizers, samples: Samples) -> None:
        self._op_log, self._optimizers, self._samples = op_log, optimizers, samples

    def of_value(self, value: Tensor, frames: Sequence[FrameType] | None = None) -> Source | None:
        """For the loss, or the argument of a guarded op. `frames` are those that failed, innermost first."""
        frames = list(stack.frames()) if frames is None else frames
        known = modules.models_in(frames)
        models = ModelTree(weights.models_behind(value, known, frames))
        source = self.in_the_log([value], frames, known)
        if source is None or source.op in ("nll_loss", "nll_loss2d", "div", None):
            source = _with_lines_of(source, attempt(lambda: search.all_ignored(value)))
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
        source = self.in_the_log(gradients, frames, known, are_gradients=True)
        return self._completed(source or search.source_of_gradients(bad, models, may_be_clipped), models, frames)

    def in_the_log(
        self, tensors: Sequence[Tensor], frames: Sequence[FrameType], known: ModelTree, are_gradients: bool = False
    ) -> Source | None:
        if self._op_log.is_blank():
            return None
        from .op_log import wording
        from .op_log.reader import LogReader

        follow = wording.source_of_gradients if are_gradients else wording.source_of
        return attempt(lambda: follow(self._op_log, LogReader(self._op_log, tensors, frames, known), tensors))

    def with_its_batch(self, source: Source, frames: Sequence[FrameType] | None = None, passes: int = 1) -> Source:
        """`passes` is the number of backward passes that the gradients come from."""
        if source.phase not in (Phase.PARAMETER, Phase.OPTIMIZER) and not source.sample_info.facts:
            facts = attempt(lambda: self._samples.the_batch(frames, passes, source.passes_since))
            source.add_samples(SampleInfo(facts=facts or ()))
        return source

    def _completed(self, source: Source, models: ModelTree, frames: Sequence[FrameType]) -> Source:
        attempt(functools.partial(data.add_samples, source, self._samples, frames))
        tensor = source.tensor
        if (
            tensor is not None
            and source.phase is Phase.PARAMETER
            and (underflow := self._optimizers.underflow_in(tensor))
        ):
            source.phase, source.op, source.advice = Phase.OPTIMIZER, underflow.name, underflow.advice
            source.what += f": {underflow.why}"
        source.more += spoilt_buffers([name for name, _ in bad_buffers(models)])
        if source.advice and policy.enclosing().finite is policy.FiniteLevel.OP:
            source.advice = WITH_THE_OP_LOG.get(source.advice, source.advice)
        return source


def _with_lines_of(in_the_log: Source | None, ignored: Source | None) -> Source | None:
    if ignored is not None and in_the_log is not None:
        ignored.module, ignored.lines = in_the_log.module, in_the_log.lines
    return ignored or in_the_log


def _is_all_nan(gradient: Tensor) -> bool:
    return is_readable(gradient) and bool(internals.tensors.local_part(gradient).isnan().all())
