"""Getting called: installing and removing the hooks that suit this torch."""

from __future__ import annotations

import functools
import sys
import threading
from types import ModuleType

import wrapt

from .. import rules
from ..runtime import internals
from ..runtime.calls import Rule
from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..state.internal_errors import attempt
from ..state.policy import Policy, enclosing
from . import checkpoints, explicit, inductor
from .explicit import libraries

if HAS_DISPATCHER_HOOKS:
    from . import dispatcher as layer
else:
    from . import patches as layer  # type: ignore[no-redef]

__all__ = ["active_rules", "explicit", "install", "layer", "remove"]

_lock = threading.RLock()
_served: set[frozenset[str]] = set()  # the `skip` sets whose hooks are in place
_hooked: set[Rule] = set()
_awaited: set[str] = set()  # modules
_imported: dict[str, ModuleType] = {}  # of those. `sys.modules` also has a module that is only half run


def active_rules() -> list[Rule]:
    """Those that can act on this torch."""
    return [*layer.active_rules(), *(rule for rule in rules.RULES if rule.is_explicit)]


@internals.dynamo.never_compiled  # a block may open inside a compiled function
def install(policy: Policy) -> None:
    """Add the hooks that this policy needs. None is taken away: removing a kernel that a thread is running crashes."""
    if policy.skip in _served:
        return
    wakers = {module for rule in layer.active_rules() for module in rule.waits_for_import}
    wakers |= {internals.inductor.MODULE, internals.training.CHECKPOINT_MODULE, *libraries.MODULES}
    for module in wakers - _awaited:
        _awaited.add(module)
        wrapt.register_post_import_hook(functools.partial(_after_import, module), module)
    with _lock:
        is_first = not _served
        if is_first and HAS_DISPATCHER_HOOKS:
            inductor.install()
        explicit.install()
        _hook(policy.skip)
        _wrap_libraries(policy)
        _served.add(policy.skip)
    if is_first and (earlier_graphs := inductor.unchecked_graph_count()):
        policy.tell_unchecked("graphs compiled before the guard was first enabled", earlier_graphs)


def _hook(skip: frozenset[str]) -> None:
    active = [rule for rule in layer.active_rules() if _is_loaded(rule)]
    names = {rule.name for rule in active} - skip
    wanted = [
        rule for rule in dict.fromkeys(active) if rule.name in names or rule.calls & names or _bookmarks_graphs(rule)
    ]
    layer.install([rule for rule in wanted if rule not in _hooked])
    _hooked.update(wanted)
    checkpoints.install_if_imported()


def _wrap_libraries(policy: Policy) -> None:
    for name in sorted(libraries.MODULES & _imported.keys()):
        attempt(functools.partial(libraries.install, _imported[name], policy), f"wrapping the loss in {name}")


def _bookmarks_graphs(rule: Rule) -> bool:
    """Its hook is what puts its check into a graph, and a graph outlives `skip`: in the cache, even the process."""
    return rule.checks_values and rule.above_autograd and internals.inductor.MODULE in sys.modules


def _is_loaded(rule: Rule) -> bool:
    return not rule.waits_for_import or any(module in _imported for module in rule.waits_for_import)


def _after_import(name: str, module: ModuleType) -> None:
    with _lock:
        _imported[name] = module
        if _served:
            _hook(functools.reduce(frozenset.intersection, _served))
            _wrap_libraries(enclosing())


def remove() -> None:
    with _lock:
        if _served:
            layer.remove()
            checkpoints.remove()
            explicit.remove()
            libraries.remove()
            if HAS_DISPATCHER_HOOKS:
                inductor.remove()
            _served.clear()
            _hooked.clear()
