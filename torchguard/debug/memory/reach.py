"""The tensors that can be reached from some variables, each with the name by which the program would reach it."""

from __future__ import annotations

import collections
import itertools
from types import ModuleType
from typing import Any, Iterable, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ...runtime import internals
from ...runtime.objects import Found, Path, Walk, is_a, items_of
from ...runtime.stack import Site

_MOST_VISITS = 250_000
_LONG = 1000  # items. Such a container is opened only if its last item holds a tensor on a GPU: it may be a dataset
_MOST_VISITS_TO_PROBE = 200


class Root(NamedTuple):
    """A variable, or a module, from which the names of its attributes start afresh."""

    name: str
    site: Site | None = None  # where the variable's frame is
    is_in_forward: bool = False
    module: Module | None = None


class Reached(NamedTuple):
    root: Root
    path: Path
    value: Any


class Reach:
    """Each object is found under its shortest name."""

    def __init__(self, starts: Iterable[Reached], opened: dict[int, Any]) -> None:
        self.tensors: list[Reached] = []  # a tensor is here once for each of its holders
        self.errors: list[Reached] = []
        self._roots: dict[int, Root] = {}  # by the module's id
        modules, optimizers = {}, {}
        walk = Walk((Found((root, *path), value) for root, path, value in starts), _opens, _MOST_VISITS, opened=opened)
        for found in walk:
            value = found.value
            if is_a(value, Tensor) and not internals.tensors.is_fake(value):
                self.tensors.append(self._named(found))
            elif is_a(value, BaseException):
                self.errors.append(self._named(found))
            elif is_a(value, Optimizer) and id(value) not in opened:
                optimizers[id(value)] = value
            elif is_a(value, Module) and id(value) not in opened:
                modules[id(value)] = value
        self.modules: list[Module] = list(modules.values())
        self.optimizers: list[Optimizer] = list(optimizers.values())
        self.is_complete = walk.is_complete

    def _named(self, found: Found) -> Reached:
        holder = found.holder
        while holder is not None and not is_a(holder.value, Module):
            holder = holder.holder
        if holder is None:
            return Reached(found.path[0], found.path[1:], found.value)
        root = self._roots.setdefault(id(holder.value), Root("", module=holder.value))
        return Reached(root, found.path[len(holder.path) :], found.value)


def _opens(found: Found) -> bool:
    if is_a(found.value, (type, ModuleType, BaseException)):
        return False
    last = collections.deque(itertools.islice(items_of(found.value) or (), _LONG - 1, None), maxlen=1)
    return not last or _holds_gpu_memory(last[0][1])


def _holds_gpu_memory(item: Any) -> bool:
    walk = Walk(
        [Found((), item)], lambda found: not callable(found.value), _MOST_VISITS_TO_PROBE, _MOST_VISITS_TO_PROBE
    )
    return any(is_a(found.value, Module) or (is_a(found.value, Tensor) and found.value.is_cuda) for found in walk)
