"""Puts the index checks into every graph that Inductor compiles, since its fused kernels never reach the dispatcher.

The passes are wrapped rather than set in Inductor's config, so a user's own pass runs whenever and however it is set.
"""

from __future__ import annotations

import functools
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

from .. import __version__, internals

_wanted = False
_undo: dict[str, Callable[[], None]] = {}
_graphs = SimpleNamespace(checked=0, at_install=0)  # a graph keeps its checks through uninstall() and enable()


def _with_checks(wrapped: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    from . import graph_pass

    if not internals.is_compiling_ahead_of_time():  # that code runs where there is no torchguard
        graph_pass.insert_checks(args[0])
    return wrapped(*args, **kwargs)


def _with_own_cache_key(wrapped: Callable[..., Any], details: Any, args: Any, kwargs: Any) -> None:
    """Guarded and unguarded processes share the on-disk cache, and a check quotes the line that it came from."""
    from . import graph_pass

    wrapped(*args, **kwargs)
    details.torchguard = __version__, graph_pass.origins_digest(args[0] if args else kwargs.get("gm"))


def _wrap(attribute: str, wrapper: Callable[..., Any], module: ModuleType) -> None:
    import wrapt

    if _wanted and attribute not in _undo:
        owner, name, original = wrapt.resolve_path(module, attribute)
        setattr(owner, name, wrapt.FunctionWrapper(original, wrapper))
        _undo[attribute] = functools.partial(setattr, owner, name, original)


def install() -> None:
    import wrapt

    global _wanted
    _wanted = True
    _graphs.at_install = internals.compiled_graph_count()
    for (module, attribute), wrapper in (
        (internals.INDUCTOR_PASSES, _with_checks),
        (internals.INDUCTOR_CACHE_KEY, _with_own_cache_key),
    ):
        wrapt.register_post_import_hook(functools.partial(_wrap, attribute, wrapper), module)


def remove() -> None:
    global _wanted
    _wanted = False
    _graphs.checked += max(0, internals.compiled_graph_count() - _graphs.at_install)
    while _undo:
        _undo.popitem()[1]()


def unchecked_graph_count() -> int:
    """Right after `install`: how many graphs were compiled with no hooks in place."""
    return max(0, internals.compiled_graph_count() - int(_graphs.checked))
