"""Standalone scripts that fail as a call did. They hold shapes, dtypes and one bad value, and no other data."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..runtime.tensors import TENSOR_LIKE, TensorMeta, needs_grad, tensors_in
from .finding import ValueStats
from .invocation import Invocation
from .kinds import Kind

_PREAMBLE = """\
# Recorded on torch {version}.
import torch

try:  # Delete this block to see what torch does unguarded.
    import torchguard
    torchguard.enable({options})
except ImportError:
    pass
"""


_PREAMBLE_FOR_OUR_OWN_CALL = """\
# Recorded on torch {version}.
import torch
import torchguard

torchguard.enable({options})
"""


def bad_data_script(invocation: Invocation, kind: Kind, culprit: torch.Tensor, stats: ValueStats) -> str:
    script = _Script(identity_matrices=False, integers_are_ones=kind in (Kind.PIVOT, Kind.BLOCK_PIVOT))
    call = script.call(invocation)
    is_beyond_int64 = isinstance(stats.value, int) and stats.value >= 2**63  # not every torch can assign it
    plant = kind.value.plant.format(
        name=script.names.get(id(culprit)),
        position=", ".join(map(str, stats.position)) or "...",
        last=stats.position[-1] if stats.position else 0,
        value=f"torch.tensor({stats.value}, dtype=torch.uint64)"
        if is_beyond_int64
        else script.literal("", stats.value),
    )
    if invocation.op_path.startswith("torchguard."):
        return script.finish(_PREAMBLE_FOR_OUR_OWN_CALL, "", [plant, call])
    return script.finish(_PREAMBLE, "", [*filter(None, [plant]), f"result = {call}"])


def unsafe_call_script(invocation: Invocation, identity_matrices: bool) -> str:
    script = _Script(identity_matrices)
    statements = [f"result = {script.call(invocation)}"]
    if needs_grad(invocation.args):
        wanted = [script.names[id(tensor)] for tensor in tensors_in(invocation.args) if tensor.requires_grad]
        statements[:0] = [f"{name}.requires_grad_()" for name in dict.fromkeys(wanted)]
        statements.append("(result[0] if isinstance(result, tuple) else result).sum().backward()")
    return script.finish(_PREAMBLE, "strict=True", statements)


class _Script:
    def __init__(self, identity_matrices: bool, integers_are_ones: bool = False) -> None:
        self.identity_matrices, self.integers_are_ones = identity_matrices, integers_are_ones
        self.names: dict[int, str] = {}
        self.lines: list[str] = []
        self.on_cuda = False

    def call(self, invocation: Invocation) -> str:
        arguments = [self.literal(name, value) for name, value in invocation.named_args()]
        arguments += [f"{name}={self.literal(name, value)}" for name, value in invocation.kwargs.items()]
        return f"{invocation.op_path}({', '.join(arguments)})"

    def literal(self, name: str, value: Any) -> str:
        if isinstance(value, TENSOR_LIKE):
            return self.names.get(id(value)) or self.declare(name, value)
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(self.literal(f'{name}{at}', item) for at, item in enumerate(value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        return "None" if isinstance(value, torch.Generator) else repr(value)

    def declare(self, name: str, tensor: torch.Tensor | TensorMeta) -> str:
        """Stand in for a tensor with values that are valid for every op."""
        self.names[id(tensor)] = name
        self.on_cuda |= tensor.is_cuda
        shape, options = list(tensor.shape), f'dtype={tensor.dtype}, device="{tensor.device.type}"'
        if self.identity_matrices and len(shape) >= 2 and shape[-1] == shape[-2]:
            self.lines.append(f"{name} = torch.eye({shape[-1]}, {options}).expand({shape}).contiguous()")
        else:
            fill = "ones" if tensor.is_floating_point() or self.integers_are_ones else "zeros"
            self.lines.append(f"{name} = torch.{fill}({shape}, {options})")
        if (
            isinstance(tensor, torch.Tensor) and tensor.dtype == torch.bool
        ):  # how many entries a mask selects is a shape
            self.lines.append(f"{name}.view(-1)[:{int(tensor.sum())}] = True")
        return name

    def finish(self, preamble: str, options: str, statements: list[str]) -> str:
        wait = ["torch.cuda.synchronize()"] if self.on_cuda else []
        preamble = preamble.format(version=torch.__version__, options=options)
        return "\n".join([preamble, *self.lines, *statements, *wait, ""])
