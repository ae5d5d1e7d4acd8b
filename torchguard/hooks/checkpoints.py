"""A checkpointed forward pass is run again with the settings that it first had.

The backward pass may come after the block has ended, or on autograd's own thread. Under other settings the second run
would lose its fallback, or gain one, and would then not match the first.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from ..debug import FINITE
from ..runtime import internals
from ..runtime.calls import current_policy
from ..runtime.patching import Patches
from ..state import policy

_patches = Patches()


def install_if_imported() -> None:
    """On some releases, importing that module takes longer than all the rest of `enable()`."""
    module = sys.modules.get(internals.checkpoint.MODULE)
    if module is None or _patches:
        return
    for path, position in internals.checkpoint.TAKERS_OF_THE_FUNCTION.items():
        if hasattr(module, path.partition(".")[0]):
            _patches.wrap(module, path, functools.partial(_carry_the_settings, position))


def remove() -> None:
    _patches.undo()


def _carry_the_settings(position: int, take: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    if len(args) <= position:
        return take(*args, **kwargs)
    function, settings, was_taping = args[position], current_policy(), FINITE.is_taping()

    def carried(*args: Any, **kwargs: Any) -> Any:
        with policy.applying(settings), FINITE.taping_as_before(was_taping):
            return function(*args, **kwargs)

    return take(*args[:position], carried, *args[position + 1 :], **kwargs)
