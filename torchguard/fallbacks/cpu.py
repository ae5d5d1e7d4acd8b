"""A round trip through the CPU."""

from __future__ import annotations

from typing import Any, Callable

from ..calls import map_tensors, tensors_in
from ..device import waits_allowed


def on_cpu(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The moves are differentiable, so the backward pass runs on the CPU too and avoids the broken routine."""
    home = next(tensors_in(args)).device
    with waits_allowed():
        result = function(*map_tensors(lambda tensor: tensor.cpu(), args), **kwargs)
        return map_tensors(lambda tensor: tensor.to(home), result)
