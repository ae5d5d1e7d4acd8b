"""Fused attention."""

from __future__ import annotations

import functools
import math
from typing import Any, Hashable, Sequence

from torch import Tensor

from ..reroute.limit_rule import reroutes
from ..reroute.sizes import Sizes
from ..reroute.split import Axis
from ..runtime import internals

_FLASH, _EFFICIENT, _CUDNN = 1, 2, 3  # as in SDPBackend


class _Attention(Sizes):
    """The fused kernels take 4-D input. Recent ones read 3-D input as the heads of one sample."""

    fits_the_cpu = False
    key: Tensor
    mask: Tensor | None = None
    dropout_p = 0.0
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
        return 0 if self.mask is None else math.prod(self.mask.shape[-2:])

    drops_out = property(lambda self: self.dropout_p > 0)
    is_flash = property(lambda self: self.kernel == _FLASH)
    is_efficient = property(lambda self: self.kernel == _EFFICIENT)
    is_cudnn = property(lambda self: self.kernel == _CUDNN)

    def is_valid(self) -> bool:
        return self.input.dim() == self.key.dim() in (3, 4) and bool(self.input.numel() and self.key.numel())


@reroutes("attention", "scaled_dot_product_attention")
class attention(_Attention):
    """`scaled_dot_product_attention`: split by batch, by heads or groups of heads, and by queries."""

    mask_position = 3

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
        self.input, self.key, self.mask, self.dropout_p, self.is_causal = query, key, attn_mask, dropout_p, is_causal

    @staticmethod
    def key_of(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *_: Any) -> Hashable:
        return query.shape, key.numel(), None if mask is None else mask.shape

    @functools.cached_property
    def kernel(self) -> int:  # type: ignore[override]
        return int(internals.ops.choose_attention_backend(*self.args, **self.options))

    def axes(self) -> Sequence[Axis]:
        query, key = self.input, self.key
        groups = key.size(-3) if self.options.get("enable_gqa") and key.size(-3) > 1 else self.heads
        axes = [Axis(self.batch, [-4] * 4, -4), Axis(groups, [-3] * 4, -3)][4 - query.dim() :]
        if not self.is_causal:
            axes.append(Axis(query.size(-2), (-2, None, None, -2), -2))
        return [axis._replace(keeps_input_order=True) for axis in axes]


class _Kernel(_Attention):
    """As compiled code calls it. Dropout numbers its draws across the whole call, so with it there is no split."""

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

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *rest: Any, **_: Any) -> None:
        self.input, self.key, self.mask, self.dropout_p = query, key, bias, (*rest, 0.0)[1]

    def axes(self) -> Sequence[Axis]:
        planes = super().axes()
        needs_all_queries = self.args[4] or any(self.args[6:])  # for the padded log-sum-exp, or to be causal
        by_queries = Axis(self.input.size(2), (2, None, None, 2), [2, None, None, None])
        return [*planes, by_queries] if planes and not needs_all_queries else planes


class _BackwardKernel(_Kernel):
    is_backward_kernel = True

    def __init__(self, grad: Tensor, query: Tensor, key: Tensor, *rest: Any, **_: Any) -> None:
        self.input, self.key = query, key
        self.dropout_p = next(value for value in rest if isinstance(value, float))


@reroutes("attention", "_scaled_dot_product_flash_attention_backward", only_compiled=True)
class flash_backward(_BackwardKernel):
    kernel = _FLASH


@reroutes("attention", "_scaled_dot_product_efficient_attention_backward", only_compiled=True)
class efficient_backward(_BackwardKernel):
    kernel, mask_position = _EFFICIENT, 4


@reroutes("attention", "_scaled_dot_product_cudnn_attention_backward", only_compiled=True)
class cudnn_backward(_BackwardKernel):
    kernel, mask_position = _CUDNN, 8
