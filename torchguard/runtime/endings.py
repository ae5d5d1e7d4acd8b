"""The ways in which a program ends: an uncaught error in any thread or in IPython, an abort, and the exit."""

from __future__ import annotations

import atexit
import sys
import threading
import types
from typing import Any, Callable, Protocol

import wrapt

from . import abort
from .patching import Patches

# After an error, Lightning's `Strategy.teardown` moves the model and the optimizers to the CPU.
_STRATEGIES = ("lightning.pytorch.strategies.strategy", "pytorch_lightning.strategies.strategy")


class Listener(Protocol):
    def before_cleanup(self, error: BaseException) -> None: ...

    def before_traceback(self, error: BaseException) -> None: ...

    def after_traceback(self, error: BaseException, had_notes: bool) -> None:
        """`had_notes`: whoever printed it is known to have printed its notes too."""

    def at_abort(self) -> None: ...

    def at_exit(self) -> None: ...


class Endings:
    def __init__(self) -> None:
        self._listener: Listener | None = None
        self._patches = Patches()
        self._hears_the_end = False
        self._lock = threading.RLock()
        self._thread = threading.local()

    def listen(self, listener: Listener) -> None:
        """To uncaught errors. Whatever hooks were there before still run."""
        if not self._patches:
            is_first, self._listener = self._listener is None, listener
            self.renew()
            for module in _STRATEGIES if is_first else ():
                wrapt.register_post_import_hook(lambda _: self.renew() if self._patches else None, module)

    def renew(self) -> None:
        """The program may have set hooks of its own since."""
        if self._listener is None:
            return
        with self._lock:
            hooks: list[tuple[Any, str, Callable[..., Any]]] = [
                (sys, "excepthook", self._on_main_thread),
                (threading, "excepthook", self._on_other_thread),
            ]
            shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
            if shell is not None:
                hooks.append((shell, "showtraceback", self._in_ipython))
            strategies = (getattr(sys.modules.get(module), "Strategy", None) for module in _STRATEGIES)
            hooks += [(strategy, "teardown", self._at_teardown) for strategy in strategies if strategy is not None]
            for owner, name, wrapper in hooks:
                if not self._patches.is_outermost(owner, name):
                    self._wrap(owner, name, wrapper)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Libraries ask `sys.excepthook is sys.__excepthook__` to learn whether the program has a hook of its own."""
        hook, default_name = getattr(owner, name), f"__{name}__"
        self._patches.wrap(owner, name, wrapper)
        if hook is getattr(owner, default_name, None):
            self._patches.replace(owner, default_name, getattr(owner, name), original=hook)

    def stop_listening(self) -> None:
        """To uncaught errors. A CUDA graph goes on recording, so the end of the process is still heard."""
        with self._lock:
            self._patches.undo()

    def listen_to_the_end(self) -> None:
        """Add aborts and the exit. It is left until there is something to say there, since it takes over a signal."""
        with self._lock:
            if self._listener is not None and not self._hears_the_end:
                self._hears_the_end = True
                self.renew()
                atexit.register(_exit, self._listener)
                abort.listen(self._listener.at_abort)

    def _at_teardown(self, teardown: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        if self._listener is not None and (error := sys.exc_info()[1]) is not None:
            self._listener.before_cleanup(error)
        return teardown(*args, **kwargs)

    def _on_main_thread(self, hook: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        error = args[1] if len(args) == 3 else None
        return self._around(error, lambda: hook(*args, **kwargs), _prints_notes(hook))

    def _on_other_thread(self, hook: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        error = getattr(args[0], "exc_value", None) if args else None
        return self._around(error, lambda: hook(*args, **kwargs), _prints_notes(hook))

    def _in_ipython(self, show: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        prints_notes = sys.version_info >= (3, 11) and sys.modules["IPython"].version_info >= (9,)
        return self._around(sys.exc_info()[1], lambda: show(*args, **kwargs), prints_notes)

    def _around(self, error: object, print_traceback: Callable[[], Any], prints_notes: bool) -> Any:
        if self._listener is None or not isinstance(error, BaseException):
            return print_traceback()
        self._listener.before_traceback(error)
        # The program's hook may call an earlier wrapper of ours, which is nearer to the printing and so knows better.
        self._thread.is_reported = False
        try:
            return print_traceback()
        finally:
            if not self._thread.is_reported:
                self._thread.is_reported = True
                self._listener.after_traceback(error, had_notes=prints_notes)


def _prints_notes(hook: Callable[..., Any]) -> bool:
    """Python's own hooks do from 3.11. torch.distributed's only puts the rank in front of their lines."""
    is_known = isinstance(hook, types.BuiltinFunctionType) or str(getattr(hook, "__module__", "")).startswith("torch.")
    return is_known and sys.version_info >= (3, 11)


def _exit(listener: Listener) -> None:
    try:
        listener.at_exit()
    finally:
        abort.stop_listening()


endings = Endings()
