"""Everything about a tensor that a bug report needs."""

from __future__ import annotations

import sys
from typing import Any, Callable, Iterator

import torch

from ..introspect.objects import Found, Path, Walk, is_plain, items_of, spelled
from ..runtime import device, internals
from ..runtime.tensors import compact, widened
from ..state.internal_errors import unless_it_fails
from .text import Fact, dtype_name, first_line, number

_CHUNK = 1 << 20


def describe(value: Any, source_of: Callable[[torch.Tensor], list[Fact]]) -> str:
    """`source_of` is asked about each tensor that holds NaN or inf."""
    if isinstance(value, torch.Tensor):
        return _of_tensor(value, source_of)
    found = _leaves(value)
    if not any(isinstance(leaf, torch.Tensor) for _, leaf in found):
        raise TypeError(f"describe() takes a tensor, or dicts, lists and tuples of them, not {type(value).__name__}")
    described = (
        _of_tensor(leaf, source_of) if isinstance(leaf, torch.Tensor) else type(leaf).__name__ for _, leaf in found
    )
    return "\n".join(f"batch{spelled(path)}: {text}" for (path, _), text in zip(found, described))


def _has_parts(found: Found) -> bool:
    """A list of plain values, such as names, has none."""
    items = items_of(found.value)
    return items is not None and (isinstance(found.value, dict) or not all(is_plain(item) for _, item in items))


def _leaves(batch: Any) -> list[tuple[Path, Any]]:
    """In the order in which the batch would be written out."""
    every = list(Walk([Found((), batch)], _has_parts, sys.maxsize, with_plain_values=True))
    order, holders = {found.path: at for at, found in enumerate(every)}, {id(found.holder) for found in every}
    leaves = [(found.path, found.value) for found in every if id(found) not in holders]
    return sorted(leaves, key=lambda leaf: [order[leaf[0][: depth + 1]] for depth in range(len(leaf[0]))])


def _of_tensor(tensor: torch.Tensor, source_of: Callable[[torch.Tensor], list[Fact]]) -> str:
    facts = list(_metadata(tensor))
    with device.waits_allowed():
        values = unless_it_fails(lambda: _values(tensor))  # the metadata lives on the host, and outlasts a dead device
    facts += [("values", f"unreadable: {first_line(values)}")] if isinstance(values, Exception) else values
    if any(label in ("NaN", "inf") and count != "0" for label, count in facts):
        facts += source_of(tensor)
    return "\n".join([type(tensor).__name__, *(f"  {label:<14}{text}" for label, text in facts)])


def _metadata(tensor: torch.Tensor) -> Iterator[Fact]:
    shape = unless_it_fails(lambda: list(tensor.shape))
    yield "shape", "irregular" if isinstance(shape, Exception) else str(shape)
    yield "dtype", dtype_name(tensor)
    yield "device", str(tensor.device)
    if getattr(tensor, "is_nested", False):
        yield "layout", "nested"
    elif tensor.layout != torch.strided:
        yield "layout", str(tensor.layout).rpartition(".")[2]
    else:
        yield "strides", str(list(tensor.stride()))
        yield "contiguous", str(tensor.is_contiguous())
        yield "offset", str(tensor.storage_offset())
    yield "requires_grad", str(tensor.requires_grad)
    if tensor.grad_fn is not None:
        yield "grad_fn", type(tensor.grad_fn).__name__
    elif tensor.requires_grad:
        yield "grad", "None (a leaf)" if tensor.grad is None else "set (a leaf)"


def _stored_values(tensor: torch.Tensor) -> torch.Tensor:
    if getattr(tensor, "is_nested", False) or tensor.layout != torch.strided:
        return (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return tensor.dequantize() if tensor.is_quantized else tensor


def _values(tensor: torch.Tensor) -> list[Fact]:
    if tensor.device.type == "meta":
        return [("values", "none (a meta tensor)")]
    if tensor.is_cuda and device.is_capturing():
        return [("values", "not read during CUDA graph capture")]
    values = _stored_values(tensor.detach())
    facts = [] if tensor.layout == torch.strided else [("stored", f"{values.numel():,} values, counted below")]
    if not values.numel():
        return [*facts, ("values", "none (empty)")]
    flat = compact(values).reshape(-1)
    extremes, nans, infs = [], 0, 0
    with internals.modes.no_torch_function():
        for chunk in flat.split(_CHUNK):
            chunk = chunk.cpu()
            chunk = widened(chunk.abs() if chunk.is_complex() else chunk)
            if chunk.is_floating_point():
                nans += int(torch.isnan(chunk).sum())
                infs += int(torch.isinf(chunk).sum())
                chunk = chunk[torch.isfinite(chunk)]
            extremes += [chunk.min().item(), chunk.max().item()] if len(chunk) else []
    if tensor.dtype == torch.bool:
        span = f"{bool(min(extremes))} to {bool(max(extremes))}"
    else:
        span = f"{number(min(extremes))} to {number(max(extremes))}" if extremes else "no finite value"
    copies = values.numel() // len(flat)
    span += " (of the magnitudes)" if tensor.is_complex() else ""
    return [*facts, ("range", span), ("NaN", f"{nans * copies:,}"), ("inf", f"{infs * copies:,}")]
