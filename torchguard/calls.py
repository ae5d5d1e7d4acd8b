"""The unguarded op, as a hook hands it to a rule."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator

import torch


class Call(functools.partial):  # type: ignore[type-arg]
    """Calling it runs the op with no guard. A partial, because that adds no Python frame."""

    source: str  # how a script would spell the op
    on_cpu: bool
    writes: bool  # in place, or to `out=`
    functional: Callable[..., Any] | None  # for an `out=` form: the same op, returning new tensors


def make_call(
    function: Callable[..., Any],
    *bound: Any,
    source: str,
    on_cpu: bool,
    writes: bool,
    functional: Callable[..., Any] | None = None,
) -> Call:
    call = Call(function, *bound)
    call.source, call.on_cpu, call.writes, call.functional = source, on_cpu, writes, functional
    return call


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
