"""The tensors that can be reached from some variables, each with the name by which the program would reach it."""

from __future__ import annotations

import collections
import gc
import itertools
import types
from typing import Any, Iterable, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ...runtime import internals, variables
from ...runtime.batches import Attribute, Path
from ...runtime.stack import Site

_MOST_VISITS = 250_000
_LONG = 1000  # items. Such a container is opened only if its last item holds a tensor on a GPU: it may be a dataset
_MOST_VISITS_TO_PROBE = 200
_DEAD_ENDS = (type, types.ModuleType, types.FrameType, types.TracebackType, types.CodeType)
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)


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
    """Breadth first, so each object is found under its shortest name. It runs none of their code."""

    def __init__(self, starts: Iterable[Reached], seen: set[int], most_visits: int = _MOST_VISITS) -> None:
        self.tensors: list[Reached] = []  # a tensor is here once for each of its holders
        self.modules: list[Module] = []
        self.optimizers: list[Optimizer] = []
        self.errors: list[Reached] = []
        self._seen = seen
        self._waiting = collections.deque(starts)
        for _ in range(most_visits):
            if not self._waiting:
                break
            self._visit(self._waiting.popleft())
        self.is_complete = not self._waiting

    def _visit(self, reached: Reached) -> None:
        root, path, value = reached
        kind = type(value)
        if issubclass(kind, Tensor):
            self.tensors += [] if internals.tensors.is_fake(value) else [reached]
            return
        if id(value) in self._seen or issubclass(kind, _DEAD_ENDS):
            return
        self._seen.add(id(value))
        if issubclass(kind, BaseException):
            self.errors.append(reached)
            return
        if issubclass(kind, Optimizer):
            self.optimizers.append(value)
        if issubclass(kind, Module) and internals.modules.is_initialized(value):
            self.modules.append(value)
            root, path, steps = Root("", module=value), (), _steps_from_module(value)
        else:
            steps = _steps_from(value)
        self._waiting += (Reached(root, (*path, *step), item) for step, item in steps if gc.is_tracked(item))


Steps = Iterable["tuple[Path, Any]"]


def _steps_from_module(module: Module) -> Steps:
    yield from (((), child) for child in list(internals.modules.children_of(module).values()))
    for name, value in list(variables.attributes_of(module).items()):
        is_empty = type(value) in (dict, collections.OrderedDict, set) and not value  # as its many tables of hooks are
        if not is_empty and name not in internals.modules.REGISTRIES:
            yield (Attribute(name),), value


def _steps_from(value: Any) -> Steps:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(dict.items(value))
        keyed = (((key if type(key) in (int, str) else ...,), item) for key, item in items)
        return keyed if len(items) < _LONG or _holds_gpu_memory(items[-1][1]) else ()
    if sequence := next((base for base in _SEQUENCES if issubclass(kind, base)), None):
        members = list(sequence.__iter__(value))
        numbered = (((at,), item) for at, item in enumerate(members))
        return numbered if len(members) < _LONG or _holds_gpu_memory(members[-1]) else ()
    if kind is types.FunctionType:  # and not its globals, which lead everywhere
        names, cells = value.__code__.co_freevars, value.__closure__ or ()
        return (
            ((Attribute(f"<{name}>"),), item) for name, cell in zip(names, cells) for item in gc.get_referents(cell)
        )
    own = variables.attributes_of(value)
    if type.__subclasscheck__(collections.UserDict, kind):
        return [((), own.get("data"))]
    named = (((Attribute(name),), item) for name, item in list(own.items()) if type(name) is str)
    unnamed = (((), item) for item in gc.get_referents(value) if item is not own)  # slots, and a method's object
    return itertools.chain(named, unnamed)


def _holds_gpu_memory(item: Any) -> bool:
    waiting = [item]
    for value in itertools.islice(waiting, _MOST_VISITS_TO_PROBE):
        if issubclass(type(value), Tensor):
            if value.is_cuda:
                return True
        elif issubclass(type(value), Module):
            return True
        elif not issubclass(type(value), (*_DEAD_ENDS, types.FunctionType)):
            waiting += gc.get_referents(value)[:_MOST_VISITS_TO_PROBE]
    return False
