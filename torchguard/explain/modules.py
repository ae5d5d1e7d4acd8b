"""Which module was running, and which layer made a tensor."""

from __future__ import annotations

import collections
import itertools
from types import FrameType
from typing import Any, Iterable, Iterator, NamedTuple

import torch
from torch.nn import Module

from ..runtime import internals, stack
from ..runtime.heap import instances_of
from ..runtime.origin import Origin, is_module, running_modules

_MOST_NODES = 200
_MOST_PARAMETERS = 4  # a bias and a weight, and as many again from a layer that ties with them
_MOST_MEMBERS = 200


class Located(NamedTuple):
    root: str  # the class name of the outermost module
    path: str  # within it; empty for the root itself
    kind: str

    @classmethod
    def of(cls, root: Module, path: str, module: Module) -> Located:
        return cls(type(root).__name__, path, kind_of(module))

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.root, self.path)))

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})"


def kind_of(module: Module) -> str:
    for inputs, outputs in (("in_features", "out_features"), ("in_channels", "out_channels")):
        if hasattr(module, inputs) and hasattr(module, outputs):
            return f"{type(module).__name__}, {getattr(module, inputs)} -> {getattr(module, outputs)}"
    return type(module).__name__


def module_of(origin: Origin) -> Located | None:
    """The innermost module of the origin that has a name inside another."""
    if origin.traced:
        return Located("", origin.traced.module_path, origin.traced.module_class) if origin.traced.module_path else None
    running = [module for module in (reference() for reference in origin.modules) if module is not None]
    roots = running[::-1] if origin.is_whole or not running else all_models()
    return next(filter(None, (locate(module, roots) for module in running)), None)


def locate(module: Module, roots: Iterable[Module]) -> Located | None:
    for root in roots:
        for path, member in root.named_modules():
            if member is module and path:
                return Located.of(root, path, module)
    return None


def all_modules() -> list[Module]:
    return [module for module in instances_of(Module) if internals.modules.is_initialized(module)]


def all_models() -> list[Module]:
    """Every module in the process that is part of no other, the largest first. For use once the stack is gone."""
    found = all_modules()
    parts = {id(child) for module in found for child in module.children()}
    return _largest_first(module for module in found if id(module) not in parts)


def _largest_first(models: Iterable[Module]) -> list[Module]:
    return sorted(models, key=lambda model: -sum(1 for _ in model.modules()))


def _members(value: Any) -> Iterable[Any]:
    if issubclass(type(value), (list, tuple)):
        return value[:_MOST_MEMBERS]  # type: ignore[no-any-return]
    try:
        mapping = value if issubclass(type(value), dict) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()
    return list(itertools.islice(mapping.values(), _MOST_MEMBERS))


def models_in_reach() -> Iterator[Module]:
    """A loss is usually computed after the model has returned, so look in the callers' variables too."""
    yield from (module for module, _ in reversed(running_modules()))
    yield from models_in(stack.frames())


def models_in(frames: Iterable[FrameType]) -> Iterator[Module]:
    for frame in frames:
        yield from _largest_first(filter(is_module, values_in([frame])))


def values_in(frames: Iterable[FrameType]) -> Iterator[Any]:
    """The variables of the program's frames, and what they hold directly."""
    for frame in frames:
        if not stack.is_plumbing(frame.f_code.co_filename):
            values = [*frame.f_locals.values(), *frame.f_globals.values()]
            yield from itertools.chain(values, *map(_members, values))


def nearest_parameters(start: Any, most_nodes: int = _MOST_NODES) -> Iterator[torch.Tensor]:
    queue = collections.deque([start])
    for _ in range(most_nodes):
        if not queue:
            return
        node: Any = queue.popleft()
        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            yield node.variable
        elif node is not None:
            queue.extend(following for following in internals.autograd.next_nodes(node) if following is not None)


def last_layer_of_width(classes: int) -> Located | None:
    """For labels that meet no logits, as in a one-hot encoding. A detector's head has that many for each anchor."""
    models = list(itertools.islice(models_in_reach(), _MOST_MEMBERS))
    heads = [module for module, _ in running_modules() if getattr(module, "num_classes", None) == classes]
    for model in (*heads, *models):
        widths = (
            (module, getattr(module, "out_features", getattr(module, "out_channels", None)))
            for module in model.modules()
        )
        layer, width = [(None, None), *(pair for pair in widths if isinstance(pair[1], int))][-1]
        if layer is not None and width and (width == classes or (model in heads and width % classes == 0)):
            return locate(layer, models)
    return None


def layer_that_made(logits: torch.Tensor, classes: int) -> Located | None:
    """The nearest layer in the autograd graph that has one output per class. A fused loss passes its weight."""
    own = [logits] if isinstance(logits, torch.nn.Parameter) else []
    nearest = itertools.chain(own, itertools.islice(nearest_parameters(logits.grad_fn), _MOST_PARAMETERS))
    parameter = next((found for found in nearest if found.shape[:1] == (classes,)), None)
    if parameter is None:
        return None
    for model in models_in_reach():
        owners = [
            Located.of(model, path, module)
            for path, module in model.named_modules()
            if any(own is parameter for own in module.parameters(recurse=False))
        ]
        if owners:
            return owners[-1]  # with tied weights, the head comes after the embedding
    return None
