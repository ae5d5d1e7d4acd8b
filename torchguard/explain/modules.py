"""Which module was running, and which layer made a tensor."""

from __future__ import annotations

import collections
import itertools
from typing import Any, Iterable, Iterator, NamedTuple

import torch
from torch.nn import Module

from .. import callers

_MOST_NODES = 200
_MOST_PARAMETERS = 4  # a bias and a weight, and as many again from a layer that ties with them
_MOST_MEMBERS = 200


class Located(NamedTuple):
    root: str  # the class name of the outermost module
    path: str  # within it; empty for the root itself
    kind: str

    @classmethod
    def of(cls, root: Module, path: str, module: Module) -> Located:
        return cls(type(root).__name__, path, _kind(module))

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.root, self.path)))

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})"


def _kind(module: Module) -> str:
    for inputs, outputs in (("in_features", "out_features"), ("in_channels", "out_channels")):
        if hasattr(module, inputs) and hasattr(module, outputs):
            return f"{type(module).__name__}, {getattr(module, inputs)} -> {getattr(module, outputs)}"
    return type(module).__name__


def _modules_among(values: Iterable[Any]) -> Iterator[Module]:
    return (value for value in values if issubclass(type(value), Module))  # isinstance would wake lazy proxies


def _running() -> list[Module]:
    """The modules with a method on the stack, innermost first."""
    methods = (frame for frame in callers.frames() if frame.f_code.co_varnames[:1] == ("self",))
    return list(_modules_among(frame.f_locals.get("self") for frame in methods))


def running_module() -> Located | None:
    """The innermost running module that has a name inside another."""
    running = _running()
    for module in running:
        for root in reversed(running):
            for path, member in root.named_modules():
                if member is module and path:
                    return Located.of(root, path, module)
    return None


def _members(value: Any) -> Iterable[Any]:
    if issubclass(type(value), (list, tuple)):
        return value[:_MOST_MEMBERS]  # type: ignore[no-any-return]
    try:
        mapping = value if issubclass(type(value), dict) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()
    return list(itertools.islice(mapping.values(), _MOST_MEMBERS))


def _models_in_reach() -> Iterator[Module]:
    """A loss is usually computed after the model has returned, so look in the callers' variables too."""
    yield from reversed(_running())
    for frame in callers.frames():
        if not callers.is_plumbing(frame.f_code.co_filename):
            values = [*frame.f_locals.values(), *frame.f_globals.values()]
            found = _modules_among(itertools.chain(values, *map(_members, values)))
            yield from sorted(found, key=lambda model: -sum(1 for _ in model.modules()))


def _nearest_parameters(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    queue = collections.deque([tensor.grad_fn])
    for _ in range(_MOST_NODES):
        if not queue:
            return
        node: Any = queue.popleft()
        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            yield node.variable
        elif node is not None:
            queue.extend(following for following, _ in node.next_functions)


def layer_that_made(logits: torch.Tensor, classes: int) -> Located | None:
    """The nearest layer in the autograd graph that has one output per class."""
    nearest = itertools.islice(_nearest_parameters(logits), _MOST_PARAMETERS)
    parameter = next((found for found in nearest if found.shape[:1] == (classes,)), None)
    if parameter is None:
        return None
    for model in _models_in_reach():
        owners = [
            Located.of(model, path, module)
            for path, module in model.named_modules()
            if any(own is parameter for own in module.parameters(recurse=False))
        ]
        if owners:
            return owners[-1]  # with tied weights, the head comes after the embedding
    return None
