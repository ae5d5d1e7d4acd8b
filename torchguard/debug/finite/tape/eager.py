"""Running compiled code eagerly, so that the tape sees its ops."""

from __future__ import annotations

import contextlib
import importlib
import itertools
from typing import Any, Callable, ContextManager

import torch
import wrapt

from ....runtime import internals, stack
from ....runtime.patching import Patches
from ....state.log import tell_once


def run_compiled_code_eagerly(
    undo: contextlib.ExitStack, is_taped: Callable[[], bool], stepping_aside: Callable[[], ContextManager[None]]
) -> None:
    """On the threads that are taped. Before torch 2.6 it stays compiled, and the tape sees only what it leaves out.

    torch also compiles for itself, to run `cond` or to export. That has to happen, so there the tape steps aside.
    """

    def choose(original: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        if args[0] in (None, False) or not is_taped():  # `torch.compiler.disable` passes those
            return original(*args, **kwargs)
        tell_once('torchguard: with finite="op", compiled code runs eagerly, so that each op can be seen.')
        internals.dynamo.waive_fullgraph()
        return None

    def decorate(original: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        return (
            _calling_within(stepping_aside, compiled)
            if getattr(instance, "export", False) or _is_for_torch_itself()
            else compiled
        )

    eval_frame, patches = importlib.import_module(internals.dynamo.EVAL_FRAME), Patches()
    undo.callback(patches.undo)
    patches.wrap(eval_frame, internals.dynamo.DECORATE, decorate)
    if hasattr(torch.compiler, "set_stance"):  # which is not used, since it acts on every thread and is the program's
        patches.wrap(eval_frame, internals.dynamo.CHOOSE_CALLBACK, choose)


def _is_for_torch_itself() -> bool:
    callers = itertools.takewhile(lambda frame: stack.is_plumbing(frame.f_code.co_filename), stack.frames())
    return any(map(internals.dynamo.compiles_for_itself, callers))


def _calling_within(context: Callable[[], ContextManager[None]], compiled: Callable[..., Any]) -> Any:
    def within(function: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return wrapt.FunctionWrapper(compiled, within)


def compiled_code_may_run_unseen() -> bool:
    return not hasattr(torch.compiler, "set_stance") and internals.dynamo.compiled_graph_count() > 0
