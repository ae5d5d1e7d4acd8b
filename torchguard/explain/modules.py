"""Which module was running, and which layer made a tensor. Only the program's variables are searched."""

from __future__ import annotations

import itertools
from types import FrameType
from typing import Iterable, Iterator, NamedTuple, Sequence

import torch
from torch.nn import Module

from ..runtime import graphs, objects, stack
from ..runtime.heap import instances_of
from ..runtime.objects import Found, attributes_of
from ..runtime.origin import Origin, Traced, is_module, running_modules
from .model_tree import Member, ModelTree

_MOST_NODES = 200
_MOST_PARAMETERS = 4  # a bias and a weight, and as many again from a layer that ties with them


class Located(NamedTuple):
    name: str  # as messages give it
    path: str  # as `error.module` gives it: within the outermost module, wrappers included
    kind: str

    @classmethod
    def of(cls, member: Member) -> Located:
        return cls(member.name, ".".join(member.attributes), kind_of(member.module))

    @property
    def model(self) -> str:
        return self.name.partition(".")[0]

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})"


def kind_of(module: Module) -> str:
    own = attributes_of(module)
    for inputs, outputs in (("in_features", "out_features"), ("in_channels", "out_channels")):
        if type(own.get(inputs)) is int and type(own.get(outputs)) is int:
            return f"{type(module).__name__}, {own[inputs]} -> {own[outputs]}"
    return type(module).__name__


def models_in(frames: Iterable[FrameType]) -> ModelTree:
    """Those that are running, and those that the frames' variables lead to."""
    frames = list(frames)
    held = (found.value for some in objects.reach(frames) for found in some)
    return ModelTree([*(module for module, _ in running_modules(frames)[::-1]), *filter(is_module, held)])


def _is_a_variable(found: Found) -> bool:
    return not found.depth and objects.may_hold_a_model(found)


def _models_nearby(frames: Sequence[FrameType]) -> Iterator[ModelTree]:
    """Frame by frame, since the first will usually do. A variable may hold the model, or a trainer that has it."""
    running = [module for module, _ in running_modules(frames)[::-1]]
    for found in objects.reach(frames, _is_a_variable):
        if held := [each.value for each in found if is_module(each.value)]:
            yield ModelTree([*running, *held])
    yield ModelTree(running)


def module_of(origin: Origin, known: ModelTree | None = None) -> Located | None:
    """The innermost module of the origin that has a name inside another."""
    running = [module for module in (reference() for reference in origin.modules) if module is not None]
    if origin.traced:
        return _of_compiled_code(origin.traced, running)
    if not origin.is_whole:  # the call has long returned, and only its nearest module is known
        return _innermost(running, known or ModelTree(instances_of(Module))) if running else None
    located = _innermost(running, ModelTree(running[::-1]))
    if located is not None:
        # The program may have called a part of its model, which is named for the whole as in other messages.
        outermost = running_modules()[-1][1]
        callers = list(itertools.dropwhile(lambda frame: frame is not outermost, stack.frames()))
        whole = _innermost(running, next(_models_nearby(callers)))
        located = located._replace(name=whole.name) if whole and whole.kind == located.kind else located
    return located


def _innermost(running: Sequence[Module], tree: ModelTree) -> Located | None:
    members = (tree.members.get(id(module)) for module in running)
    return next((Located.of(member) for member in members if member is not None and member.attributes), None)


def _of_compiled_code(traced: Traced, running: Sequence[Module]) -> Located | None:
    """The graph knows the path only from the module whose `forward` was compiled."""
    path, kind = traced.module_path, traced.module_class
    if not path:
        return None
    members = ModelTree(running[::-1]).members.values()
    names = {each.name for each in members if each.name.endswith(f".{path}") and type(each.module).__name__ == kind}
    return Located(names.pop() if len(names) == 1 else path, path, kind)


def nearest_parameters(start: object, most_nodes: int = _MOST_NODES) -> Iterator[torch.Tensor]:
    return (leaf for leaf in graphs.leaves_from([start], most_nodes) if objects.is_a(leaf, torch.nn.Parameter))


def last_layer_of_width(classes: int) -> Located | None:
    """For labels that meet no logits, as in a one-hot encoding. A detector's head has that many for each anchor."""
    heads = [module for module, _ in running_modules() if _number(module, "num_classes") == classes]
    for tree in _models_nearby(list(stack.frames())):
        for model in (*heads, *tree.models):
            parts = (member.module for member in ModelTree([model]).members.values())
            widths = [(part, width) for part in parts if (width := _number(part, "out_features", "out_channels"))]
            for layer, width in widths[-1:]:
                if width == classes or (any(model is head for head in heads) and width % classes == 0):
                    return _innermost([layer], tree)
    return None


def _number(module: Module, *names: str) -> int | None:
    values = (attributes_of(module).get(name) for name in names)
    return next((value for value in values if type(value) is int), None)


def layer_that_made(logits: torch.Tensor, classes: int) -> Located | None:
    """The nearest layer in the autograd graph that has one output per class. A fused loss passes its weight."""
    own = [logits] if isinstance(logits, torch.nn.Parameter) else []
    nearest = itertools.chain(own, itertools.islice(nearest_parameters(logits.grad_fn), _MOST_PARAMETERS))
    parameter = next((found for found in nearest if found.shape[:1] == (classes,)), None)
    for tree in () if parameter is None else _models_nearby(list(stack.frames())):
        if users := tree.users.get(id(parameter)):
            return Located.of(users[-1])
    return None
