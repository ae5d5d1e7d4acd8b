"""`skipping()`: swallows the error of a bad batch, unless going on would do harm.

`block` decides. It asks `steps` what there is to clear, and `loops` whether a skip would end a loop.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, ContextManager

from .. import samples
from ..features import Feature
from ..state.policy import Policy
from ..state.report import Report

if TYPE_CHECKING:
    from .block import Skipping


class Skips(Feature):
    def __init__(self) -> None:
        self._is_used = False

    def new_block(self, limit: int, guard: Callable[[], ContextManager[Report]]) -> Skipping:
        from .block import Skipping

        self._is_used = True
        samples.feature.start(Policy())  # now, so that it sees the first batch
        return Skipping(limit, guard)

    def release(self) -> None:
        if self._is_used:
            from .block import stop_watching

            stop_watching()


feature = Skips()
