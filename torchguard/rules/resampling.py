"""Padding, resizing and sampling of images and signals."""

from __future__ import annotations

from typing import Any, ClassVar, Iterator, Sequence

import torch
from torch import Tensor

from ..checks.conditions import Condition
from ..checks.rule import value_rule
from ..messages.kinds import Kind
from ..reroute import layout
from ..reroute.rule import reroutes
from ..reroute.sizes import ELEMENTS, Factor, Of, Planes, Sizes, UpperBounds, numbers, product, sizes
from ..reroute.split import Axis


class _Padding(Planes):
    upper_bounds: ClassVar[UpperBounds] = {
        "elements": [product(sizes("input"), numbers("padding"))],
        "planes": [product(sizes("input", stop=2))],
        "reach": [product(Factor(Of.EXTENT, "input"))],
    }

    def __init__(self, input: Tensor, padding: Sequence[int], *_: Any) -> None:
        self.input, self.padding = input, padding

    @property
    def elements(self) -> int:
        count = padded = self.input.numel()
        for size, before, after in zip(self.input.shape[::-1], self.padding[::2], self.padding[1::2]):
            padded = padded // (size or 1) * (size + before + after)
        return max(count, padded)

    @property
    def reach(self) -> int:
        """How far into memory a view extends, if that is further than its size."""
        return 0 if self.input.is_contiguous() else layout.reach(self.input)

    def is_valid(self) -> bool:
        return len(self.padding) == 2 * self.spatial_dims and super().is_valid()


@reroutes("reflection_pad", "reflection_pad1d")
class reflection_pad1d(_Padding):
    """`pad(mode="reflect")`, and so `stft`: split by batch and channels, or on a contiguous copy."""

    form, spatial_dims = "1d", 1


@reroutes("reflection_pad", "reflection_pad2d")
class reflection_pad2d(_Padding):
    form = "2d"


@reroutes("reflection_pad", "reflection_pad3d")
class reflection_pad3d(_Padding):
    form, spatial_dims = "3d", 3


@reroutes("replication_pad", "replication_pad2d")
class replication_pad2d(_Padding):
    """`pad(mode="replicate")`: likewise."""

    form = "2d"


@reroutes("replication_pad", "replication_pad3d")
class replication_pad3d(_Padding):
    form, spatial_dims = "3d", 3


class _Resizing(Planes):
    upper_bounds: ClassVar[UpperBounds] = {
        "elements": [ELEMENTS, product(sizes("input", stop=2), numbers("output_size"))]
    }

    def __init__(self, input: Tensor, output_size: Sequence[int], *_: Any) -> None:
        self.input, self.output_size = input, output_size

    @property
    def shrinkage(self) -> float:
        return max((old / (new or 1) for old, new in zip(self.input.shape[2:], self.output_size)), default=0)

    def is_valid(self) -> bool:
        return self.input.dim() == 2 + self.spatial_dims == 2 + len(self.output_size) and super().is_valid()


@reroutes("interpolate", "upsample_bilinear2d")
class bilinear(_Resizing):
    """`interpolate`, bilinear or 1-D nearest: split by batch and channels."""

    form = "bilinear"


@reroutes("interpolate", "upsample_nearest1d _upsample_nearest_exact1d")
class nearest1d(_Resizing):
    form, spatial_dims = "nearest1d", 1


@reroutes("interpolate", "_upsample_bilinear2d_aa _upsample_bicubic2d_aa")
class antialiased(_Resizing):
    """With `antialias`: on the CPU if shared memory runs out."""

    form = "antialias"


@reroutes("grid_sample", "grid_sampler")
class grid_sample(Sizes):
    """`grid_sample`: split by batch."""

    upper_bounds: ClassVar[UpperBounds] = {"batch": [product(sizes("input", stop=1))]}

    def __init__(self, input: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> None:
        self.input, self.grid, self.suits_cudnn = input, grid, interpolation == padding == 0 and align_corners
        self.batch = len(input) if input.dim() == 4 else 0

    @property
    def cudnn_version(self) -> int:
        """0 if the call does not go through cuDNN."""
        is_small = self.input.size(1) <= 1024 and max(self.input.numel(), self.grid.numel()) < 2**31
        goes_there = self.suits_cudnn and is_small and torch.backends.cudnn.is_acceptable(self.input)
        return torch.backends.cudnn.version() if goes_there else 0

    def is_valid(self) -> bool:
        return self.grid.dim() == 4 and len(self.grid) == self.batch

    def axes(self) -> Sequence[Axis]:
        return [Axis(self.batch, (0, 0), 0)]


@value_rule(
    "roi",
    "torchvision::roi_align torchvision::roi_pool torchvision::ps_roi_align torchvision::ps_roi_pool",
    "boxes",
    always_syncs=True,
    waits_for_import="torchvision.ops",  # not the package, which may be what is importing torch
)
def roi(input: Tensor, boxes: Tensor, *_: Any) -> Iterator[Condition]:
    """torchvision's `roi_align`, `roi_pool` and their `ps_` forms: each box's first column lies in [0, batch)."""
    if input.dim() == 4 and boxes.dim() == 2 and boxes.size(1) == 5 and boxes.is_floating_point():
        images = boxes[:, :1].trunc()  # as the kernels read it
        yield Condition(
            Kind.BOX_IMAGE, "boxes", images, low=0, high=input.size(0) - 1, subject=input, derived_from=boxes
        )
