"""Looking up a name that only some releases have."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..releases import Release

# For each private name, the first release that has it and the first that does not. A test holds torch to this.
EXPECTED: dict[str, tuple[Release, Release]] = {}


def lookup(dotted: str) -> Any:
    """The object at a dotted path that starts with "torch", or None."""
    root: Any = torch
    return functools.reduce(lambda found, name: getattr(found, name, None), dotted.split(".")[1:], root)


def private(dotted: str, since: Release, before: Release = (99, 0)) -> Any:
    EXPECTED[dotted] = (since, before)
    return lookup(dotted)


def never(*_: object) -> bool:
    """Stands in for a question that this release cannot be asked."""
    return False
