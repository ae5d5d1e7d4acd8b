"""The one walker of the program's objects. It reads what they store, and runs none of their code."""

from __future__ import annotations

import collections
import enum
import gc
import itertools
import json
import sys
import types
from types import CodeType, FrameType
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Tuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..frames import variables_of
from ..runtime import internals, stack
from ..state.internal_errors import unless_it_fails

Path = Tuple[Any, ...]

MISSING: Any = object()
_PLAIN_VALUES = {str, bytes, int, float, bool, type(None)}
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)
_NEVER_OPENED = (Tensor, FrameType, types.TracebackType, CodeType)
_MOST_ATTRIBUTES = 500

# For `reach`, which runs at errors that the program may catch.
_MOST_VISITS = 1200
_MOST_VISITS_FROM_A_FRAME = 600
_MOST_ITEMS = 32


class Attribute(str):
    """In a path, a step that is taken with a dot."""


class _Unnamed:
    """In a path, for a key that might hold on to the program's data."""

    def __repr__(self) -> str:
        return "..."


def spelled(path: Path) -> str:
    return "".join(f".{key}" if isinstance(key, Attribute) else f"[{literal(key)}]" for key in path)


def literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def step_for(key: Any) -> Any:
    is_a_name = is_plain(key) or issubclass(type(key), enum.Enum) or (type(key) is tuple and all(map(is_plain, key)))
    return key if is_a_name else _Unnamed()


def is_plain(value: Any) -> bool:
    return type(type(value)) is type and type(value) in _PLAIN_VALUES  # a metaclass may have a hash of its own


def is_a(value: Any, kinds: Any) -> bool:
    """As `isinstance`, which would wake a lazy proxy."""
    return issubclass(type(value), kinds)


def named(frame: FrameType, name: str) -> Any:
    variables = variables_of(frame)
    return variables[name] if name in variables else frame.f_globals.get(name, MISSING)


def attributes_of(value: Any) -> dict[str, Any]:
    """Its own `__dict__`, unless its class computes that, as a proxy's does."""
    for kind in type(value).__mro__:
        if (descriptor := vars(kind).get("__dict__")) is not None:
            if type(descriptor) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
                break
            own = unless_it_fails(lambda: object.__getattribute__(value, "__dict__"))  # a proxy in C may have none
            return own if type(own) is dict else {}
    return {}


def attribute(value: Any, name: str) -> Any:
    """One that is stored, and not computed."""
    stores = [attributes_of(value)]
    if is_a(value, Module) and internals.modules.is_initialized(value):
        stores += internals.modules.registries_of(value)
    return next((store[name] for store in stores if name in store), MISSING)


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Those of a container, through the built-in types' own methods: a subclass may compute what it hands out."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.items(value)
    for sequence in _SEQUENCES:
        if issubclass(kind, sequence):
            return enumerate(sequence.__iter__(value))
    if type.__subclasscheck__(collections.UserDict, kind):  # as the batches of transformers are
        return items_of(attributes_of(value).get("data"))
    return internals.geometric.items_of(value)


def _members_of(value: Any, most_items: int | None) -> Iterable[tuple[Path, Any]]:
    """Each after the steps that lead to it. There are none to what has no name, such as the object of a method."""
    if (items := items_of(value)) is not None:
        return [((step_for(key),), item) for key, item in list(itertools.islice(items, most_items))]
    if type(value) is types.FunctionType:
        code = value.__code__
        cells = zip(code.co_freevars, value.__closure__ or ())
        held = [(name, item) for name, cell in cells for item in gc.get_referents(cell)]
        held += _globals_used(code, value.__globals__)
        return [*(((Attribute(f"<{name}>"),), item) for name, item in held), ((), value.__defaults__)]
    if is_a(value, types.ModuleType) and not _is_the_users(attributes_of(value).get("__name__")):
        return ()
    if is_a(value, type):
        return (
            [((), item) for item in (*vars(value).values(), *value.__bases__)]
            if _is_the_users(vars(value).get("__module__"))
            else ()
        )
    own = attributes_of(value)
    names = [name for name in list(own)[:_MOST_ATTRIBUTES] if type(name) is str and not name.startswith("__")]
    if is_a(value, Module) and internals.modules.is_initialized(value):
        unnamed = list(internals.modules.children_of(value).values())
        names = [name for name in names if name not in internals.modules.TABLES or own[name]]
        names = [name for name in names if name not in internals.modules.REGISTRIES]
    else:
        unnamed = [item for item in gc.get_referents(value)[:_MOST_ATTRIBUTES] if item is not own]
    return [*(((Attribute(name),), own.get(name)) for name in names), *(((), item) for item in unnamed)]


