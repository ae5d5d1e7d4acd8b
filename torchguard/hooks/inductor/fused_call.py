"""A call that Inductor has fused, in a form that travels through a graph, and so through the on-disk cache."""

from __future__ import annotations

import base64
import json
from typing import Any, Iterator, NamedTuple, Sequence

import torch

from ...runtime.call_sites import Traced
from ...runtime.tensors import TensorMeta

TASK = "adding checks to a compiled graph"  # as an internal error is reported


class FusedCall(NamedTuple):
    """Its arguments, less the tensors that the rule reads and the sizes, which are the graph's to supply."""

    op: str  # as in a rule's `ops`
    args: list[Any]
    kwargs: dict[str, Any]
    traced: Sequence[Any]  # the fields of a Traced
    unchecked: str = ""  # the reason; such a call has no arguments

    @property
    def call_site(self) -> Traced:
        return Traced(*self.traced)


def encode(calls: Sequence[FusedCall]) -> str:
    return base64.b64encode(json.dumps(calls).encode()).decode()  # safe to quote in generated Python or C++


def decode(text: str) -> list[FusedCall]:
    return [FusedCall(*fields) for fields in json.loads(base64.b64decode(text))]


def take_apart(value: Any, is_read: bool, tensors: list[torch.Tensor], sizes: list[Any]) -> Any:
    """The JSON form of an argument. What is not known until run time goes to `tensors` and `sizes`."""
    if isinstance(value, torch.Tensor):
        sizes += value.shape
        if is_read:
            tensors.append(value)
            return {"rank": value.dim()}
        return {"rank": value.dim(), "dtype": str(value.dtype).rpartition(".")[2], "device": str(value.device)}
    if isinstance(value, torch.SymInt):
        sizes.append(value)
        return {}
    if isinstance(value, (list, tuple)):
        return [take_apart(item, is_read, tensors, sizes) for item in value]
    return value if isinstance(value, (int, float, str)) else None


def put_together(
    form: Any, tensors: Iterator[torch.Tensor], sizes: Iterator[int], passed: dict[int, torch.Size]
) -> Any:
    """The inverse. A tensor arrives as the user passed it; `passed` notes that shape, by the id of the op's view."""
    if isinstance(form, list):
        return [put_together(item, tensors, sizes, passed) for item in form]
    if not isinstance(form, dict):
        return form
    if not form:
        return next(sizes)
    shape = torch.Size([next(sizes) for _ in range(form["rank"])])
    if "dtype" in form:
        return TensorMeta(shape, getattr(torch, form["dtype"]), torch.device(form["device"]))
    tensor = next(tensors)
    if tensor.shape == shape:
        return tensor
    if tensor.numel() != shape.numel():
        return tensor.expand(shape)
    view = tensor.reshape(shape)
    passed[id(view)] = tensor.shape
    return view
