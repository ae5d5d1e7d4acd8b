"""Running a call in pieces along dimensions that it treats independently."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Optional, Sequence

import torch

from ..calls import needs_grad
from .tiles import Fits, plan

Operand = Optional[torch.Tensor]


class Axis(NamedTuple):
    """One independent dimension.

    An input that lacks it, or broadcasts along it, goes whole to every piece. An input may hold a whole
    multiple of `size` along it, as the query does with grouped heads.
    """

    size: int
    input_dims: Sequence[int | None]
    output_dim: int


def split(function: Callable[..., Any], inputs: Sequence[Operand], axes: Sequence[Axis], fits: Fits) -> Any:
    """`function(*inputs)`, computed in pieces whose sizes along `axes` fit. The pieces are differentiable calls."""
    steps = plan([axis.size for axis in axes], fits)
    return _run(function, inputs, [(axis, step) for axis, step in zip(axes, steps) if step < axis.size])


def _run(function: Callable[..., Any], inputs: Sequence[Operand], cuts: Sequence[tuple[Axis, int]]) -> Any:
    if not cuts:
        return function(*inputs)
    axis, step = cuts[0]
    pieces = zip(*(_cut(tensor, dim, axis.size, step) for tensor, dim in zip(inputs, axis.input_dims)))
    join = _Concatenation if needs_grad(inputs) else _Filling
    outputs: list[_Concatenation | _Filling] = []
    for piece in pieces:
        result = _run(function, piece, cuts[1:])
        result_type = type(result)
        parts = result if isinstance(result, tuple) else (result,)
        outputs = outputs or [join(axis, step) for _ in parts]
        for index, output in enumerate(outputs):
            output.add(parts[index])
        del result, parts  # or this piece would stay in memory while the next is computed
    joined = [output.finish() for output in outputs]
    return result_type(joined) if issubclass(result_type, tuple) else joined[0]


def _cut(tensor: Operand, dim: int | None, size: int, step: int) -> Sequence[Operand]:
    if tensor is None or dim is None or not -tensor.dim() <= dim < tensor.dim() or tensor.size(dim) == 1:
        return [tensor] * -(-size // step)
    pieces: Sequence[Operand] = tensor.split(step * (tensor.size(dim) // size), dim)
    return pieces


def _memory_order(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """The permutation that makes the tensor contiguous, and its inverse.

    The joined result keeps the layout of the pieces, because callers `view` what attention returns.
    """
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    return order, [order.index(dim) for dim in range(tensor.dim())]


class _Concatenation:
    """With gradients: the backward pass of `cat` only takes views."""

    def __init__(self, axis: Axis, step: int) -> None:
        self.dim = axis.output_dim
        self.parts: list[torch.Tensor] = []

    def add(self, part: torch.Tensor) -> None:
        self.parts.append(part)

    def finish(self) -> torch.Tensor:
        parts, self.parts = self.parts, []
        order, inverse = _memory_order(parts[0])
        return torch.cat([part.permute(order) for part in parts], inverse[self.dim]).permute(inverse)


class _Filling:
    """Without gradients: each piece is written into one output and freed."""

    def __init__(self, axis: Axis, step: int) -> None:
        self.axis, self.step, self.filled = axis, step, 0

    def add(self, part: torch.Tensor) -> None:
        dim = self.axis.output_dim
        if not self.filled:
            shape = list(part.shape)
            shape[dim] = shape[dim] // self.step * self.axis.size
            order, inverse = _memory_order(part)
            self.whole = part.new_empty([shape[index] for index in order]).permute(inverse)
        self.whole.narrow(dim, self.filled, part.size(dim)).copy_(part)
        self.filled += part.size(dim)

    def finish(self) -> torch.Tensor:
        return self.whole
