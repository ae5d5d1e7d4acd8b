"""Wrappers on other people's functions, and taking them off again."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import wrapt


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any
    was_inherited: bool
    replacement: Any


class Patches:
    """True while any is in place."""

    def __init__(self) -> None:
        self._made: list[_Patch] = []

    def __bool__(self) -> bool:
        return bool(self._made)

    def wrap(self, root: Any, path: str, wrapper: Callable[..., Any]) -> None:
        owner, name, original = wrapt.resolve_path(root, path)
        made = self._made  # if someone wraps ours in turn, it cannot be taken off, so it turns itself off
        replacement = wrapt.FunctionWrapper(original, wrapper, enabled=lambda: bool(made))
        self.replace(owner, name, replacement, original)

    def replace(self, owner: Any, name: str, replacement: Any, original: Any) -> None:
        self._made.append(_Patch(owner, name, original, name not in vars(owner), replacement))
        setattr(owner, name, replacement)

    def is_outermost(self, owner: Any, name: str) -> bool:
        """Whether the attribute is one of these wrappers, and nobody has replaced or wrapped it since."""
        return any(vars(owner).get(name) is patch.replacement for patch in self._made)

    def undo(self) -> None:
        made, self._made = self._made, []
        while made:
            patch = made.pop()
            if vars(patch.owner).get(patch.name) is not patch.replacement:
                continue
            if patch.was_inherited:
                delattr(patch.owner, patch.name)
            else:
                setattr(patch.owner, patch.name, patch.original)
