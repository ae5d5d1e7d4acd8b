"""A checkpointed forward pass is run again with the settings that it first had.

The backward pass may come after the block has ended, or on autograd's own thread. Under other settings the second run
would lose its fallback, or gain one, and would then not match the first.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable

from .. import features
from ..runtime import internals
from ..runtime.calls import current_policy
from ..runtime.patching import Patches
from ..state import policy

_patches = Patches()


def install_if_imported() -> None:
    """On some releases, importing that module takes longer than all the rest of `enable()`."""
    module = sys.modules.get(internals.training.CHECKPOINT_MODULE)
    if module is None or _patches:
        return
    for path, position in internals.training.TAKERS_OF_THE_FUNCTION.items():
        if hasattr(module, path.partition(".")[0]):
            _patches.wrap(module, path, functools.partial(_carry_the_settings, position))


def remove() -> None:
    _patches.undo()


def _carry_the_settings(position: int, take: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    if len(args) <= position:
        return take(*args, **kwargs)
    function, settings = args[position], current_policy()
    contexts = [context for feature in features.loaded if (context := feature.for_recomputation())]

    def carried(*args: Any, **kwargs: Any) -> Any:
        with policy.applying(settings), contextlib.ExitStack() as entered:
            for context in contexts:
                entered.enter_context(context())
            return function(*args, **kwargs)

    return take(*args[:position], carried, *args[position + 1 :], **kwargs)
