"""The ways in which an error is shown or a program ends: a traceback, an uncaught error, an abort, and the exit."""

from __future__ import annotations

import atexit
import itertools
import sys
import threading
import traceback
import types
from typing import Any, Callable, Iterator, Protocol

import wrapt

from . import signals, stack
from .patching import Patches

# After an error, Lightning's `Strategy.teardown` moves the model and the optimizers to the CPU.
_STRATEGIES = ("lightning.pytorch.strategies.strategy", "pytorch_lightning.strategies.strategy")
_OUTERMOST_CODE = ("<module>", "_run_module_as_main")


class Listener(Protocol):
    def before_cleanup(self, error: BaseException) -> None: ...

    def before_formatting(self, error: BaseException) -> list[str]:
        """The program is about to show an error itself, and may go on. It returns the notes that are ours."""

    def before_traceback(self, error: BaseException, has_ended: bool) -> None:
        """`has_ended`: it has ended the main thread, or a cell or a line at the prompt."""

    def after_traceback(self, error: BaseException, had_notes: bool) -> None:
        """`had_notes`: whoever printed it is known to have printed its notes too."""

    def at_abort(self) -> None: ...

    def at_exit(self) -> None: ...


class ExceptHooks:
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
            self._patches.wrap(traceback.TracebackException, "__init__", self._on_formatting)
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
                signals.listen_for_abort(self._listener.at_abort)

    def _at_teardown(self, teardown: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        if self._listener is not None and (error := sys.exc_info()[1]) is not None:
            self._listener.before_cleanup(error)
        return teardown(*args, **kwargs)

    def _on_formatting(self, initialize: Callable[..., None], summary: Any, args: Any, kwargs: Any) -> None:
        """logging, pytest, Hydra and torch's launchers all come here. `_seen` is given for the links of a chain."""
        error = args[1] if args[1:] else kwargs.get("exc_value")
        is_new = kwargs.get("_seen") is None and getattr(self._thread, "is_reported", True)
        if self._listener is None or not isinstance(error, Exception) or not is_new or _is_for_a_doctest():
            return initialize(*args, **kwargs)
        own_notes = self._listener.before_formatting(error)
        initialize(*args, **kwargs)
        if own_notes and not hasattr(summary, "__notes__"):  # before Python 3.11
            summary._str = "\n".join([summary._str, *own_notes])

    def _on_main_thread(self, hook: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        error = args[1] if len(args) == 3 else None
        return self._around(error, lambda: hook(*args, **kwargs), _prints_notes(hook), _has_reached_the_top(error))

    def _on_other_thread(self, hook: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        error = getattr(args[0], "exc_value", None) if args else None
        return self._around(error, lambda: hook(*args, **kwargs), _prints_notes(hook))

    def _in_ipython(self, show: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        prints_notes = sys.version_info >= (3, 11) and sys.modules["IPython"].version_info >= (9,)
        has_ended = any(frame.f_code.co_name == "run_code" for frame in _callers_in("IPython"))
        return self._around(sys.exc_info()[1], lambda: show(*args, **kwargs), prints_notes, has_ended)

    def _around(
        self, error: object, print_traceback: Callable[[], Any], prints_notes: bool, has_ended: bool = False
    ) -> Any:
        if self._listener is None or not isinstance(error, BaseException):
            return print_traceback()
        self._listener.before_traceback(error, has_ended)
        # The program's hook may call an earlier wrapper of ours, which is nearer to the printing and so knows better.
        self._thread.is_reported = False
        try:
            return print_traceback()
        finally:
            if not self._thread.is_reported:
                self._thread.is_reported = True
                self._listener.after_traceback(error, had_notes=prints_notes)


def uncaught_error() -> BaseException | None:
    """The one that has ended the main thread. pytest and interactive shells also set `last_value`, and go on."""
    error = getattr(sys, "last_value", None)
    return error if _has_reached_the_top(error) and not hasattr(sys, "ps1") else None


def _has_reached_the_top(error: object) -> bool:
    """A program may also call the hook itself, for an error that it has caught."""
    if error is not getattr(sys, "last_value", None) or not isinstance(error, BaseException) or not error.__traceback__:
        return False
    frame = error.__traceback__.tb_frame
    return frame.f_back is None and frame.f_code.co_name in _OUTERMOST_CODE


def _callers_in(package: str) -> Iterator[types.FrameType]:
    """The nearest ones, up to the first that is not that package's."""
    callers = (frame for frame in stack.frames() if not stack.is_plumbing(frame.f_code.co_filename))
    return itertools.takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith(package), callers)


def _is_for_a_doctest() -> bool:
    """It compares the text with what the example expects."""
    callers = (frame.f_globals.get("__name__") for frame in itertools.islice(stack.frames(), 4))
    return "doctest" in callers


def _prints_notes(hook: Callable[..., Any]) -> bool:
    """Python's own hooks do from 3.11. torch.distributed's only puts the rank in front of their lines."""
    is_known = isinstance(hook, types.BuiltinFunctionType) or str(getattr(hook, "__module__", "")).startswith("torch.")
    return is_known and sys.version_info >= (3, 11)


def _exit(listener: Listener) -> None:
    try:
        listener.at_exit()
    finally:
        signals.stop_listening_for_abort()


excepthooks = ExceptHooks()
