"""Valid calls that some torch gets wrong on a GPU, as data. docs/known-bad.md is generated from this table."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Callable

from .releases import Build, Release

INT32 = 2**31
GRID_YZ = 65535  # the most blocks that a launch may have along y or z
NEVER = (999, 0)
SMALL_BYTES = 32 << 20  # below this, asking the driver for free memory would cost more than it could save


@dataclass(frozen=True)
class Limit:
    rule: str
    call: str
    condition: str
    exceeded_by: Callable[[SimpleNamespace], bool]  # takes the sizes that the rule measured
    result: str
    link: str
    reproduced: bool = False  # with the real wheel's host code; otherwise only reported
    certain: bool = True  # the call fails or is silently wrong, so strict mode may refuse it
    since: Release = (0, 0)
    fixed: Release = NEVER
    backends: tuple[str, ...] = ("cuda",)
    toolkit_fixed: Release = NEVER


def _pytorch(number: int) -> str:
    return f"https://github.com/pytorch/pytorch/issues/{number}"  # GitHub redirects to a pull request


def _outgrows_memory(sizes: SimpleNamespace) -> bool:
    return bool(sizes.backward and sizes.backward_bytes > SMALL_BYTES and sizes.backward_bytes > sizes.free_bytes())


def _too_many_planes(sizes: SimpleNamespace) -> bool:
    return bool(max(sizes.batch, sizes.channels) > GRID_YZ)


REFUSED = "the kernel launch is refused"
REFUSED_OR_UNWRITTEN = "the kernel launch is refused or, from 2^32 distances, most of the result is left unwritten"
ERROR_OR_WRONG = "it fails or silently returns wrong values"

# fmt: off
LIMITS = (
    Limit(
        "cdist", "cdist backward", "more than 1,048,560 distances",
        lambda s: s.backward and s.distances > 16 * GRID_YZ,
        REFUSED, _pytorch(49928), reproduced=True, fixed=(1, 8),
    ),
    Limit(
        "cdist", "cdist backward", "(batch - 1) x rows x rows x width reaches 2^31",
        lambda s: s.backward and (s.distances - s.distances // s.batch) * s.width >= INT32,
        "the kernel writes out of bounds", _pytorch(193099), fixed=(2, 15),
    ),
    *(
        limit
        for rule in ("cdist", "pdist")
        for limit in (
            Limit(
                rule, rule, "2^31 distances or more", lambda s: s.distances >= INT32,
                REFUSED_OR_UNWRITTEN, _pytorch(128791), reproduced=True, fixed=(2, 15),
            ),
            Limit(
                rule, rule, "2^24 distances or more", lambda s: s.distances >= 2**24,
                ERROR_OR_WRONG, _pytorch(188006), fixed=(2, 15), backends=("rocm",),
            ),
            Limit(
                rule, f"{rule} backward", "a temporary of rows x rows x width elements exceeds free memory",
                _outgrows_memory, "it runs out of memory", _pytorch(24345),
                reproduced=True, certain=False, backends=("cuda", "rocm"),
            ),
        )
    ),
    *(
        Limit(
            rule, rule, "more than 65,536 matrices", lambda s: s.batch > 65536,
            ERROR_OR_WRONG, _pytorch(196745), backends=("rocm",),
        )
        for rule in ("inverse", "solve")
    ),
    Limit(
        "solve", "batched solve, lu_solve", "order or right-hand sides above 1,024",
        lambda s: s.batched and max(s.order, s.right_hand_sides) > 1024,
        REFUSED, _pytorch(36921), since=(1, 4), fixed=(1, 10),
    ),
    Limit(
        "solve_triangular", "solve_triangular", "more than 524,280 right-hand sides, on the batched kernel",
        lambda s: s.batched_kernel and s.right_hand_sides > 8 * GRID_YZ,
        "cuBLAS fails", _pytorch(79191), since=(1, 11), fixed=(2, 3), toolkit_fixed=(12, 1),
    ),
    Limit(
        "solve_triangular", "solve_triangular",
        "more than 524,280 right-hand sides and two or more matrices, on the batched kernel",
        lambda s: s.batched_kernel and s.batch > 1 and s.right_hand_sides > 8 * GRID_YZ,
        "it silently returns wrong values", _pytorch(187717), since=(2, 3), toolkit_fixed=(13, 2),
    ),
    Limit(
        "eigh", "eigh, eigvalsh", "more than about 32,000 matrices", lambda s: s.batch > 32000,
        "cuSOLVER is likely to fail", "https://github.com/mujocolab/mjlab/pull/732", certain=False, since=(2, 8),
    ),
    Limit(
        "large_cross_entropy", "cross_entropy, nll_loss on (N, C)", "2^31 logits or more",
        lambda s: not s.spatial and s.logits >= INT32,
        "the kernel reads out of bounds", _pytorch(85786), since=(1, 11), fixed=(1, 13),
    ),
    Limit(
        "large_cross_entropy", "cross_entropy, nll_loss on (N, C, d...)", "2^31 logits or more",
        lambda s: s.spatial and s.logits >= INT32,
        "a device-side assert fires on valid targets", _pytorch(108345), fixed=(2, 2),
    ),
    Limit(
        "large_cross_entropy", 'cross_entropy, nll_loss with reduction="none"', "more than 2^32 logits",
        lambda s: not s.reduced and s.logits > 2**32,
        "it silently returns wrong values", _pytorch(111484), fixed=(2, 2),
    ),
    Limit(
        "large_cross_entropy", "cross_entropy, nll_loss backward on (N, C, d...)", "2^31 logits or more",
        lambda s: s.backward and s.spatial and s.logits >= INT32,
        "the kernel writes out of bounds", _pytorch(190139), fixed=(2, 14),
    ),
    Limit(
        "large_cross_entropy", "cross_entropy backward on (N, C, d...)", "more than 2^32 logits",
        lambda s: s.backward and s.spatial and s.softmax and s.logits > 2**32,
        "the gradient is silently wrong", _pytorch(188031), fixed=(2, 15),
    ),
    Limit(
        "attention", "scaled_dot_product_attention, flash", "batch or heads above 65,535",
        lambda s: max(s.batch, s.heads) > GRID_YZ and s.kernel() == "flash",
        REFUSED, _pytorch(146704), reproduced=True, since=(2, 0), fixed=(2, 15),
    ),
    Limit(
        "attention", "scaled_dot_product_attention, memory-efficient", "batch above 65,535",
        lambda s: s.batch > GRID_YZ and s.kernel() == "efficient",
        REFUSED, _pytorch(146704), reproduced=True, since=(2, 0), fixed=(2, 8),
    ),
    Limit(
        "attention", "scaled_dot_product_attention, memory-efficient", "batch above 65,535, with dropout",
        lambda s: s.batch > GRID_YZ and s.dropout and s.kernel() == "efficient",
        "torch raises an error", _pytorch(146704), reproduced=True, since=(2, 8), fixed=(2, 15),
    ),
    Limit(
        "attention", "scaled_dot_product_attention, memory-efficient", "heads above 65,535",
        lambda s: s.heads > GRID_YZ and s.kernel() == "efficient",
        REFUSED, _pytorch(142228), reproduced=True, since=(2, 0), fixed=(2, 15),
    ),
    Limit(
        "reflection_pad", "1-D reflection padding, stft", "batch or channels above 65,535", _too_many_planes,
        REFUSED, _pytorch(165861), reproduced=True, fixed=(2, 10),
    ),
    Limit(
        "reflection_pad", "1-D reflection padding, stft backward", "batch or channels above 65,535",
        lambda s: s.backward and _too_many_planes(s),
        REFUSED, _pytorch(185024), reproduced=True, since=(2, 10), fixed=(2, 13),
    ),
    Limit(
        "fractional_max_pool", "fractional_max_pool2d, 3d", "batch or channels above 65,535", _too_many_planes,
        REFUSED, "https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/cuda/FractionalMaxPool2d.cu",
        reproduced=True,
    ),
    Limit(
        "grid_sample", "grid_sample through cuDNN", "batch above 65,535", lambda s: s.batch > GRID_YZ and s.cudnn(),
        "cuDNN fails", _pytorch(88380),
    ),
)
# fmt: on


@functools.lru_cache(maxsize=None)
def applying(build: Build, rule: str) -> tuple[Limit, ...]:
    """A rule's limits on this build, the certain ones first. A limit with no known fix applies to every later torch."""
    found = []
    for limit in LIMITS:
        on_this_platform = build.backend in limit.backends and build.toolkit < limit.toolkit_fixed
        if limit.rule != rule or not on_this_platform or build.release < limit.since:
            continue
        if build.release < limit.fixed:
            found.append(limit)
        elif build.release == limit.fixed and build.prerelease:
            found.append(replace(limit, certain=False))
    return tuple(sorted(found, key=lambda limit: not limit.certain))


def first_exceeded(build: Build, rule: str, **sizes: object) -> Limit | None:
    measured = SimpleNamespace(**sizes)
    return next((limit for limit in applying(build, rule) if limit.exceeded_by(measured)), None)