def _globals_used(code: CodeType, namespace: dict[str, Any]) -> list[tuple[str, Any]]:
    """By the user's own code. A library's lead everywhere."""
    names = code.co_names if stack.roles[code.co_filename] == stack.USER else ()
    return [(name, namespace[name]) for name in names if name in namespace]


def _is_the_users(module: object) -> bool:
    """Given its name."""
    file = attributes_of(sys.modules.get(module)).get("__file__") if type(module) is str else None
    return module == "__main__" or (type(file) is str and stack.roles[file] == stack.USER)


class Found(NamedTuple):
    path: Path
    value: Any
    holder: Found | None = None
    depth: int = 0

    @property
    def is_named(self) -> bool:
        """Whether its holder has it under a key or an attribute."""
        return self.holder is None or len(self.path) > len(self.holder.path)


class Walk:
    """Breadth first. An object is found once for each of its holders, and is opened once, if `opens` says so."""

    def __init__(
        self,
        starts: Iterable[Found],
        opens: Callable[[Found], bool],
        most_visits: int,
        most_items: int | None = None,
        *,
        opened: dict[int, Any] | None = None,
        with_plain_values: bool = False,
    ) -> None:
        self._waiting, self._opens = collections.deque(starts), opens
        self._most_visits, self._most_items, self._with_plain_values = most_visits, most_items, with_plain_values
        self._opened = {} if opened is None else opened  # by id. Several walks may share it

    @property
    def is_complete(self) -> bool:
        return not self._waiting

    def __iter__(self) -> Iterator[Found]:
        waiting = self._waiting
        for visits_left in range(self._most_visits, 0, -1):
            if not waiting:
                return
            found = waiting.popleft()
            yield found
            path, value, _, depth = found
            if len(waiting) > visits_left or id(value) in self._opened or is_a(value, _NEVER_OPENED):
                continue
            if not is_plain(value) and self._opens(found):
                self._opened[id(value)] = value
                for steps, item in _members_of(value, self._most_items):
                    if self._with_plain_values or not is_plain(item):
                        waiting.append(Found(path + steps, item, found, depth + 1))


def is_a_container(found: Found) -> bool:
    return items_of(found.value) is not None


def may_hold_a_model(found: Found) -> bool:
    return not is_a(found.value, (Module, Optimizer, BaseException))


def variables_in(frame: FrameType) -> list[Found]:
    """With the globals that its code uses. Each path starts with a name."""
    variables = variables_of(frame)
    used = [] if variables is frame.f_globals else _globals_used(frame.f_code, frame.f_globals)
    return [
        Found((name,), value)
        for name, value in (*variables.items(), *used)
        if type(name) is str and not name.startswith("__") and not is_plain(value)
    ]


def reach(
    frames: Iterable[FrameType],
    opens: Callable[[Found], bool] = may_hold_a_model,
    starts: Callable[[FrameType], list[Found]] = variables_in,
) -> Iterator[list[Found]]:
    """What the variables of each of the program's frames lead to, within a fixed amount of work."""
    opened: dict[int, Any] = {}
    visits_left = _MOST_VISITS
    for frame in frames:
        if visits_left and not stack.is_plumbing(frame.f_code.co_filename):
            most = min(visits_left, _MOST_VISITS_FROM_A_FRAME)
            found = list(Walk(starts(frame), opens, most, _MOST_ITEMS, opened=opened))
            visits_left -= len(found)
            yield found


def tensors_within(starts: Iterable[Found]) -> list[Found]:
    """The plain tensors among them, and in their containers."""
    walk = Walk(starts, is_a_container, _MOST_VISITS, 4 * _MOST_ITEMS)
    return [found for found in walk if type(found.value) is Tensor]


def variable_name(found: Found) -> str:
    return f"{found.path[0]}{spelled(found.path[1:])}"
