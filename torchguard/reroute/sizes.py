"""Measuring a call of an op, for comparison with the table of known bugs.

For the compiled front, a rule also gives each measure an upper bound: a product that it never exceeds. A call whose
products are all below the thresholds is of ordinary size.
"""

from __future__ import annotations

import enum
import math
from typing import Any, Callable, ClassVar, Mapping, NamedTuple, Sequence

from torch import Tensor

from ..runtime.calls import Args, Options
from ..runtime.tensors import needs_grad
from . import layout
from .known_bugs import Fallback
from .split import Axis

_ALL_DIMS = 64


class Of(enum.IntEnum):
    """What a factor takes from its argument. An argument that is None gives 0."""

    SIZES = 0  # the product of a tensor's `shape[start:stop]`, where 0 counts as 1
    EXTENT = 1  # that, or how far the tensor extends in memory, whichever is more
    NUMBERS = 2  # the product of 1 + |n|, for a number or a list of them
    LARGEST = 3  # |n|, or the largest in a list
    INVERSE = 4  # 1 / |n|, and at least 1
    IS_FLOAT64 = 5  # 1 or 0, as are the rest
    IS_EXPANDED = 6  # whether a stride is 0
    IS_HALF = 7  # float16 or bfloat16
    NEEDS_GRAD = 8
    HAS_A_SIZE_OF_1 = 9  # in `shape[start:stop]`, as for the next
    HAS_64_MODULO_128 = 10


class Factor(NamedTuple):
    of: Of
    argument: str  # a parameter of the rule's class
    start: int = 0
    stop: int = _ALL_DIMS


class UpperBound(NamedTuple):
    factors: Sequence[Factor]
    times: int


UpperBounds = Mapping[str, Sequence[UpperBound]]  # by measure. It never exceeds the highest of them, in a valid call


def product(*factors: Factor, times: int = 1) -> UpperBound:
    return UpperBound(factors, times)


def sizes(argument: str, start: int = 0, stop: int = _ALL_DIMS) -> Factor:
    return Factor(Of.SIZES, argument, start, stop)


def numbers(argument: str) -> Factor:
    return Factor(Of.NUMBERS, argument)


ELEMENTS = product(sizes("input"))
OF_THE_INPUT: UpperBounds = {"elements": [ELEMENTS]}


class Sizes:
    """A rule's subclass takes the op's arguments, and has an attribute for each `measure` of its bugs.

    It is built for every call, so `__init__` should only keep what it is given.
    """

    form = ""  # tells a rule's several ops apart, for the bugs that concern only one
    fits_the_cpu = True  # where no split is enough
    input: Tensor
    args: Args  # set once a measure has reached a threshold, as are the next two
    options: Options
    is_backward_kernel = False
    is_likely_wrong = False  # for a bug that depends on the values, where they may not be read
    out_of_reach: tuple[Fallback, ...] = ()  # fallbacks that only the op which calls this one could take
    mask_position: int | None = None  # attention's mask has aligned strides, which a copy of a piece would lose
    upper_bounds: ClassVar[
        UpperBounds
    ] = {}  # if it has some for each measure, the compiled front passes the ordinary calls

    def __init__(self, input: Tensor, *_: Any, **__: Any) -> None:
        self.input = input

    @property
    def elements(self) -> int:
        """Of the input or the result, whichever is larger."""
        return self.input.numel()

    @property
    def backward(self) -> bool:
        return self.is_backward_kernel or needs_grad(self.args)

    @property
    def gives_channels_last(self) -> bool:
        """Whether the whole call's result and gradient are, for an op whose fallback is a contiguous copy."""
        return False

    def is_valid(self) -> bool:
        """False for a call that torch would reject, and should."""
        return True

    def axes(self) -> Sequence[Axis]:
        """The dimensions that the op treats independently, outermost first."""
        return ()

    # An op that needs more than cutting along its axes defines this.
    split: Callable[[Callable[..., Any], Callable[..., bool]], Any] | None = None

    def rearranged(self, op: Callable[..., Any]) -> Any:
        """For a fallback of this op's own: the whole call, in a shape or layout that the kernel gets right."""
        raise NotImplementedError

    def facts(self) -> list[tuple[str, str]]:
        """For the message, where the shapes and dtypes of the arguments do not show the cause."""
        return []

    def went_wrong(self, result: Any, op: Callable[..., Any]) -> bool:
        """For a bug that depends on the values."""
        raise NotImplementedError


class Planes(Sizes):
    """For input of shape ([batch,] channels, *spatial). Every tensor of the call leads with the same dimensions."""

    spatial_dims = 2
    output_size: Sequence[int] = ()

    @property
    def planes(self) -> int:
        return max(self.input.shape[: -self.spatial_dims], default=1)

    @property
    def elements(self) -> int:
        return max(self.input.numel(), math.prod((*self.input.shape[: -self.spatial_dims], *self.output_size)))

    @property
    def is_channels_last(self) -> bool:
        return self.input.dim() == 4 and layout.is_taken_for_channels_last(self.input)

    def is_valid(self) -> bool:
        return self.input.dim() - self.spatial_dims in (1, 2) and self.input.numel() > 0

    def axes(self) -> Sequence[Axis]:
        leading = self.input.shape[: -self.spatial_dims]
        return [Axis(size, [dim] * len(self.args), dim) for dim, size in enumerate(leading)]


class AlongOneDim(Sizes):
    """An op that works along `dim`, and treats all the other dimensions independently."""

    upper_bounds: ClassVar[UpperBounds] = {"elements": [ELEMENTS], "last_start": [ELEMENTS]}

    def __init__(self, input: Tensor, dim: int = -1, *_: Any, **__: Any) -> None:
        self.input, self.dim = input, dim

    @property
    def last_start(self) -> int:
        """The offset of the last block that the dimensions before `dim` select. A kernel steps on from there."""
        blocks = math.prod(self.input.shape[: self.dim])
        return self.elements - self.elements // blocks if blocks else 0

    @property
    def is_along_last(self) -> bool:
        return self.dim % self.input.dim() == self.input.dim() - 1

    def is_valid(self) -> bool:
        return -self.input.dim() <= self.dim < self.input.dim()

    def axes(self) -> Sequence[Axis]:
        others = [(dim, size) for dim, size in enumerate(self.input.shape) if dim != self.dim % self.input.dim()]
        return [Axis(size, [dim] * len(self.args), dim) for dim, size in others]
