"""The one bounds rule that serves every index op."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from ..checks.conditions import INT_OR_LONG, LONG, Condition
from ..checks.rule import FastPath, Range
from ..messages.kinds import Kind
from ..runtime.installed import BUILD
from ..runtime.tensors import TENSOR_LIKE, TensorMeta
from ..state.internal_errors import unless_it_fails

GATHER_DTYPES = INT_OR_LONG if BUILD.release >= (2, 8) else LONG


def shape_of(tensor: Tensor | TensorMeta) -> Sequence[int]:
    """Index ops treat a scalar as a vector of one."""
    return tensor.shape or (1,)


def bounds(
    input: Tensor, dim: int | None, index: Tensor, *, wraps: bool, index_error: bool | Callable[[int], bool]
) -> Condition:
    """`index` addresses `dim`, or all the elements if that is None. With `wraps`, negatives count from the end."""
    if dim is None:
        kind, size = Kind.FLAT_INDEX, input.numel()
    else:
        sizes = input.shape or (1,)
        kind, size, dim = Kind.INDEX, sizes[dim], dim % len(sizes)
    return Condition(
        kind, "index", index, low=-size if wraps else 0, high=size - 1, subject=input, dim=dim, index_error=index_error
    )


def along_dim(*, wraps: bool = False, unless: Sequence[Callable[[], bool]] = ()) -> FastPath:
    """The fast path for `bounds(input, dim, index)`."""
    return FastPath(
        [Range(Kind.INDEX, "index", "index", size_of="input", dim_in="dim", wraps=wraps, shows_dim=True)], unless
    )


def addresses(input: Tensor, dim: int, index: Tensor, dtypes: Sequence[torch.dtype]) -> bool:
    rank = len(shape_of(input))
    return -rank <= dim < rank and index.dtype in dtypes and index.device == input.device


def selects_slices(input: Tensor, dim: int, index: Tensor, dtypes: Sequence[torch.dtype], source: Any = None) -> bool:
    """Whether this is a well-formed call of the `index_select` family that touches at least one element."""
    if not addresses(input, dim, index, dtypes) or index.dim() > 1:
        return False
    selected = list(shape_of(input))
    selected[dim] = index.numel()
    return 0 not in selected and (source is None or (list(shape_of(source)), source.dtype) == (selected, input.dtype))


def selects_elements(input: Tensor, dim: int, index: Tensor, source: Any = None) -> bool:
    """Whether this is a well-formed call of the `gather` family."""
    sizes, wanted = shape_of(input), shape_of(index)
    if not addresses(input, dim, index, GATHER_DTYPES) or len(sizes) != len(wanted):
        return False
    if isinstance(source, TENSOR_LIKE):
        offered = shape_of(source)
        if source.dtype != input.dtype or len(offered) != len(wanted) or any(map(int.__gt__, wanted, offered)):
            return False
    return all(want <= size for at, (want, size) in enumerate(zip(wanted, sizes)) if at != dim % len(sizes))


def determinism_wraps(input: Tensor) -> bool:
    """In deterministic mode CUDA sends some writes through `index_put_`, which counts negatives from the end."""
    return input.is_cuda and torch.are_deterministic_algorithms_enabled()


def as_on_cpu(op: Callable[[Tensor, Tensor], Any], input: Tensor, index: Tensor) -> Callable[[int], bool]:
    """Whether the CPU raises IndexError, for ops where that varies with the rank, the dim and the release.

    `op(input, index)` is tried on a miniature of the call.
    """

    def raises_index_error(value: int) -> bool:
        miniature = torch.zeros([min(size, 2) for size in input.shape], dtype=input.dtype, device="cpu")
        bad_index = torch.tensor([-1 if value < 0 else 2], dtype=index.dtype, device="cpu")
        return isinstance(unless_it_fails(lambda: op(miniature, bad_index)), IndexError)

    return raises_index_error


def one_slice(tensor: Tensor, dim: int) -> Tensor:
    return tensor.narrow(dim, 0, 1).clone() if tensor.dim() else tensor.clone()
