"""Pooling."""

from __future__ import annotations

from typing import Any, ClassVar, Sequence

from torch import Tensor

from ..reroute.rule import reroutes
from ..reroute.sizes import ELEMENTS, Factor, Of, Planes, UpperBounds, numbers, product, sizes
from ..reroute.split import Axis


class _Pooling(Planes):
    @property
    def gives_channels_last(self) -> bool:
        return self.is_channels_last


class _Windows(_Pooling):
    upper_bounds: ClassVar[UpperBounds] = {"elements": [ELEMENTS], "padding": [product(Factor(Of.LARGEST, "padding"))]}

    def __init__(
        self, input: Tensor, kernel_size: Any, stride: Any = (), padding: Any = (0,), *_: Any, **__: Any
    ) -> None:
        self.input, self.kernel_size, self.stride, self.padding = input, kernel_size, stride, max(padding, default=0)

    @property
    def overlaps(self) -> bool:
        return any(window > step for window, step in zip([*self.kernel_size] * 3, [*self.stride] * 3))


class _WindowsBackward(_Windows):
    is_backward_kernel = True
    upper_bounds: ClassVar[UpperBounds] = {}

    def __init__(self, grad: Tensor, input: Tensor, *rest: Any) -> None:
        super().__init__(input, *rest)


@reroutes("avg_pool", "avg_pool2d")
class avg_pool2d(_Windows):
    """`avg_pool1d`, `2d`: on a contiguous copy."""

    form = "2d"


@reroutes("avg_pool", "avg_pool2d_backward", only_compiled=True)
class avg_pool2d_backward(_WindowsBackward):
    form = "2d"


@reroutes("avg_pool", "avg_pool3d")
class avg_pool3d(_Windows):
    """`avg_pool3d`: split by batch and channels."""

    form, spatial_dims = "3d", 3


@reroutes("avg_pool", "avg_pool3d_backward", only_compiled=True)
class avg_pool3d_backward(_WindowsBackward):
    form, spatial_dims = "3d", 3


class _Adaptive(_Pooling):
    upper_bounds: ClassVar[UpperBounds] = {
        "elements": [ELEMENTS, product(sizes("input", stop=-2), numbers("output_size"))],
        "span": [product(sizes("input", start=-2), numbers("output_size"))],
        "shared_bytes": [product(sizes("input", start=-1), times=16), product(numbers("output_size"), times=16)],
    }

    def __init__(self, input: Tensor, output_size: Sequence[int], **_: Any) -> None:
        self.input, self.output_size = input, output_size

    @property
    def span(self) -> int:
        return max(map(int.__mul__, self.input.shape[-2:], self.output_size), default=0)

    @property
    def shared_bytes(self) -> int:
        """The least that the channels_last backward kernel asks for."""
        return 8 * (0, *self.input.shape)[-1] + sum(self.output_size) * self.input.element_size()

    def is_valid(self) -> bool:
        return len(self.output_size) == 2 and super().is_valid()


class _AdaptiveBackward(_Adaptive):
    is_backward_kernel = True
    upper_bounds: ClassVar[UpperBounds] = {}

    def __init__(self, grad: Tensor, input: Tensor, *_: Any) -> None:
        super().__init__(input, grad.shape[-2:])


@reroutes("adaptive_pool", "_adaptive_avg_pool2d")
class adaptive_avg_pool(_Adaptive):
    """`adaptive_avg_pool1d`, `2d`: split by batch and channels, on a contiguous copy, or on the CPU."""

    form = "avg"


@reroutes("adaptive_pool", "_adaptive_avg_pool2d_backward", only_compiled=True)
class adaptive_avg_pool_backward(_AdaptiveBackward):
    form = "avg"


@reroutes("adaptive_pool", "adaptive_max_pool2d")
class adaptive_max_pool(_Adaptive):
    """`adaptive_max_pool1d`, `2d`: split likewise."""

    form = "max"


@reroutes("adaptive_pool", "adaptive_max_pool2d_backward", only_compiled=True)
class adaptive_max_pool_backward(_AdaptiveBackward):
    form = "max"


@reroutes("fractional_max_pool", "fractional_max_pool2d fractional_max_pool3d")
class fractional_max_pool(Planes):
    """`fractional_max_pool2d`, `3d`: split by batch and channels."""

    upper_bounds: ClassVar[UpperBounds] = {"planes": [product(sizes("input", stop=2))]}

    def __init__(self, input: Tensor, kernel_size: Any, output_size: Any, random_samples: Tensor) -> None:
        self.input, self.samples = input, random_samples
        self.spatial_dims = 3 if random_samples.shape[-1:] == (3,) else 2

    def is_valid(self) -> bool:
        batch, channels = (1, 1, *self.input.shape[: -self.spatial_dims])[-2:]
        has_samples = self.samples.shape[1:] == (channels, self.spatial_dims) and len(self.samples) >= batch
        return has_samples and super().is_valid()

    def axes(self) -> Sequence[Axis]:
        leading = self.input.shape[: -self.spatial_dims]  # the samples lead with a batch even if the input does not
        return [
            Axis(size, (dim, None, None, dim + 2 - len(leading)), dim, dense=(3,)) for dim, size in enumerate(leading)
        ]
