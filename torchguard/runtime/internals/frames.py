"""Recognising torch's own frames on the Python stack."""

from __future__ import annotations

from types import FrameType
from typing import Iterable

from ...frames import argument_of


def is_dispatch_plumbing(frame: FrameType) -> bool:
    """The frames that torch puts between an op's caller and a mode."""
    return frame.f_globals.get("__name__") in ("torch._compile", "torch._dynamo.eval_frame", "torch._ops")


def is_autograd_engine(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def op_called_by(frame: FrameType) -> str | None:
    """The name of the `torch.ops` op, if this frame is its `__call__`."""
    if frame.f_code.co_name == "__call__" and frame.f_globals.get("__name__") == "torch._ops":
        return f"torch.ops.{argument_of(frame, frame.f_code.co_varnames[0])}"
    return None


def triton_kernel_launched_by(callers: Iterable[FrameType]) -> str | None:
    """If the innermost frames are those of Triton's launcher, or of Inductor's."""
    for frame in callers:
        module = frame.f_globals.get("__name__") or "triton."  # Inductor's launchers are made by exec
        if not module.startswith(("triton.", "torch._inductor.runtime.")):
            return None
        function = getattr(argument_of(frame), "fn", None)
        if frame.f_code.co_name == "run" and hasattr(function, "__name__"):
            return str(function.__name__)  # type: ignore[union-attr]
    return None


def is_loading_a_file(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.serialization" and frame.f_code.co_name == "load"


def is_moving_a_module(frame: FrameType) -> bool:
    """As `Module.to` and `Module.cuda` do."""
    return frame.f_globals.get("__name__") == "torch.nn.modules.module" and frame.f_code.co_name == "_apply"


def is_a_foreach_step(frame: FrameType) -> bool:
    """The implementation of an optimizer that works on all its parameters at once, with temporaries for all."""
    return frame.f_code.co_name.startswith("_multi_tensor_")


def is_starting_backward(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.autograd" and frame.f_code.co_name in ("backward", "grad")
