"""Finding where a NaN was born.

With `finite`, `watch` checks the loss and the gradients. `sources` then asks the `tape`, which `finite="op"` fills, and
otherwise `search`, which looks at what is still there. `ops` holds what both know about ops, and `data` adds samples.
"""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, ContextManager, NamedTuple

import torch

from ...explain.finding import Finding
from ...explain.modules import models_in
from ...explain.text import Fact
from ...runtime import device, internals, stack
from ...state.policy import FiniteLevel, Policy
from ..instrument import Instrument
from ..samples import Samples

if TYPE_CHECKING:
    from .optimizers import Optimizers
    from .sources import SourceFinder
    from .tape import Tape
    from .tape.taping import Taping
    from .watch import Watch


class _Parts(NamedTuple):
    tape: Tape
    optimizers: Optimizers
    finder: SourceFinder
    watch: Watch
    taping: Taping


class Finite(Instrument):
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._parts: _Parts | None = None
        self._lock = threading.Lock()

    @property
    def parts(self) -> _Parts:
        """Made at the first need, since most programs never meet a NaN."""
        return self._parts or self._make_parts()

    def _make_parts(self) -> _Parts:
        from .optimizers import Optimizers
        from .sources import SourceFinder
        from .tape import Tape
        from .tape.taping import Taping
        from .watch import Watch

        with self._lock:
            if self._parts is None:
                tape, optimizers = Tape(), Optimizers()
                finder = SourceFinder(tape, optimizers, self._samples)
                self._parts = _Parts(tape, optimizers, finder, Watch(tape, optimizers, finder), Taping(tape))
            return self._parts

    def start(self, settings: Policy) -> None:
        if settings.finite:
            self.parts.watch.start()
        if settings.finite is FiniteLevel.OP:
            self.parts.taping.start(settings)

    def stop(self, settings: Policy, error: BaseException | None) -> None:
        if settings.finite is FiniteLevel.OP:
            self.parts.taping.stop(settings)
        if settings.finite:
            self.parts.watch.stop()

    def release(self) -> None:
        if self._parts is not None:
            self._parts.tape.erase()
            self._parts.optimizers.begin_afresh()

    def is_taping(self) -> bool:
        return self._parts is not None and self._parts.taping.is_on()

    def taping_as_before(self, was_taping: bool) -> ContextManager[None]:
        return contextlib.nullcontext() if self._parts is None else self._parts.taping.as_before(was_taping)

    def explain_finding(self, finding: Finding, values: torch.Tensor | None) -> None:
        if finding.survey and finding.survey.not_finite and values is not None and finding.origin.is_whole:
            source = self.parts.finder.of_value(values)
            if source is not None:
                finding.facts += source.facts()
                finding.advice = source.advice or "NaN and inf are made upstream, so mend the source and not this call."
                finding.sample_info = source.sample_info

    def explain_error(self, error: BaseException) -> str | None:
        from . import raised

        if not raised.may_be_about_a_nan(error) or device.is_capturing() or internals.modes.is_tracing():
            return None
        if torch.cuda.is_initialized() and device.is_dead():
            return None
        with device.waits_allowed(), internals.modes.unobserved(), torch.no_grad():
            frames = raised.failing_frames(error)
            holder = raised.holder_in(frames)
            return holder and raised.note_for(error, holder, frames, self.parts.finder)

    def explain_tensor(self, tensor: torch.Tensor) -> list[Fact]:
        """For `describe`: where its NaN or inf came from, if the tape shows that."""
        if self._parts is None:
            return []
        with device.waits_allowed(), internals.modes.unobserved(), torch.no_grad():
            frames = list(stack.frames())
            source = self._parts.finder.on_the_tape([tensor], frames, models_in(frames))
        if source is None and self.is_taping():
            return [("source", 'no op that finite="op" remembers has made it')]
        return source.facts() if source else []
