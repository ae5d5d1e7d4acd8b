"""Where each module lies in its model, and which modules use each parameter."""

from __future__ import annotations

import collections
from typing import Iterable, NamedTuple

from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from ..runtime import internals


class Member(NamedTuple):
    module: Module
    path: tuple[str, ...]  # from the class name of its model, and without torch's wrappers

    @property
    def name(self) -> str:
        return ".".join(self.path)


class ModelTree:
    """It reads only what modules have registered, so that no method which they override runs."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self.members: dict[int, Member] = {}  # by the module's id
        self.users: dict[int, list[Member]] = collections.defaultdict(list)  # by the parameter's id
        self._models: dict[int, Module] = {}  # by the id of each of their modules
        ready = [module for module in modules if internals.modules.is_initialized(module)]
        parts = {id(child) for module in ready for child in internals.modules.children_of(module).values()}
        for module in sorted(ready, key=lambda module: id(module) in parts):  # two modules may hold each other
            self._add_model(module)

    def name_of(self, module: Module) -> str:
        member = self.members.get(id(module))
        return type(module).__name__ if member is None else member.name

    def model_of(self, module: Module) -> Module:
        return self._models.get(id(module), module)

    def _add_model(self, model: Module) -> None:
        waiting = [] if id(model) in self.members else [Member(model, (type(_unwrapped(model)).__name__,))]
        while waiting:
            module, path = member = waiting.pop()
            if id(module) in self.members or not internals.modules.is_initialized(module):
                continue
            self.members[id(module)], self._models[id(module)] = member, model
            for parameter in parameters_of(module):
                self.users[id(parameter)].append(member)
            for name, child in reversed(list(internals.modules.children_of(module).items())):
                if child is not None:
                    waiting.append(Member(child, path if _is_wrapped_as(module, name) else (*path, name)))


def parameters_of(module: Module) -> list[Tensor]:
    return [tensor for tensor in internals.modules.parameters_of(module).values() if tensor is not None]


def buffers_of(module: Module) -> list[Tensor]:
    return [tensor for tensor in internals.modules.buffers_of(module).values() if tensor is not None]


def _is_wrapped_as(wrapper: Module, name: str) -> bool:
    is_parallel = issubclass(type(wrapper), (DataParallel, DistributedDataParallel))
    return name in internals.modules.WRAPPED or (is_parallel and name == "module")


def _unwrapped(model: Module) -> Module:
    children = internals.modules.children_of(model).items()
    return next((_unwrapped(child) for name, child in children if _is_wrapped_as(model, name)), model)
