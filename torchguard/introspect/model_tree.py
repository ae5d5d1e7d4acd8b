"""The one way to name a module: by the class of its model, and its path there without torch's wrappers."""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable, Iterable, Iterator, NamedTuple

from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..runtime import internals
from .objects import attributes_of


class Member(NamedTuple):
    module: Module
    path: tuple[str, ...]  # from the class name of its model, and without torch's wrappers
    attributes: tuple[str, ...]  # that lead to it from the outermost wrapper, as in `named_modules`

    @property
    def name(self) -> str:
        return ".".join(self.path)


class ModelTree:
    """It reads only what modules have registered, so that no method which they override runs."""

    def __init__(self, modules: Iterable[Module]) -> None:
        models: list[dict[int, Member]] = []
        inner: set[int] = set()
        for module in modules:
            if id(module) not in inner and internals.modules.is_initialized(module):
                members = _members_of(module)
                models = [model for model in models if next(iter(model)) not in members] + [members]
                inner.update(members)
        self.members: dict[int, Member] = {}  # by the module's id
        self._models = models
        for model in models:
            self.members.update({key: member for key, member in model.items() if key not in self.members})

    @functools.cached_property
    def users(self) -> dict[int, list[Member]]:
        """By the id of a parameter. With tied weights, the head comes after the embedding."""
        users = collections.defaultdict(list)
        for member in self.members.values():
            for parameter in parameters_of(member.module):
                users[id(parameter)].append(member)
        return users

    @property
    def models(self) -> list[Module]:
        """The modules that are part of no other."""
        return [next(iter(model.values())).module for model in self._models]

    def rename(self, model: Module, name: str) -> None:
        """Where its class does not tell it from another. Call this before `users`."""
        for key, member in next(members for members in self._models if next(iter(members)) == id(model)).items():
            if self.members[key] is member:  # or else it is shared, and goes by an earlier model's name
                self.members[key] = member._replace(path=(name, *member.path[1:]))

    def name_of(self, module: Module) -> str:
        member = self.members.get(id(module))
        return type(module).__name__ if member is None else member.name

    def model_of(self, module: Module) -> Module:
        return next((next(iter(model.values())).module for model in self._models if id(module) in model), module)

    def parameters(self) -> Iterator[tuple[Member, str, Tensor]]:
        """Each after its module and its name there."""
        return self._registered(internals.modules.parameters_of)

    def buffers(self) -> Iterator[tuple[Member, str, Tensor]]:
        return self._registered(internals.modules.buffers_of)

    def names_of_weights(self) -> dict[int, str]:
        """By the ids of the parameters and buffers. One that is tied goes by its first name."""
        names: dict[int, str] = {}
        for member, name, own in (*self.parameters(), *self.buffers()):
            names.setdefault(id(own), f"{member.name}.{name}")
        return names

    def _registered(self, registry: internals.modules.Registry) -> Iterator[tuple[Member, str, Tensor]]:
        for member in self.members.values():
            yield from ((member, name, own) for name, own in registry(member.module).items() if own is not None)


def find(model: Module, is_wanted: Callable[[Module], bool], from_the_end: bool = False) -> Member | None:
    """As a tree would have it, for a fraction of the work."""
    waiting: list[tuple[Any, str, Any]] = [(model, "", None)]  # each with its name and its holder's entry
    seen = {id(None)}
    while waiting:
        entry = waiting.pop()
        if id(module := entry[0]) not in seen and internals.modules.is_initialized(module):
            seen.add(id(module))
            if is_wanted(module):
                return _member_at(entry)
            if children := internals.modules.children_of(module):
                entries = [(child, name, entry) for name, child in children.items()]
                waiting += entries if from_the_end else entries[::-1]
    return None


def _member_at(entry: tuple[Module, str, Any]) -> Member:
    module, name, holder = entry
    return _top(module) if holder is None else _within(_member_at(holder), name, module)


def _top(model: Module) -> Member:
    return Member(model, (type(_unwrapped(model)).__name__,), ())


def _within(holder: Member, name: str, child: Module) -> Member:
    path = holder.path if _is_wrapped_as(holder.module, name) else (*holder.path, name)
    return Member(child, path, (*holder.attributes, name))


def parameters_of(module: Module) -> list[Tensor]:
    return [tensor for tensor in internals.modules.parameters_of(module).values() if tensor is not None]


def buffers_of(module: Module) -> list[Tensor]:
    return [tensor for tensor in internals.modules.buffers_of(module).values() if tensor is not None]


def _members_of(model: Module) -> dict[int, Member]:
    members: dict[int, Member] = {}
    waiting = [_top(model)]
    while waiting:
        member = waiting.pop()
        if id(module := member.module) not in members and internals.modules.is_initialized(module):
            members[id(module)] = member
            children = list(internals.modules.children_of(module).items())
            waiting += [_within(member, name, child) for name, child in children[::-1] if child is not None]
    return members


def _is_wrapped_as(wrapper: Module, name: str) -> bool:
    is_parallel = name == "module" and issubclass(type(wrapper), (DataParallel, DistributedDataParallel))
    return is_parallel or name in internals.modules.WRAPPED


def _unwrapped(model: Module) -> Module:
    children = internals.modules.children_of(model).items()
    return next((_unwrapped(child) for name, child in children if _is_wrapped_as(model, name)), model)


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    groups = attributes_of(optimizer).get("param_groups", ())  # a wrapper has none of its own
    return [parameter for group in groups for parameter in group["params"]]


def with_gradients(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for parameter in trained_by(optimizer) if parameter.is_leaf and parameter.grad is not None]
