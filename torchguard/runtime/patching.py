"""Wrappers on other people's functions, and taking them off again."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable

import wrapt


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
        replacement = wrapt.FunctionWrapper(original, wrapper, enabled=lambda: bool(undo))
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
