"""Running a call in pieces: choosing the tiles, cutting the arguments and joining the results."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch

from ..runtime.tensors import Shape, needs_grad
from . import layout

TileFits = Callable[[Shape], bool]  # must stay true when any size shrinks


def plan(sizes: Sequence[int], fits: TileFits) -> Shape:
    """A large tile that fits, grown from the innermost dimension outwards. All ones if nothing fits."""
    tile = [1] * len(sizes)
    for dim, size in reversed(list(enumerate(sizes))):
        low, high = 1, size
        while low < high:
            tile[dim] = (low + high + 1) // 2
            low, high = (tile[dim], high) if fits(tuple(tile)) else (low, tile[dim] - 1)
        pieces = -(-size // low)
        tile[dim] = -(-size // pieces)  # even pieces: the same count, with a lower peak
    return tuple(tile)


def tiles(sizes: Sequence[int], tile: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Index tuples that cover the box exactly once."""
    cuts = [[slice(at, min(at + step, size)) for at in range(0, size, step)] for size, step in zip(sizes, tile)]
    return itertools.product(*cuts)


class Axis(NamedTuple):
    """One independent dimension.

    An input that lacks it, or broadcasts along it, goes whole to every piece. An input may hold a whole
    multiple of `size` along it, as the query does with grouped heads.
    """

    size: int
    input_dims: Sequence[int | None]  # for the leading arguments
    output_dim: int | Sequence[int | None]  # for all results, or for each; one with None is the same in every piece
    least_rank: int = 0  # a result of fewer dimensions is the same in every piece too
    dense: Sequence[int] = ()  # the arguments whose strides the kernel ignores
    keeps_input_order: bool = False  # the kernel may lay its results out as its input is, in any order


def split(function: Callable[..., Any], inputs: Sequence[Any], axes: Sequence[Axis], fits: TileFits) -> Any:
    """`function(*inputs)`, computed in pieces whose sizes along `axes` fit. The pieces are differentiable calls."""
    steps = plan([axis.size for axis in axes], fits)
    return _run(function, inputs, [(axis, step) for axis, step in zip(axes, steps) if step < axis.size])


def first_piece(inputs: Sequence[Any], axes: Sequence[Axis], steps: Sequence[int]) -> list[Any]:
    """Views, for measuring."""
    piece = list(inputs)
    for axis, step in zip(axes, steps):
        for at, (tensor, dim) in enumerate(zip(piece, axis.input_dims)):
            if dim is not None and _extends_along(tensor, dim):
                piece[at] = tensor.narrow(dim, 0, step * (tensor.size(dim) // axis.size))
    return piece


def _run(function: Callable[..., Any], inputs: Sequence[Any], cuts: Sequence[tuple[Axis, int]]) -> Any:
    if not cuts:
        return function(*inputs)
    axis, step = cuts[0]
    dims = itertools.chain(axis.input_dims, itertools.repeat(None))
    pieces = zip(*(_cut(tensor, dim, axis, step) for tensor, dim in zip(inputs, dims)))
    outputs: list[_Same] = []
    for piece in pieces:
        result = _run(function, [x.contiguous() if at in axis.dense else x for at, x in enumerate(piece)], cuts[1:])
        result_type = type(result)
        parts = result if isinstance(result, tuple) else (result,)
        outputs = outputs or [_joiner(part, at, axis, step, inputs) for at, part in enumerate(parts)]
        for index, output in enumerate(outputs):
            output.add(parts[index])
        del result, parts  # or this piece would stay in memory while the next is computed
    joined = [output.finish() for output in outputs]
    return result_type(joined) if issubclass(result_type, tuple) else joined[0]


def _extends_along(value: Any, dim: int) -> bool:
    return isinstance(value, torch.Tensor) and -value.dim() <= dim < value.dim() and value.size(dim) > 1


def _cut(value: Any, dim: int | None, axis: Axis, step: int) -> Sequence[Any]:
    if dim is None or not _extends_along(value, dim):
        return [value] * math.ceil(axis.size / step)
    size = step * (value.size(dim) // axis.size)
    return layout.cut(value, size, dim, value.stride() if axis.keeps_input_order else ())


def _joiner(part: Any, at: int, axis: Axis, step: int, inputs: Sequence[Any]) -> _Same:
    dim = axis.output_dim if isinstance(axis.output_dim, int) else axis.output_dim[at]
    if dim is None or not isinstance(part, torch.Tensor) or part.dim() < axis.least_rank:
        return _Same()
    order = layout.order_of(part, inputs[0].stride() if axis.keeps_input_order else ())
    return _Concatenation(dim, order) if needs_grad(inputs) else _Filling(dim, order, step, axis.size)


class _Same:
    whole: Any = None

    def add(self, part: Any) -> None:
        self.whole = part if self.whole is None else self.whole

    def finish(self) -> Any:
        return self.whole


class _Concatenation(_Same):
    """With gradients: the backward pass of `cat` only takes views."""

    def __init__(self, dim: int, order: list[int]) -> None:
        self.dim, self.order = dim, order
        self.parts: list[torch.Tensor] = []

    def add(self, part: torch.Tensor) -> None:
        self.parts.append(part)

    def finish(self) -> torch.Tensor:
        parts, self.parts, inverse = self.parts, [], layout.inverse(self.order)
        whole = layout.concatenate([part.permute(self.order) for part in parts], inverse[self.dim])
        return whole if self.order == sorted(self.order) else whole.permute(inverse)


class _Filling(_Same):
    """Without gradients: each piece is written into one output and freed."""

    def __init__(self, dim: int, order: list[int], step: int, size: int) -> None:
        self.dim, self.order, self.step, self.size, self.filled = dim, order, step, size, 0

    def add(self, part: torch.Tensor) -> None:
        if self.whole is None:
            shape = list(part.shape)
            shape[self.dim] = shape[self.dim] // self.step * self.size
            strides = [math.prod(shape[inner] for inner in self.order[at + 1 :]) for at in layout.inverse(self.order)]
            self.whole = torch.empty_strided(shape, strides, dtype=part.dtype, device=part.device)
        self.whole.narrow(self.dim, self.filled, part.size(self.dim)).copy_(part)
        self.filled += part.size(self.dim)
