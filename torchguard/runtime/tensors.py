"""Small things that every package needs to know about tensors and shapes."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Iterator, Sequence, Tuple

import torch

from . import internals
from .installed import BUILD, HAS_DISPATCHER_HOOKS

Shape = Tuple[int, ...]
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_INTEGER_NAMES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_INTEGERS = tuple(getattr(torch, name) for name in _INTEGER_NAMES if hasattr(torch, name))


class TensorMeta:
    """A tensor without its data: all that a rule or a message needs of one whose values it does not read."""

    __slots__ = ("device", "dtype", "shape")
    requires_grad = False

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape if type(shape) is torch.Size else torch.Size(shape)
        self.dtype, self.device = dtype, device

    @classmethod
    def of(cls, tensor: torch.Tensor | TensorMeta) -> TensorMeta:
        return cls(tensor.shape, tensor.dtype, tensor.device)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


TENSOR_LIKE = (torch.Tensor, TensorMeta)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors among an op's arguments or results."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def holds_tensors(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)) and holds_tensors(value):
        return type(value)([map_tensors(function, item) for item in value])
    return value


def needs_grad(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(values))


def holds_integers(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _INTEGERS


def widened(values: torch.Tensor) -> torch.Tensor:
    """Comparing a narrow integer tensor with a number would wrap the number: -100 would match 156."""
    if values.is_floating_point():
        return values if values.element_size() >= 4 else values.float()
    return values.long()


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """Undo `expand`, so that an index broadcast over 32 features is read once and not 32 times."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor.as_strided([size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides)], strides)


def broadcast(*shapes: Sequence[int]) -> Shape | None:
    """The shape that all of them broadcast to, or None if there is none. torch's own is slow, and missing in 1.5."""
    result = []
    for sizes in itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        distinct = set(sizes) - {1}
        if len(distinct) > 1:
            return None
        result.append(distinct.pop() if distinct else 1)
    return tuple(reversed(result))


def unravel(flat: int, shape: Sequence[int]) -> Shape:
    return tuple(flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def ravel(position: Sequence[int], shape: Sequence[int]) -> int:
    return sum(coordinate * math.prod(shape[dim + 1 :]) for dim, coordinate in enumerate(position))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values lie in its own storage, at its strides. Those of a fake tensor or a wrapper do not."""
    if (
        internals.tensors.is_a_wrapper(tensor)
        or tensor.layout != torch.strided
        or internals.tensors.is_only_zeros(tensor)
    ):
        return False
    return not (tensor.is_quantized or getattr(tensor, "is_nested", False) or getattr(tensor, "is_meta", False))


def holds_its_data(tensor: torch.Tensor) -> bool:
    """Whether it has values that can be read. FSDP frees the memory of a tensor and keeps its shape."""
    if not (is_dense(tensor) and tensor.numel()):
        return False
    return BUILD.release < (2, 0) or tensor.untyped_storage().nbytes() > 0


def extremes(values: torch.Tensor) -> tuple[float, float]:
    """The least value and the greatest. Both are NaN if any value is."""
    if HAS_DISPATCHER_HOOKS:
        least, most = torch.aminmax(values)
        return least.item(), most.item()
    values = widened(values)  # older reductions may lose a NaN, or lack float16
    return (math.nan, math.nan) if (values != values).any() else (values.min().item(), values.max().item())
