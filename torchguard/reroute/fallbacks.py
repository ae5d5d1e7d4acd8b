"""The few ways around a known bug. Each takes a measured call, and the op to finish it with."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Callable, Iterator

import torch

from ..runtime import internals
from ..runtime.device import waits_allowed
from ..runtime.tensors import Shape, map_tensors, tensors_in
from . import layout
from .sizes import Sizes
from .split import first_piece, split

Op = Callable[..., Any]
PieceFits = Callable[..., bool]  # takes a piece's arguments

_HOST_BYTES_PER_ELEMENT = 16  # input, result and their gradients, in float32
_cudnn_lock = threading.RLock()


def can_split(sizes: Sizes, fits: PieceFits) -> bool:
    axes = sizes.axes()
    return sizes.split is not None or (bool(axes) and fits(*first_piece(sizes.args, axes, [1] * len(axes))))


def in_pieces(sizes: Sizes, whole_op: Op, fits: PieceFits, most_reach: float) -> Any:
    def op(*piece: Any, **options: Any) -> Any:
        may_copy = [isinstance(value, torch.Tensor) and at != sizes.mask_position for at, value in enumerate(piece)]
        near = [layout.within_reach(value, most_reach) if copy else value for value, copy in zip(piece, may_copy)]
        return whole_op(*near, **options)

    if sizes.split is not None:
        return sizes.split(op, fits)
    axes = sizes.axes()

    def piece_fits(shape: Shape) -> bool:
        return fits(*first_piece(sizes.args, axes, shape))

    try:
        return split(op, sizes.args, axes, piece_fits)
    except RuntimeError as error:
        if "atch element" not in str(error):
            raise
    return on_cpu(whole_op, *sizes.args)  # torch numbered a bad matrix within its piece; let it count in the whole


def fits_the_host(sizes: Sizes) -> bool:
    """Running out of host memory would get the process killed, which is worse than an error."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 << 30
    return sizes.fits_the_cpu and _HOST_BYTES_PER_ELEMENT * sizes.elements <= memory // 2


def contiguous(sizes: Sizes, op: Op) -> Any:
    # `contiguous()` would leave the strides of one channel, or of one pixel, as they are.
    copies = map_tensors(lambda tensor: tensor.clone(memory_format=torch.contiguous_format), sizes.args)
    if not sizes.gives_channels_last:
        return op(*copies)
    for copy in tensors_in(copies):
        if copy.requires_grad:
            copy.register_hook(layout.channels_last)
    return map_tensors(layout.channels_last, op(*copies))


def with_long_indices(sizes: Sizes, op: Op) -> Any:
    return op(*map_tensors(lambda tensor: tensor.long() if tensor.dtype == torch.int32 else tensor, sizes.args))


def without_cudnn(sizes: Sizes, op: Op) -> Any:
    with _cudnn_off():
        result = op(*sizes.args)
    if not torch.is_autocast_enabled() or next(tensors_in(result)).dtype == torch.float64:
        return result
    dtype = torch.get_autocast_dtype("cuda")  # which cuDNN's kernel would have returned
    return map_tensors(lambda tensor: tensor.to(dtype), result)


@contextlib.contextmanager
def _cudnn_off() -> Iterator[None]:
    with _cudnn_lock:
        was_enabled = torch.backends.cudnn.enabled
        try:
            internals.cuda.set_cudnn_enabled(False)
            yield
        finally:
            internals.cuda.set_cudnn_enabled(was_enabled)


def without_cudnn_attention(sizes: Sizes, op: Op) -> Any:
    """The program may have allowed no other kernel. cuDNN would have laid the result out as the query is."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with _cudnn_lock, sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        result = op(*sizes.args)
    order = layout.order_of(sizes.input, ())
    return result.permute(order).contiguous().permute(layout.inverse(order))


def on_cpu(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The moves are differentiable, so the backward pass runs on the CPU too and avoids the broken routine."""
    first = next(tensors_in(args))
    is_half = first.dtype in (torch.float16, torch.bfloat16)  # which some CPU kernels lack

    def there(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu().float() if is_half and tensor.dtype == first.dtype else tensor.cpu()

    def back(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(first.device, first.dtype if is_half and tensor.dtype == torch.float32 else tensor.dtype)

    with waits_allowed():
        return map_tensors(back, function(*map_tensors(there, args), **kwargs))
