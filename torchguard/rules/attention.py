"""Fused attention."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, ClassVar, Sequence

import torch
from torch import Tensor

from ..reroute.known_bugs import Fallback
from ..reroute.rule import reroutes
from ..reroute.sizes import Factor, Of, Sizes, UpperBounds, product, sizes
from ..reroute.split import Axis, split
from ..runtime import internals
from ..runtime.tensors import compact, needs_grad

_FLASH, _EFFICIENT, _CUDNN = 1, 2, 3  # as in SDPBackend
_ALIGNED = 8  # elements
_LARGEST_COPY = 2**26  # elements, unless the keys of one head are more


def _is_passed_as_it_is(mask: Tensor) -> bool:
    """Otherwise torch makes a new mask for the memory-efficient kernel, with padded rows."""
    *outer, innermost = mask.stride() or (1,)
    return mask.is_floating_point() and innermost == 1 and not any(stride % _ALIGNED for stride in outer)


def _differs_by_row_or_head(mask: Tensor) -> bool:
    stored = compact(mask) if _is_passed_as_it_is(mask) else mask
    return math.prod(stored.shape[-3:-1]) > 1


def _major_capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


class _Attention(Sizes):
    """The fused kernels take 4-D input. Recent ones read 3-D input as the heads of one sample."""

    fits_the_cpu = False
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    dropout_p = 0.0
    is_causal = keeps_log_sum_exp = False
    kernel = 0

    @property
    def batch(self) -> int:
        return self.input.size(0) if self.input.dim() == 4 else 1

    @property
    def heads(self) -> int:
        return self.input.size(-3)

    @property
    def planes(self) -> int:
        return max(self.input.shape[:-2], default=0)

    @property
    def padded_elements(self) -> int:
        """Of the query or the key. The backward kernels round the width up to 32."""
        width = self.input.shape[-1] if self.input.dim() else 0
        return (
            max(self.input.numel(), self.key.numel())
            * (32 if 0 < width < 32 else 1)
            // (width if 0 < width < 32 else 1)
        )

    @property
    def mask_plane(self) -> int:
        """How far one head's mask extends in memory, which for a slice is further than its size."""
        if self.mask is None or self.mask.dim() < 2 or self.mask.size(-2) == 1:
            return 0
        rows, keys = self.mask.shape[-2:]
        return rows * (self.mask.stride(-2) if _is_passed_as_it_is(self.mask) else -(-keys // _ALIGNED) * _ALIGNED)

    @property
    def dropout_offset(self) -> int:
        """From 2^32 on, the forward and the backward kernel number their draws differently."""
        if not self.drops_out or self.input.dim() < 3 or self.key.dim() < 3:
            return 0
        plane = self.input.size(-2) * self.key.size(-2)
        # The backward kernel takes the offsets within a sample, and from one to the next, as signed.
        signed = plane * (self.heads if self.batch > 1 else self.heads - 1)
        return max(plane - 1, plane * (self.batch * self.heads - 1), 2 * signed)

    @property
    def has_lone_query(self) -> bool:
        """Whether the last block of queries may have one row, while all heads share their keys."""
        return self.input.dim() == self.key.dim() > 2 and self.input.size(-2) % 32 == 1 and not self.key.stride(-3)

    @property
    def mixes_up_heads(self) -> bool:
        """The kernel then takes the heads for rows. It reads the wrong row of a mask, and forgets to be causal."""
        queries, keys, width = self.input.size(-2), self.key.size(-2), self.value.size(-1)
        is_ampere_or_later = _major_capability(self.input.device) >= 8
        block = 64 if width <= (128 if is_ampere_or_later else 64) else 32
        if queries % block != 1 or self.value.stride(-3) or self.keeps_log_sum_exp:
            return False
        if self.mask is not None and queries > 1 and _differs_by_row_or_head(self.mask):
            return True
        return self.is_causal and keys > queries

    def rearranged(self, op: Callable[..., Any]) -> Any:
        """A few heads at a time, since long keys may be shared just because a copy for each head would not fit."""

        def on_a_copy(query: Tensor, key: Tensor, *rest: Any) -> Any:
            return op(query, key.clone(memory_format=torch.contiguous_format), *rest)

        by_heads = [axis for axis in self.axes() if axis.input_dims[0] in (1, -3)]
        most_heads = _LARGEST_COPY * self.key.size(-3) // self.key.numel()
        return split(on_a_copy, self.args, by_heads, lambda steps: steps[0] <= most_heads)

    @property
    def ends_in_half_a_tile(self) -> bool:
        """On Hopper, cuDNN's backward kernel gives the other half a score of 0, where it should be -inf."""
        is_the_shape = self.key.dim() > 1 and self.key.size(-2) % 128 == 64 and not self.is_causal
        return is_the_shape and _major_capability(self.input.device) == 9

    @property
    def decodes_on_blackwell(self) -> bool:
        return self.input.dim() > 1 and self.input.size(-2) == 1 and _major_capability(self.input.device) in (10, 11)

    @property
    def trains_only_the_mask(self) -> bool:
        """torch then keeps no log-sum-exp, which the backward kernel reads."""
        return self.mask is not None and self.mask.requires_grad and not self.keeps_log_sum_exp

    cudnn_version = property(lambda self: torch.backends.cudnn.version() or 0)
    drops_out = property(lambda self: self.dropout_p > 0)
    is_flash = property(lambda self: self.kernel == _FLASH)
    is_efficient = property(lambda self: self.kernel == _EFFICIENT)
    is_cudnn = property(lambda self: self.kernel == _CUDNN)

    def is_valid(self) -> bool:
        return self.input.dim() == self.key.dim() in (3, 4) and bool(self.input.numel() and self.key.numel())


@reroutes("attention", "scaled_dot_product_attention")
class attention(_Attention):
    """`scaled_dot_product_attention`: split by batch, by heads or groups of heads, and by queries; on a copy of
    the keys; on another kernel; or as if the query needed a gradient."""

    form = "whole"
    mask_position = 3
    upper_bounds: ClassVar[UpperBounds] = {
        "planes": [product(sizes("query", stop=-2))],
        "padded_elements": [product(sizes(name, stop=-1), times=32) for name in ("query", "key")]
        + [product(sizes("query")), product(sizes("key"))],
        "mask_plane": [product(Factor(Of.EXTENT, "attn_mask"), times=_ALIGNED)],
        "dropout_offset": [product(sizes("query", stop=-1), sizes("key", start=-2, stop=-1), times=2)],
        "has_lone_query": [product(Factor(Of.IS_EXPANDED, "key"))],
        "ends_in_half_a_tile": [product(Factor(Of.HAS_64_MODULO_128, "key", -2, -1))],
        "decodes_on_blackwell": [product(Factor(Of.HAS_A_SIZE_OF_1, "query", -2, -1))],
        "trains_only_the_mask": [product(Factor(Of.NEEDS_GRAD, "attn_mask"))],
    }

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> None:
        self.input, self.key, self.value, self.mask = query, key, value, attn_mask
        self.dropout_p, self.is_causal = dropout_p, is_causal

    @property
    def keeps_log_sum_exp(self) -> bool:  # type: ignore[override]
        return needs_grad(self.input, self.key, self.value)

    @functools.cached_property
    def kernel(self) -> int:  # type: ignore[override]
        return int(internals.dispatch.choose_attention_backend(*self.args, **self.options))

    def axes(self) -> Sequence[Axis]:
        query, key = self.input, self.key
        groups = key.size(-3) if self.options.get("enable_gqa") and key.size(-3) > 1 else self.heads
        axes = [Axis(self.batch, [-4] * 4, -4), Axis(groups, [-3] * 4, -3)][4 - query.dim() :]
        if not self.is_causal:
            axes.append(Axis(query.size(-2), (-2, None, None, -2), -2))
        return [axis._replace(keeps_input_order=True) for axis in axes]


class _Kernel(_Attention):
    """As compiled code calls it. Dropout numbers its draws across the whole call, so with it there is no split."""

    out_of_reach = (Fallback.OTHER_ATTENTION,)

    def axes(self) -> Sequence[Axis]:
        if self.drops_out:
            return ()
        has_planes = [isinstance(value, Tensor) and value.dim() >= 3 for value in self.args]
        return [
            Axis(size, [dim if cut else None for cut in has_planes], dim, least_rank=3, keeps_input_order=True)
            for dim, size in enumerate((self.batch, self.key.size(1)))
        ]


@reroutes("attention", "_scaled_dot_product_flash_attention", only_compiled=True)
class flash_forward(_Kernel):
    kernel = _FLASH

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, *_: Any, **__: Any) -> None:
        self.input, self.key, self.dropout_p = query, key, dropout_p


@reroutes("attention", "_scaled_dot_product_efficient_attention", only_compiled=True)
class efficient_forward(_Kernel):
    kernel, mask_position = _EFFICIENT, 3

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        compute_log_sumexp: bool,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> None:
        self.input, self.key, self.value, self.mask = query, key, value, bias
        self.keeps_log_sum_exp, self.dropout_p, self.is_causal = compute_log_sumexp, dropout_p, is_causal

    def axes(self) -> Sequence[Axis]:
        planes = super().axes()
        needs_all_queries = self.keeps_log_sum_exp or self.is_causal  # the log-sum-exp is padded
        by_queries = Axis(self.input.size(2), (2, None, None, 2), [2, None, None, None])
        return [*planes, by_queries] if planes and not needs_all_queries else planes


@reroutes("attention", "_scaled_dot_product_cudnn_attention", only_compiled=True)
class cudnn_forward(_Kernel):
    kernel = _CUDNN

    def __init__(self, query: Tensor, key: Tensor, *_: Any, **__: Any) -> None:
        self.input, self.key = query, key


class _BackwardKernel(_Kernel):
    is_backward_kernel = True

    def __init__(self, grad: Tensor, query: Tensor, key: Tensor, *rest: Any, **_: Any) -> None:
        self.input, self.key = query, key
        self.dropout_p = next(value for value in rest if isinstance(value, float))
        self.is_causal = any(value is True for value in rest)


@reroutes("attention", "_scaled_dot_product_flash_attention_backward", only_compiled=True)
class flash_backward(_BackwardKernel):
    kernel = _FLASH


@reroutes("attention", "_scaled_dot_product_efficient_attention_backward", only_compiled=True)
class efficient_backward(_BackwardKernel):
    kernel, mask_position = _EFFICIENT, 4


@reroutes("attention", "_scaled_dot_product_cudnn_attention_backward", only_compiled=True)
class cudnn_backward(_BackwardKernel):
    kernel, mask_position = _CUDNN, 8
