"""Checks for the calls that Inductor fuses into kernels of its own, which never reach the dispatcher.

`tracing` bookmarks each such call before it is decomposed, `placement` turns the bookmarks into checks just before
code is generated, and `graph_ops` runs the call's own rule. torch's functions are wrapped rather than set in
Inductor's config, so a user's own pass runs whenever and however it is set.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

import wrapt

from ...runtime import internals, stack
from ...runtime.calls import Args, Rule
from ...runtime.patching import Patches
from ...state import policy
from ...state.internal_errors import attempt, unless_it_fails
from ...version import __version__
from .fused_call import TASK

UNKNOWN_INDUCTOR = "compiled code, because this torch's Inductor is not as torchguard knows it"

_patches = Patches()
_state = SimpleNamespace(wanted=False, checked_graphs=0, graphs_at_install=0)


def _before_decomposition(wrapped: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    from . import tracing

    return tracing.around_decomposition(wrapped, args, kwargs)


def trace_composite(op: Any, rule: Rule, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For an op that is taken apart before Inductor's decompositions are tried."""
    if not (_patches and rule.checks_values):
        return kernel(*args, **kwargs)
    from . import tracing

    return tracing.around_composite(op, rule, kernel, args, kwargs)


def trace_explicit(rule: Rule, args: Args) -> None:
    from . import tracing

    tracing.add_explicit_check(rule, args, can_bookmark=bool(_patches))


def _before_joint_passes(wrapped: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    from . import placement

    attempt(lambda: placement.release_rounded_values(args[0]), TASK)
    return wrapped(*args, **kwargs)


def _before_passes(wrapped: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    from . import placement

    attempt(lambda: placement.place_checks(args[0]), TASK)
    return wrapped(*args, **kwargs)


def _with_own_cache_key(wrapped: Callable[..., Any], details: Any, args: Any, kwargs: Any) -> None:
    """Guarded and unguarded processes share the on-disk cache, and a check quotes the line that it came from."""
    from . import tracing

    def key() -> object:
        if internals.inductor.is_compiling_for_elsewhere(stack.frames()):
            return None
        return __version__, tracing.call_sites_digest(args[0] if args else kwargs.get("gm"))

    wrapped(*args, **kwargs)
    if (own_key := attempt(key, TASK)) is not None:
        details.torchguard = own_key


_WRAPPERS = {
    internals.inductor.DECOMPOSITION: _before_decomposition,
    internals.inductor.JOINT_PASSES: _before_joint_passes,
    internals.inductor.GRAPH_PASSES: _before_passes,
    internals.inductor.CACHE_KEY: _with_own_cache_key,
}


def _wrap_all_or_none(inductor: ModuleType) -> None:
    def resolve() -> None:
        for module, name in _WRAPPERS:
            wrapt.resolve_path(importlib.import_module(module), name)

    if not _state.wanted or _patches:
        return
    if unless_it_fails(resolve):
        policy.enclosing().tell_unchecked(UNKNOWN_INDUCTOR)
        return
    for (module, name), wrapper in _WRAPPERS.items():
        _patches.wrap(importlib.import_module(module), name, wrapper)
    attempt(_wrap_python_composites, TASK)


def _wrap_python_composites() -> None:
    from .graph_ops import VALUE_RULES

    for name, rule in VALUE_RULES.items():
        if not rule.above_autograd and (op := internals.dispatch.find_op(name)) is not None:
            wrap = functools.partial(functools.partial, trace_composite, op, rule)
            _patches.on_undo(_wrap_python_autograd_kernels(op, wrap))


def _wrap_python_autograd_kernels(op: Any, wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """For the ops that compilers decompose above autograd. Returns what undoes it."""

    def set_kernels(kernels: dict[Any, Any]) -> None:
        op.py_kernels.update(kernels)
        internals.dispatch.forget_routes(op)

    keys = internals.dispatch.DispatchKey.Autograd, internals.dispatch.DispatchKey.CompositeImplicitAutograd
    originals = {key: op.py_kernels[key] for key in keys if key in op.py_kernels}
    set_kernels({key: wrap(kernel) for key, kernel in originals.items()})
    return functools.partial(set_kernels, originals)


def install() -> None:
    _state.wanted, _state.graphs_at_install = True, internals.dynamo.compiled_graph_count()
    wrapt.register_post_import_hook(_wrap_all_or_none, internals.inductor.MODULE)


def remove() -> None:
    _state.wanted = False
    _state.checked_graphs += max(
        0, internals.dynamo.compiled_graph_count() - _state.graphs_at_install
    )  # they keep their checks
    _patches.undo()


def unchecked_graph_count() -> int:
    """Right after `install`: how many graphs were compiled with no hooks in place."""
    return max(0, internals.dynamo.compiled_graph_count() - int(_state.checked_graphs))
