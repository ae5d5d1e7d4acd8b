"""Ops that take indices or a mask."""

from __future__ import annotations

import math
from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ..checks.conditions import INT_OR_LONG, LONG, Condition
from ..checks.rule import FastPath, Range, value_rule
from ..messages.kinds import Kind
from ..runtime import stack
from ..runtime.installed import BUILD
from ..runtime.tensors import TENSOR_LIKE, broadcast
from .bounds import along_dim, as_on_cpu, bounds, determinism_wraps, one_slice, selects_elements, selects_slices

_MASKS = (torch.bool, torch.uint8)
_SUBSCRIPT = FastPath([Range(Kind.INDEX, "index", "indices", size_of="input", wraps=True, shows_dim=True)])
_WRITES_ALONG_DIM = along_dim(unless=[lambda: torch.are_deterministic_algorithms_enabled()])


def _subscript(input: Tensor, indices: Sequence[Tensor | None]) -> Iterator[Condition]:
    by_dim, masks, kept, dim = {}, [], [], 0
    for index in indices:
        if index is None:
            kept.append(dim)
        elif index.dtype in _MASKS:
            masks.append(index)
            dim += index.dim() - 1
        else:
            by_dim[dim] = index
        dim += 1
    if dim > input.dim() or any(index.dtype not in INT_OR_LONG for index in by_dim.values()):
        return
    selected = broadcast(*(index.shape for index in by_dim.values()))
    if selected is None or 0 in selected or any(input.size(at) == 0 for at in (*kept, *range(dim, input.dim()))):
        return  # an empty result reads nothing
    for at, index in by_dim.items():
        condition = bounds(input, at, index, wraps=True, index_error=True)
        if masks:  # one that selects nothing empties the result
            selects = torch.stack([mask.any().bool().to(input.device) for mask in masks]).all()
            index = index.to(input.device, non_blocking=True)
            condition = condition._replace(
                values=index, derived_from=by_dim[at], marked=condition.is_bad(index) & selects
            )
        yield condition


@value_rule("index", "index.Tensor index.Tensor_out", "indices", cpu_checks=True, fast_path=_SUBSCRIPT)
def index(input: Tensor, indices: Sequence[Tensor | None], **out: Any) -> Iterable[Condition]:
    """`x[i]`: each index lies in [-n, n). bool and uint8 tensors are masks. An empty result is legal."""
    first, shape = indices[0] if len(indices) == 1 else None, input.shape
    if first is not None and first.dtype in INT_OR_LONG and shape and 0 not in shape:  # the usual call
        return [bounds(input, 0, first, wraps=True, index_error=True)]
    return _subscript(input, indices)


@value_rule("index_put", "index_put index_put.out index_put_", "indices", cpu_checks=True, fast_path=_SUBSCRIPT)
def index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, *_: Any, **out: Any
) -> Iterable[Condition]:
    """`x[i] = v`, `index_put`: as for `x[i]`."""
    return index.definition(input, indices) if values.dtype == input.dtype else ()


@value_rule(
    "index_select",
    "index_select index_select.out",
    "index",
    cpu_checks=True,
    takes_sparse=True,
    calls="gather",
    fast_path=along_dim(),
)
def index_select(input: Tensor, dim: int, index: Tensor, **out: Any) -> Iterator[Condition]:
    """`index_select`: each index lies in [0, n), or in [-n, n) for a sparse tensor."""
    if getattr(input, "is_sparse", False):
        if selects_slices(input, dim, index, LONG):
            yield bounds(input, dim, index, wraps=True, index_error=True)
    elif selects_slices(input, dim, index, INT_OR_LONG):
        index_error = as_on_cpu(lambda x, i: x.index_select(dim, i), input, index)
        yield bounds(input, dim, index, wraps=False, index_error=index_error)


@value_rule(
    "index_add",
    "index_add index_add.out index_add_",
    "index",
    cpu_checks=True,
    calls="scatter index_put",
    fast_path=_WRITES_ALONG_DIM,
)
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1, **out: Any
) -> Iterator[Condition]:
    """`index_add`: each index lies in [0, n), or in [-n, n) on CUDA in deterministic mode."""
    if selects_slices(input, dim, index, INT_OR_LONG, source):
        index_error = as_on_cpu(lambda x, i: x.index_add_(dim, i, one_slice(x, dim), alpha=alpha), input, index)
        yield bounds(input, dim, index, wraps=determinism_wraps(input), index_error=index_error)


@value_rule("index_reduce", "index_reduce index_reduce.out index_reduce_", "index", calls="index_fill index_add")
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any
) -> Iterator[Condition]:
    """`index_reduce`: each index lies in [0, n)."""
    if selects_slices(input, dim, index, INT_OR_LONG, source):
        options.pop("out", None)
        index_error = as_on_cpu(
            lambda x, i: x.index_reduce_(dim, i, one_slice(x, dim), reduce, **options), input, index
        )
        yield bounds(input, dim, index, wraps=False, index_error=index_error)


@value_rule(
    "index_copy",
    "index_copy index_copy.out index_copy_",
    "index",
    cpu_checks=True,
    calls="index_put",
    fast_path=_WRITES_ALONG_DIM,
)
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor, **out: Any) -> Iterator[Condition]:
    """`index_copy`: each index lies in [0, n), or in [-n, n) on CUDA in deterministic mode."""
    if selects_slices(input, dim, index, LONG, source):
        yield bounds(input, dim, index, wraps=determinism_wraps(input), index_error=True)


