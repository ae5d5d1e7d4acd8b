"""The tensors that the program's variables, optimizers and kept errors lead to, each with the program's name for it."""

from __future__ import annotations

import collections
import itertools
import sys
from types import ModuleType
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..frames import variables_of
from ..introspect.failed_call import FailedCall, places_in
from ..introspect.objects import Found, Path, Walk, attributes_of, is_a, items_of, spelled
from ..introspect.source import Place
from ..messages import notes
from ..runtime import internals, stack
from ..runtime.stack import Site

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
        self._names: dict[int, tuple[tuple[bool, int], str]] = {}  # the best one of each, after its rank
        modules, optimizers = {}, {}
        walk = Walk((Found((root, *path), value) for root, path, value in starts), _opens, _MOST_VISITS, opened=opened)
        for found in walk:
            value = found.value
            if is_a(value, (Module, Optimizer)):
                self._note_the_name(found)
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

    def name_of(self, value: Module | Optimizer) -> str | None:
        """By which the program holds it."""
        return self._names[id(value)][1] if id(value) in self._names else None

    def _note_the_name(self, found: Found) -> None:
        root, *path = found.path
        role = stack.USER if root.site is None else stack.roles[root.site.file]
        is_within_a_model = found.holder is not None and is_a(found.holder.value, Module)
        if root.name and role != stack.PLUMBING and not (root.is_in_forward or is_within_a_model):
            name = root.name + spelled(tuple(path))
            entry = (role != stack.USER or root.name == "self", len(path)), name
            is_a_librarys_own = root.name == "self" and (role != stack.USER or not path)
            if not is_a_librarys_own and entry[0] < self._names.get(id(found.value), ((True, sys.maxsize), ""))[0]:
                self._names[id(found.value)] = entry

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


LAST_ERROR = "sys.last_value"


def live_variables(call: FailedCall) -> Iterator[Reached]:
    """The innermost frames come first, and the program's own before a library's."""
    in_forward = set(call.forward_frames)
    for place in sorted(call.places, key=lambda place: stack.is_plumbing(place.site.file)):
        if not stack.is_standard(place.site.file):
            yield from _locals_at(place, is_in_forward=place.frame in in_forward)
    for module in list(sys.modules.values()):
        namespace = attributes_of(module)
        name, file = namespace.get("__name__"), namespace.get("__file__")
        if name == "__main__" or (type(file) is str and stack.roles[file] == stack.USER):
            prefix = "" if name == "__main__" else f"{name}."
            yield from (Reached(Root(prefix + key), (), value) for key, value in _public(namespace))


def _locals_at(place: Place, is_in_forward: bool = False) -> Iterator[Reached]:
    for name, value in _public(variables_of(place.frame)):
        yield Reached(Root(name, place.site, is_in_forward), (), value)


def _public(namespace: dict[str, object]) -> list[tuple[str, object]]:
    return [(name, value) for name, value in list(namespace.items()) if type(name) is str and not _is_special(name)]


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class EarlierError(NamedTuple):
    name: str | None  # by which it is kept. None for one that is being handled
    kind: str
    places: Sequence[Place]  # those whose frames only it keeps

    def variables(self) -> Iterator[Reached]:
        return (reached for place in self.places for reached in _locals_at(place))


def earlier_errors(call: FailedCall, error: BaseException, kept: Sequence[Reached]) -> Iterator[EarlierError]:
    candidates: list[tuple[str | None, object]] = [(None, link) for link in notes.chain_of(error)]
    candidates.append((LAST_ERROR, getattr(sys, "last_value", None)))
    candidates += [(f"{root.name}{spelled(path)}".lstrip("."), value) for root, path, value in kept]
    known = set(call.frames)
    for name, candidate in candidates:
        for link in notes.chain_of(candidate) if isinstance(candidate, BaseException) else ():
            places = [place for place in places_in(link.__traceback__) if place.frame not in known]
            known.update(place.frame for place in places)
            if places:
                yield EarlierError(name, type(link).__name__, places)


def state_of(optimizer: Optimizer, parameter: Tensor | None = None) -> list[Tensor]:
    state = attributes_of(optimizer).get("state", {})
    entries = list(state.values()) if parameter is None else [state.get(parameter)]
    return [found.value for found in Reach((Reached(Root(""), (), entry) for entry in entries), {}).tensors]
