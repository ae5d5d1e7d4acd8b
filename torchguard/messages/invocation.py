"""A call as the user wrote it, which is often not the op that reached the hook."""

from __future__ import annotations

import dis
import itertools
import linecache
import re
from types import CodeType
from typing import Any, NamedTuple, Sequence

import torch

from ..frames import argument_of, cached_by_code
from ..introspect import objects
from ..runtime import internals, stack
from ..runtime.call_sites import CallSite, capture_whole, line_at
from ..runtime.tensors import TENSOR_LIKE
from ..state.internal_errors import attempt
from .text import Fact, summary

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


def op_name(op_path: str, call_site: CallSite) -> str:
    """`op_path` is the op's dotted name, such as torch.ops.aten.gather.default."""
    if call_site.traced and call_site.traced.function:
        return call_site.traced.function
    functional = list(itertools.takewhile(lambda call: call[0].co_filename == stack.FUNCTIONAL, call_site.calls))
    if functional:
        return functional[-1][0].co_name.lstrip("_")
    if call_site.traced:
        on_line = {word for line in call_site.traced.lines[:1] for word in re.findall(r"\w+", linecache.getline(*line))}
    else:
        on_line = _names_on_line(*call_site.calls[0]) if call_site.calls else set()
    name = op_path.split(".")[3 if op_path.startswith("torch.ops.") else -1]
    name = re.sub(r"^_?linalg_|^_|_forward(_only)?$|_nd$|_batch_chunked.*", "", name)
    name += "_" * (
        name == "index_put" and name not in on_line and bool(call_site.traced)
    )  # a graph has no in-place ops
    if name in on_line:
        return name
    outer = (caller for caller in _REACHED_FROM.get(name, ()) if caller in on_line)
    return next(outer, {**_SUBSCRIPTS, **_RENAMED}.get(name, name))


@cached_by_code
def _names_on_line(code: CodeType, offset: int) -> set[str]:
    """Read from the bytecode, which is there even when the source is not."""
    starts, wanted = dict(dis.findlinestarts(code)), line_at(code, offset)
    names, line = set(), None
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset, line)
        if line == wanted and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME"):
            names.add(instruction.argval)
    return names


def shape_as_passed(name: str, tensor: torch.Tensor, may_search_the_caller: bool) -> torch.Size:
    """Of the running call's argument of this name, before `torch.nn.functional` or the op reshaped it into `tensor`."""
    frame = stack.functional_frame()
    if frame is None:
        return tensor.shape
    caller = frame.f_back
    if frame.f_code.co_name == "embedding_bag" and name == "input" and (bags := len(argument_of(frame, "offsets"))):
        # It overwrites a 2-D input with a flat view, so look for the original in the view's base and in the caller.
        candidates = [internals.tensors.view_base(tensor)]
        if caller and (may_search_the_caller or stack.is_plumbing(caller.f_code.co_filename)):
            candidates += [found.value for found in objects.tensors_within(objects.variables_in(caller))]
        shape = bags, tensor.numel() // bags
        for candidate in candidates:
            if candidate is not None and candidate.shape == shape and candidate.data_ptr() == tensor.data_ptr():
                return torch.Size(shape)
        return tensor.shape
    passed = argument_of(frame, name)
    return passed.shape if isinstance(passed, torch.Tensor) and passed.numel() == tensor.numel() else tensor.shape


class Invocation(NamedTuple):
    op_path: str  # how a script would spell the op
    names: Sequence[str]  # of the leading arguments
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def named_args(self) -> list[tuple[str, Any]]:
        return [(self.names[at] if at < len(self.names) else f"arg{at}", value) for at, value in enumerate(self.args)]

    def op_name(self, call_site: CallSite | None = None) -> str:
        return attempt(lambda: op_name(self.op_path, call_site or capture_whole())) or self.op_path

    def tensor_facts(self) -> list[Fact]:
        named = self.named_args()[: len(self.names) or None]
        return [(name, summary(value)) for name, value in named if isinstance(value, TENSOR_LIKE)]
