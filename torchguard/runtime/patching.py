"""Wrappers on other people's functions, and taking them off again."""

from __future__ import annotations

import copy
import functools
import operator
import sys
import threading
from typing import Any, Callable

import wrapt


class _Copyable:
    """The program may store a function or a bound method. It is then copied and pickled as the original would be."""

    __wrapped__: Any
    _self_instance: Any

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        owner = self._self_instance
        return self if owner is None else getattr(copy.deepcopy(owner, memo), self.__wrapped__.__name__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        *path, name = self.__wrapped__.__qualname__.split(".")
        if self._self_instance is not None:
            return getattr, (self._self_instance, name)
        owner = functools.reduce(getattr, path, sys.modules[self.__wrapped__.__module__])
        if path:
            return getattr, (owner, name)
        return name if getattr(owner, name) is self else (operator.getitem, ((self.__wrapped__,), 0))


class _BoundWrapper(_Copyable, wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    pass


class _Wrapper(_Copyable, wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = _BoundWrapper


class Patches:
    """True while any is in place."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._replacements: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def wrap(self, root: Any, path: str, wrapper: Callable[..., Any]) -> None:
        owner, name, original = wrapt.resolve_path(root, path)
        undo = self._undo  # if someone wraps ours in turn, it cannot be taken off, so it turns itself off
        replacement = _Wrapper(original, wrapper, enabled=lambda: bool(undo))
        self.replace(owner, name, replacement, original)

    def replace(self, owner: Any, name: str, replacement: Any, original: Any) -> None:
        was_inherited = name not in vars(owner)
        self.on_undo(functools.partial(_put_back, owner, name, replacement, original, was_inherited))
        self._replacements.append(replacement)
        setattr(owner, name, replacement)

    def on_undo(self, step: Callable[[], object]) -> None:
        """For a change of another kind, such as a hook that was registered."""
        self._undo.append(step)

    def is_outermost(self, owner: Any, name: str) -> bool:
        """Whether the attribute is one of these wrappers, and nobody has replaced or wrapped it since."""
        return any(vars(owner).get(name) is replacement for replacement in self._replacements)

    def undo(self) -> None:
        steps, self._undo, self._replacements = self._undo, [], []
        while steps:
            steps.pop()()


def _put_back(owner: Any, name: str, replacement: Any, original: Any, was_inherited: bool) -> None:
    if vars(owner).get(name) is not replacement:
        return
    if was_inherited:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


class SharedPatches:
    """Made for their first user, and undone after their last. Users come and go on any thread."""

    def __init__(self, make: Callable[[Patches], None]) -> None:
        self._make, self._patches = make, Patches()
        self.users: list[Any] = []
        self._lock = threading.Lock()

    def add_user(self, user: Any) -> None:
        with self._lock:
            if not self.users:
                self._make(self._patches)
            self.users = [*self.users, user]  # a new list, since other threads read it without the lock

    def remove_user(self, user: Any) -> None:
        with self._lock:
            if user in self.users:
                at = self.users.index(user)
                self.users = self.users[:at] + self.users[at + 1 :]
            if not self.users:
                self._patches.undo()
