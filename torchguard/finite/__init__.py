"""Finding where a NaN was born.

With `finite`, `watch` checks the loss and the gradients. `finder` then asks the `op_log`, which `finite="op"` fills,
and otherwise `search`, which looks at what is still there. `ops` holds what both know of ops, and `data` adds samples.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import TYPE_CHECKING, Callable, ContextManager, NamedTuple

import torch

from .. import samples
from ..features import Feature
from ..introspect.modules import models_in
from ..messages.finding import Finding
from ..messages.text import Fact
from ..runtime import device, internals, stack
from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..samples import Samples
from ..state.policy import FiniteLevel, Policy

if TYPE_CHECKING:
    from .finder import SourceFinder
    from .op_log import OpLog
    from .op_log.switch import ModeSwitch
    from .optimizers import Optimizers
    from .watch import Watch


class _Parts(NamedTuple):
    op_log: OpLog
    optimizers: Optimizers
    finder: SourceFinder
    watch: Watch
    mode_switch: ModeSwitch


class Finite(Feature):
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._parts: _Parts | None = None
        self._lock = threading.Lock()

    @property
    def parts(self) -> _Parts:
        """Made at the first need, since most programs never meet a NaN."""
        return self._parts or self._make_parts()

    def _make_parts(self) -> _Parts:
        from .finder import SourceFinder
        from .op_log import OpLog
        from .op_log.switch import ModeSwitch
        from .optimizers import Optimizers
        from .watch import Watch

        with self._lock:
            if self._parts is None:
                op_log, optimizers = OpLog(), Optimizers()
                finder = SourceFinder(op_log, optimizers, self._samples)
                self._parts = _Parts(op_log, optimizers, finder, Watch(op_log, optimizers, finder), ModeSwitch(op_log))
            return self._parts

    def start(self, settings: Policy) -> None:
        if settings.finite:
            self.parts.watch.hooks.add_user(settings)
        if settings.finite is FiniteLevel.OP:
            self.parts.mode_switch.start(settings)

    def stop(self, settings: Policy, error: BaseException | None) -> None:
        if settings.finite is FiniteLevel.OP:
            self.parts.mode_switch.stop(settings)
        if settings.finite:
            self.parts.watch.hooks.remove_user(settings)

    def release(self) -> None:
        if self._parts is not None:
            self._parts.op_log.erase()
            self._parts.optimizers.begin_afresh()
            if not self._parts.watch.hooks.users:
                self._parts.watch.step_hooks.undo()

    def is_logging(self) -> bool:
        return self._parts is not None and self._parts.mode_switch.is_on()

    def for_recomputation(self) -> Callable[[], ContextManager[None]]:
        return functools.partial(self._as_before, self.is_logging())

    def _as_before(self, was_logging: bool) -> ContextManager[None]:
        return contextlib.nullcontext() if self._parts is None else self._parts.mode_switch.as_before(was_logging)

    def explain_finding(self, finding: Finding, values: torch.Tensor | None) -> None:
        if finding.stats and finding.stats.not_finite and values is not None and finding.call_site.is_whole:
            source = self.parts.finder.of_value(values)
            if source is not None:
                finding.facts += source.facts()
                finding.advice = source.advice or "Mend that source, and not this call."
                finding.sample_info = source.sample_info

    def explain_error(self, error: BaseException) -> str | None:
        from ..introspect import failed_call
        from . import raised

        if not raised.may_be_about_a_nan(error) or device.is_capturing() or internals.modes.is_tracing():
            return None
        if torch.cuda.is_initialized() and device.is_dead():
            return None
        with device.waits_allowed(), failed_call.examining(error, error) as call, torch.no_grad():
            frames = call.unchanged_frames if error.__traceback__ else []
            variable = raised.nan_variable_in(frames)
            return variable and raised.note_for(error, variable, frames, self.parts.finder)

    def explain_tensor(self, tensor: torch.Tensor) -> list[Fact]:
        """For `describe`: where its NaN or inf came from, if the op log shows that."""
        if self._parts is None:
            return []
        with device.waits_allowed(), internals.modes.unobserved(), torch.no_grad():
            frames = list(stack.frames())
            source = self._parts.finder.in_the_log([tensor], frames, models_in(frames))
        if source is None and self.is_logging():
            return [("source", 'no op that finite="op" remembers has made it')]
        return source.facts() if source else []


feature = Finite(samples.feature) if HAS_DISPATCHER_HOOKS else Feature()  # all that is below needs torch 2.4
