"""The call as the user wrote it, which is often not the op that reached the hook."""

from __future__ import annotations

import dis
import re

import torch

from .. import callers, internals
from ..calls import tensors_in
from ..conditions import Condition

# Functions written in C++ leave no frame, so their names are looked for on the calling line.
_REACHED_FROM = {
    "gather": ("take_along_dim",),
    "inv_ex": ("inverse", "inv", "tensorinv"),
    "solve_ex": ("solve", "tensorsolve"),
    "cholesky_ex": ("cholesky",),
    "reflection_pad1d": ("pad", "stft"),
}
_RENAMED = {"nll_loss2d": "nll_loss", "cross_entropy_loss": "cross_entropy", "grid_sampler": "grid_sample"}
_SUBSCRIPTS = {"index": "x[...]", "index_put_": "x[...] = v"}


def op_name(source: str) -> str:
    """`source` is the op's dotted name, such as torch.ops.aten.gather.default."""
    name = source.split(".")[3 if source.startswith("torch.ops.") else -1]
    return callers.functional_name() or name_of_op(name, _names_on_calling_line())


def name_of_op(name: str, on_line: set[str]) -> str:
    name = re.sub(r"^_?linalg_|^_|_forward(_only)?$|_nd$", "", name)
    if name in _SUBSCRIPTS and name not in on_line:
        return _SUBSCRIPTS[name]
    if name in on_line:
        return name
    return next((outer for outer in _REACHED_FROM.get(name, ()) if outer in on_line), _RENAMED.get(name, name))


def _names_on_calling_line() -> set[str]:
    """Read from the bytecode, which is there even when the source is not."""
    frame = next(callers.frames(), None)
    if frame is None:
        return set()
    starts = dict(dis.findlinestarts(frame.f_code))
    names, line = set(), None
    for instruction in dis.get_instructions(frame.f_code):
        line = starts.get(instruction.offset, line)
        if line == frame.f_lineno and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME"):
            names.add(instruction.argval)
    return names


def as_passed(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The user's argument of this name, before `torch.nn.functional` or the op reshaped it into `tensor`."""
    frame = callers.functional_frame()
    passed = frame.f_locals.get(name) if frame else None
    return passed if isinstance(passed, torch.Tensor) and passed.numel() == tensor.numel() else tensor


def values_as_passed(condition: Condition) -> torch.Tensor:
    frame, flat = callers.functional_frame(), condition.values
    if frame and frame.f_back and frame.f_code.co_name == "embedding_bag" and condition.argument == "input":
        # It overwrites a 2-D input with a flat view, so look for the original in the view's base and in the caller.
        shape = len(frame.f_locals["offsets"]), flat.numel() // len(frame.f_locals["offsets"])
        candidates = tensors_in([internals.view_base(flat), *frame.f_back.f_locals.values()])
        return next((each for each in candidates if each.shape == shape and each.data_ptr() == flat.data_ptr()), flat)
    return as_passed(condition.argument, flat)
