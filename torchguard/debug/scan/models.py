"""Leaving the models as `scan` found them."""

from __future__ import annotations

import contextlib
from typing import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Module

from ...explain.modules import all_modules
from ...runtime import internals
from ...runtime.tensors import PLAIN_TYPES, holds_its_data

# Without gradients, few steps change a weight, so the largest ones are not worth a copy.
_MOST_BYTES_OF_WEIGHTS = 256 << 20


class ModelState:
    def __init__(self) -> None:
        modules = all_modules()
        # All the attributes, since a cached table has to go with its length, and a hidden state may be no buffer.
        self._attributes = [(vars(module), dict(vars(module))) for module in modules if not _is_lazy(module)]
        self._flags = [(module, module.training) for module in modules if "training" in vars(module)]
        self._slots = [(buffers, dict(buffers.items())) for buffers in map(internals.modules.buffers_of, modules)]
        self._buffers = _copies(buffer for _, saved in self._slots for buffer in saved.values())
        self._weights = _copies(_weights_to_copy(modules))

    def restore_state(self) -> None:
        for attributes, earlier in self._attributes:
            for name in attributes.keys() - earlier.keys():
                del attributes[name]
            attributes.update(earlier)
        for buffers, saved in self._slots:
            for name, buffer in saved.items():
                if name in buffers and buffers[name] is not buffer:
                    buffers[name] = buffer
        _put_back(self._buffers)

    def restore(self) -> None:
        for module, was_training in self._flags:
            module.training = was_training
        self.restore_state()
        _put_back(self._weights)


@contextlib.contextmanager
def preserved() -> Iterator[ModelState]:
    state = ModelState()
    try:
        yield state
    finally:
        state.restore()


def _is_lazy(module: Module) -> bool:
    """Its first call changes its class, which cannot be undone."""
    return hasattr(type(module), "has_uninitialized_params")


def _has_values(tensor: Tensor | None) -> bool:
    return tensor is not None and type(tensor) in PLAIN_TYPES and holds_its_data(tensor)


def _weights_to_copy(modules: list[Module]) -> Iterator[Tensor]:
    weights = {id(weight): weight for module in modules for weight in module.parameters(recurse=False)}
    room = _MOST_BYTES_OF_WEIGHTS
    for weight in sorted(filter(_has_values, weights.values()), key=Tensor.numel):
        room -= weight.numel() * weight.element_size()
        if room >= 0:
            yield weight
    for module in modules:
        if vars(module).get("max_norm") is not None:  # an embedding then rescales its rows as it reads them
            yield from module.parameters(recurse=False)


def _copies(tensors: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    distinct = {id(tensor): tensor for tensor in tensors if _has_values(tensor)}
    return [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in distinct.values()]


def _put_back(copies: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, saved in copies:
        if tensor.shape != saved.shape:  # an observer sizes its buffers at its first call
            tensor.data = saved.to(tensor.device, copy=True)
        elif not getattr(tensor, "is_inference", bool)():
            with torch.no_grad():
                tensor.data.copy_(saved)  # its version stays, so a graph that saved it is still good
