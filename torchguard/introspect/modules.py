"""Which module was running, and which layer made a tensor. Only the program's variables are searched."""

from __future__ import annotations

import itertools
from types import FrameType
from typing import Iterable, Iterator, NamedTuple, Sequence

import torch
from torch.nn import Module

from ..runtime import internals, stack
from ..runtime.call_sites import CallSite, Traced, is_module, running_modules
from . import graphs, objects
from .heap import instances_of
from .model_tree import Member, ModelTree, find
from .objects import Found, attributes_of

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


def _models_nearby(frames: Iterable[FrameType]) -> Iterator[list[Module]]:
    """Frame by frame, since the first will usually do. A variable may hold the model, or a trainer that has it."""
    running = [module for module, _ in running_modules()[::-1]]
    for found in objects.reach(frames, _is_a_variable):
        if held := [each.value for each in found if is_module(each.value)]:
            yield [*running[:1], *held]
    yield running


def _outermost(module: Module, models: Sequence[Module]) -> Member | None:
    """The module as a member of the largest model that has it."""
    members = (find(model, lambda each: each is module) for model in {id(model): model for model in models}.values())
    return max(filter(None, members), key=lambda member: len(member.attributes), default=None)


def module_of(call_site: CallSite, known: ModelTree | None = None) -> Located | None:
    """The innermost module of the call site that has a name inside another."""
    running = [module for module in (reference() for reference in call_site.modules) if module is not None]
    if call_site.traced:
        return _of_compiled_code(call_site.traced, running)
    if running and not call_site.is_whole:  # the call has long returned, and only its nearest module is known
        member = (known or ModelTree(instances_of(Module))).members.get(id(running[0]))
        return Located.of(member) if member is not None and member.attributes else None
    distinct = list({id(module): module for module in running}.values())
    for at, module in enumerate(distinct):
        members = (find(outer, lambda each: each is module) for outer in distinct[:at:-1])  # noqa: B023
        if (member := next(filter(None, members), None)) is not None:
            # The program may have called a part of its model, which is named for the whole as in other messages.
            outermost = running_modules()[-1][1]
            callers = itertools.dropwhile(lambda frame: frame is not outermost, stack.frames())  # noqa: B023
            others = [model for model in next(_models_nearby(callers)) if all(model is not own for own in distinct)]
            whole = max(filter(None, [member, _outermost(module, others)]), key=lambda each: len(each.attributes))
            return Located.of(member)._replace(name=whole.name)
    return None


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
    for models in _models_nearby(stack.frames()):
        for model in (*heads, *ModelTree(models).models):
            last = find(model, lambda each: bool(_width_of(each)), from_the_end=True)
            width = last and _width_of(last.module)
            if last and width and (width == classes or (any(model is head for head in heads) and width % classes == 0)):
                member = _outermost(last.module, models)
                return Located.of(member) if member and member.attributes else None
    return None


def _width_of(module: Module) -> int | None:
    return _number(module, "out_features", "out_channels")


def _number(module: Module, *names: str) -> int | None:
    values = (attributes_of(module).get(name) for name in names)
    return next((value for value in values if type(value) is int), None)


def layer_that_made(logits: torch.Tensor, classes: int) -> Located | None:
    """The nearest layer in the autograd graph that has one output per class. A fused loss passes its weight."""
    own = [logits] if isinstance(logits, torch.nn.Parameter) else []
    nearest = itertools.chain(own, itertools.islice(nearest_parameters(logits.grad_fn), _MOST_PARAMETERS))
    parameter = next((found for found in nearest if found.shape[:1] == (classes,)), None)

    def owns_it(module: Module) -> bool:
        return any(own is parameter for own in internals.modules.parameters_of(module).values())

    for models in () if parameter is None else _models_nearby(stack.frames()):
        # With tied weights, the head comes after the embedding.
        owners = (find(model, owns_it, from_the_end=True) for model in models)
        if (owner := max(filter(None, owners), key=lambda member: len(member.attributes), default=None)) is not None:
            return Located.of(owner)
    return None
