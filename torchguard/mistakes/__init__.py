"""Warnings about mistakes in training that raise no error.

`losses` looks at the first few calls from each line, and `optimizers` at the first few steps of each optimizer. Each
check works through a `Look`, and only reads.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from .. import samples
from ..features import Feature
from ..rules.mistakes import MISTAKES
from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..samples import Samples
from ..state.internal_errors import attempt
from ..state.policy import Policy

if TYPE_CHECKING:
    from .hooks import MistakeHooks


class Mistakes(Feature):
    """It stays on until `disable()`, since one block may hold only one step."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._hooks: MistakeHooks | None = None
        self._is_on = False
        self._lock = threading.Lock()

    def start(self, settings: Policy) -> None:
        if self._is_on or settings.skip.issuperset(MISTAKES):
            return
        from .hooks import MistakeHooks

        with self._lock:
            if not self._is_on:
                self._hooks = self._hooks or MistakeHooks(self._samples.memory)
                attempt(self._hooks.install, "watching for mistakes")
                self._is_on = True

    def release(self) -> None:
        with self._lock:
            if self._hooks is not None:
                self._hooks.release()
            self._is_on = False

    def remove(self) -> None:
        if self._hooks is not None:
            self._hooks.remove()


feature = Mistakes(samples.feature) if HAS_DISPATCHER_HOOKS else Feature()
