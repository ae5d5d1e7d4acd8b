"""What a dispatch mode of ours needs in order to see every op: compiled code has to run eagerly under it."""

from __future__ import annotations

import contextlib
import importlib
import itertools
from typing import Any, Callable, Iterator

import torch
import wrapt

from . import internals, stack
from .installed import BUILD
from .patching import Patches

CAN_CHOOSE_FOR_EACH_CALL = hasattr(getattr(torch, "compiler", None), "set_stance")


def is_on(kind: type) -> bool:
    """On this thread."""
    return kind in map(type, internals.modes.dispatch_modes())  # an old Dynamo would try to compile a generator


@contextlib.contextmanager
def stepping_aside(kind: type[Any]) -> Iterator[None]:
    mode: Any = internals.modes.innermost_dispatch_mode()
    if type(mode) is not kind:
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()


def run_compiled_code_eagerly(patches: Patches, kind: type, on_doing_so: Callable[[], None] = lambda: None) -> None:
    """On the threads that have such a mode, from torch 2.6. `set_stance` would act on all, and is the program's.

    torch also compiles for itself, to run `cond` or to export. That has to happen, so there the mode steps aside.
    """

    def choose(original: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        if args[0] in (None, False) or not is_on(kind):  # `torch.compiler.disable` passes those
            return original(*args, **kwargs)
        on_doing_so()
        internals.dynamo.waive_fullgraph()
        return None

    def decorate(original: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        is_needed = getattr(instance, "export", False) or _is_for_torch_itself()
        return wrapt.FunctionWrapper(compiled, _unseen_by(kind)) if is_needed else compiled

    eval_frame = importlib.import_module(internals.dynamo.EVAL_FRAME)
    patches.wrap(eval_frame, internals.dynamo.DECORATE, decorate)
    if CAN_CHOOSE_FOR_EACH_CALL:
        patches.wrap(eval_frame, internals.dynamo.CHOOSE_CALLBACK, choose)


def let_subclasses_be_made(patches: Patches, kind: type) -> None:
    """On torch 2.4 `as_subclass` fails under any mode, and with it lazy modules. It is known to work from 2.14."""
    if BUILD.release < (2, 14):
        patches.wrap(torch.Tensor, "as_subclass", _unseen_by(kind))


def _is_for_torch_itself() -> bool:
    callers = itertools.takewhile(lambda frame: stack.is_plumbing(frame.f_code.co_filename), stack.frames())
    return any(map(internals.dynamo.compiles_for_itself, callers))


def _unseen_by(kind: type) -> Callable[..., Any]:
    def unseen(function: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        with stepping_aside(kind):
            return function(*args, **kwargs)

    return unseen


def compiled_code_may_run_unseen() -> bool:
    return not CAN_CHOOSE_FOR_EACH_CALL and internals.dynamo.compiled_graph_count() > 0
