"""Running compiled code eagerly, so that the tape sees its ops."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, Iterator

import torch

from ...runtime import internals
from ...runtime.patching import Patches


@contextlib.contextmanager
def compiled_code_running_eagerly(on_call: Callable[[], None]) -> Iterator[None]:
    """Before torch 2.6 it goes on running compiled, and a mode sees only the ops that it leaves to torch."""
    if not hasattr(torch.compiler, "set_stance"):
        yield
        return

    def told(choose: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        if args[0] not in (None, False):  # which `torch.compiler.disable` passes
            on_call()
        return choose(*args, **kwargs)

    patches = Patches()
    stance = torch.compiler.set_stance("force_eager")
    patches.wrap(sys.modules[internals.dynamo.EVAL_FRAME], internals.dynamo.CHOOSE_CALLBACK, told)
    try:
        yield
    finally:
        if not sys.is_finalizing():  # `enable()` stays in here until Python exits, when torch can import no more
            patches.undo()
            stance.__exit__(None, None, None)


def compiled_code_may_run_unseen() -> bool:
    return not hasattr(torch.compiler, "set_stance") and internals.dynamo.compiled_graph_count() > 0