@value_rule(
    "index_fill",
    """index_fill.int_Scalar index_fill.int_Scalar_out index_fill_.int_Scalar
    index_fill.int_Tensor index_fill.int_Tensor_out index_fill_.int_Tensor""",
    "index",
    cpu_checks=True,
    fast_path=along_dim(wraps=True),
)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Any, **out: Any) -> Iterator[Condition]:
    """`index_fill`: each index lies in [-n, n)."""
    if selects_slices(input, dim, index, LONG):
        yield bounds(input, dim, index, wraps=True, index_error=True)


@value_rule("take", "take take.out", "index", cpu_checks=True)
def take(input: Tensor, index: Tensor, **out: Any) -> Iterator[Condition]:
    """`take`: each index lies in [-numel, numel)."""
    if index.dtype in LONG and index.device == input.device:
        yield bounds(input, None, index, wraps=True, index_error=True)


@value_rule("put", "put put.out put_", "index", cpu_checks=True)
def put(input: Tensor, index: Tensor, source: Tensor, *_: Any, **out: Any) -> Iterator[Condition]:
    """`put`: each index lies in [-numel, numel)."""
    if (index.dtype, index.device, index.numel(), source.dtype) == (*LONG, input.device, source.numel(), input.dtype):
        yield bounds(input, None, index, wraps=True, index_error=True)


def _gathers_checked_targets() -> bool:
    """With weights and smoothing, cross_entropy gathers by the targets that it has just had checked."""
    return stack.functional_name() == "cross_entropy"


@value_rule(
    "gather", "gather gather.out", "index", cpu_checks=True, fast_path=along_dim(unless=[_gathers_checked_targets])
)
def gather(input: Tensor, dim: int, index: Tensor, **options: Any) -> Iterator[Condition]:
    """`gather`, and `take_along_dim` without a `dim`: each index lies in [0, n)."""
    if selects_elements(input, dim, index) and not _gathers_checked_targets():
        yield bounds(input, dim, index, wraps=False, index_error=False)


@value_rule(
    "scatter",
    """scatter.src scatter.src_out scatter_.src scatter_add scatter_add.out scatter_add_
    scatter.value scatter.value_out scatter_.value scatter.reduce scatter.reduce_out scatter_.reduce
    scatter.value_reduce scatter.value_reduce_out scatter_.value_reduce
    scatter_reduce.two scatter_reduce.two_out scatter_reduce_.two""",
    "index",
    cpu_checks=True,
    calls="index_put",
    fast_path=_WRITES_ALONG_DIM,
)
def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any, reduce: str = "sum", **options: Any
) -> Iterator[Condition]:
    """`scatter`, `scatter_add`, `scatter_reduce`: each index lies in [0, n). On CUDA in deterministic mode, [-n, n)
    for a tensor source that is copied, summed or averaged."""
    if selects_elements(input, dim, index, src):
        wraps = determinism_wraps(input) and isinstance(src, TENSOR_LIKE) and reduce in ("sum", "mean", "add")
        # Older releases flatten the index on that path, so a bad one lands in another row.
        is_flattened = wraps and input.dim() > 1 and BUILD.release < (2, 11)
        yield bounds(input, dim, index, wraps=wraps, index_error=False)._replace(has_assert=not is_flattened)


@value_rule("one_hot", "one_hot", "input", cpu_checks=True, above_autograd=True, calls="scatter")
def one_hot(input: Tensor, num_classes: int = -1) -> Iterator[Condition]:
    """`one_hot`: each value lies in [0, num_classes)."""
    if input.dtype in LONG:
        yield (
            Condition(Kind.ANY_CLASS, "input", input)
            if num_classes == -1
            else Condition(Kind.CLASS, "input", input, low=0, high=num_classes - 1)
        )


@value_rule("masked_scatter", "masked_scatter masked_scatter.out masked_scatter_", "mask", cpu_checks=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor, **out: Any) -> Iterator[Condition]:
    """`masked_scatter`: the source has an element for every true entry of the mask, after broadcasting."""
    shape = broadcast(input.shape, mask.shape)
    if (
        shape is not None
        and mask.dtype == torch.bool
        and source.dtype == input.dtype
        and math.prod(shape) > source.numel()
    ):
        selected = mask.sum() * (math.prod(shape) // mask.numel())
        yield Condition(
            Kind.MASK_TOTAL, "mask", selected, low=0, high=source.numel(), subject=source, derived_from=mask
        )


@value_rule(
    "max_unpool",
    "max_unpool2d max_unpool2d.out max_unpool3d max_unpool3d.out",
    "indices",
    cpu_checks=True,
    reshaped=True,
)
def max_unpool(input: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any, **out: Any) -> Iterator[Condition]:
    """`max_unpool1d`, `2d`, `3d`: each index lies within the output's spatial size."""
    if indices.dtype in LONG and indices.shape == input.shape and input.dim() - len(output_size) in (1, 2):
        yield Condition(Kind.POOL_INDEX, "indices", indices, low=0, high=math.prod(output_size) - 1, subject=input)
