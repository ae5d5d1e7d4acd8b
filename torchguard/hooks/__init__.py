"""Installing and removing the hooks that suit this torch."""

from __future__ import annotations

import threading

from .. import internals
from ..policy import Policy
from . import inductor

if internals.HAS_DISPATCHER_HOOKS:
    from . import dispatcher as layer
else:
    from . import patches as layer  # type: ignore[no-redef]

__all__ = ["install", "layer", "remove"]

_lock = threading.Lock()
_installed = False


def install(policy: Policy) -> None:
    """Install once. Later changes only flip the policy: removing a kernel that another thread is running crashes."""
    global _installed
    if _installed:
        return
    with _lock:
        if _installed:
            return
        layer.install()
        if internals.HAS_DISPATCHER_HOOKS:
            inductor.install()
        _installed = True
    if earlier_graphs := inductor.unchecked_graph_count():
        policy.tell_unchecked("graphs compiled before the guard was first enabled", earlier_graphs)


def remove() -> None:
    global _installed
    with _lock:
        if _installed:
            layer.remove()
            if internals.HAS_DISPATCHER_HOOKS:
                inductor.remove()
            _installed = False
