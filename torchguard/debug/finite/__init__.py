"""Finding where a NaN was born.

`search` looks at what is still there once a rule has refused one. With `finite`, `watch` checks the loss and the
gradients, and with `finite="op"`, `taping` puts every op on the `tape` so that `trail` can follow the value back.
"""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, ContextManager, NamedTuple

import torch

from ...explain.finding import Finding
from ...state.policy import FiniteLevel, Policy
from ..instrument import Instrument
from ..samples import Samples

if TYPE_CHECKING:
    from .sources import SourceFinder
    from .tape import Tape
    from .taping import Taping
    from .watch import Watch


class _Parts(NamedTuple):
    tape: Tape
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
        from .taping import Taping
        from .watch import Watch

        with self._lock:
            if self._parts is None:
                tape, optimizers = Tape(), Optimizers()
                finder = SourceFinder(tape, optimizers, self._samples)
                self._parts = _Parts(tape, finder, Watch(tape, optimizers, finder), Taping(tape))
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

    def is_taping(self) -> bool:
        return self._parts is not None and self._parts.taping.is_on()

    def taping_as_before(self, was_taping: bool) -> ContextManager[None]:
        return contextlib.nullcontext() if self._parts is None else self._parts.taping.as_before(was_taping)

    def explain_finding(self, finding: Finding, values: torch.Tensor | None) -> None:
        if finding.survey and finding.survey.not_finite and values is not None and finding.origin.is_whole:
            source = self.parts.finder.of_value(values)
            if source is not None:
                finding.facts += source.facts()
                finding.advice, finding.samples = source.advice, finding.samples or source.samples
