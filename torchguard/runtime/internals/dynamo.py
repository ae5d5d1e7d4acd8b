"""Dynamo, the front end of `torch.compile`. Nothing here imports it."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Callable, TypeVar

from .names import private

F = TypeVar("F", bound=Callable[..., Any])

EVAL_FRAME = "torch._dynamo.eval_frame"
CHOOSE_CALLBACK = "_callback_from_stance"  # in that module, from torch 2.6; each compiled call asks it what to do
DECORATE = "_TorchDynamoContext.__call__"  # likewise; it turns a function into a compiled one
BACKEND_WRAPPER = "torch._dynamo.backends.common"  # through which aot_eager and its like trace a graph

_set_strategy = private("torch._C._dynamo.eval_frame.set_code_exec_strategy", (2, 7))
_Strategy = private("torch._C._dynamo.eval_frame._FrameExecStrategy", (2, 7))
_Action = private("torch._C._dynamo.eval_frame._FrameAction", (2, 7))
_skip_code = private("torch._C._dynamo.eval_frame.skip_code", (2, 0), (2, 7))
_set_eval_frame = private("torch._C._dynamo.eval_frame.set_eval_frame", (2, 0))
_is_exporting = private("torch.compiler.is_exporting", (2, 7))
_set_frame_count = private("torch._C._dynamo.eval_frame.set_fullgraph_compiled_frame_count", (2, 14))


def never_compiled(function: F) -> F:
    """Keep Dynamo out of `function` and all that it calls: at a graph break it would compile those frames too."""
    if _set_strategy:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))
    if _set_strategy or not _skip_code:
        return function

    def without_dynamo(*args: Any, **kwargs: Any) -> Any:
        prior = _set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _set_eval_frame(prior)

    _skip_code(without_dynamo.__code__)
    without_dynamo._torchdynamo_disable = True  # type: ignore[attr-defined]  # or a caller's trace would enter it
    return without_dynamo  # type: ignore[return-value]


def compiled_only_inline(function: F) -> F:
    """As a part of a caller's graph, but never as a frame of its own. On old torch, `never_compiled` breaks a graph."""
    if _skip_code and not _set_strategy:
        _skip_code(function.__code__)
        return function
    return never_compiled(function)


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def switch_of_old_releases() -> tuple[Any, str]:
    """Before torch 2.6: the function with which each compiled call turns Dynamo on, after its module."""
    module = sys.modules[EVAL_FRAME]
    return module, "_maybe_set_eval_frame" if hasattr(module, "_maybe_set_eval_frame") else "set_eval_frame"


def waive_fullgraph() -> None:
    """Keep the running `fullgraph=True` call from failing because nothing in it was compiled."""
    if _set_frame_count is not None and _set_frame_count(-1) >= 0:  # -1 stops the count, and it is set only from there
        _set_frame_count(1)


def compiles_for_itself(frame: FrameType) -> bool:
    """Whether this is a part of torch that needs Dynamo even in an eager program."""
    module = frame.f_globals.get("__name__", "")
    return bool(module.startswith(("torch._higher_order_ops", "torch.nn.attention", "torch.export", "torch._export")))


def compiled_graph_count() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters.get("stats", {}).get("unique_graphs", 0)) if utils else 0


def _tracer() -> Any:
    return getattr(getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None), "current_tx", None)


def is_compiling() -> bool:
    """Whether Dynamo, or the backend that it has called, is at work in this thread."""
    return _tracer() is not None


def is_exporting() -> bool:
    return bool(getattr(_tracer(), "export", False) or (_is_exporting and _is_exporting()))


def forbids_graph_breaks() -> bool:
    """Whether Dynamo is tracing, and a graph break would be an error."""
    tracing = _tracer()
    return bool(getattr(tracing, "one_graph", False) or getattr(tracing, "error_on_graph_break", False))
