"""Turning the tape's dispatch mode on and off."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator

import torch

from ....runtime import internals
from ....runtime.installed import BUILD, HAS_DISPATCHER_HOOKS
from ....runtime.patching import Patches
from ....state.policy import Policy
from . import Tape, eager, formulas
from .recording import Mode


class _Thread(threading.local):
    def __init__(self) -> None:
        self.users: set[Policy] = set()
        self.mode: Mode | None = None


class Taping:
    """A mode belongs to one thread, and to the backward passes that it starts."""

    def __init__(self, onto: Tape) -> None:
        self._tape = onto
        self._thread = _Thread()
        self._lock = threading.Lock()
        self._users: set[Policy] = set()
        self._undo = contextlib.ExitStack()

    def start(self, settings: Policy) -> None:
        with self._lock:
            if not self._users:
                eager.run_compiled_code_eagerly(self._undo, _is_on_this_thread, _stepping_aside)
                _let_subclasses_be_made(self._undo)
                patches = Patches()
                patches.wrap(torch.autograd, internals.autograd.RUN_ENGINE, self._run_engine)
                self._undo.callback(patches.undo)
            self._users.add(settings)
        thread = self._thread
        if thread.mode is None:
            self._tape.doubt()
            thread.mode = Mode(self._tape)
            thread.mode.__enter__()
        thread.users.add(settings)

    def stop(self, settings: Policy) -> None:
        thread = self._thread
        with self._lock:
            self._users.discard(settings)
            thread.users &= self._users
            if not self._users:
                self._undo.close()
        # Under someone else's mode it has to stay. It then passes ops through, and leaves with a later block.
        if not thread.users and thread.mode is not None and internals.modes.innermost_dispatch_mode() is thread.mode:
            thread.mode.__exit__(None, None, None)
            thread.mode = None

    @internals.dynamo.never_compiled
    def _run_engine(self, run: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        if not args or not _is_on_this_thread() or internals.modes.is_tracing():
            return run(*args, **kwargs)
        with formulas.unhindered(self._tape, args[0]):
            return run(*args, **kwargs)

    def is_on(self) -> bool:
        return HAS_DISPATCHER_HOOKS and _is_on_this_thread()

    @contextlib.contextmanager
    def as_before(self, was_taped: bool) -> Iterator[None]:
        """For code that runs a second time: eagerly if it did the first time, and otherwise compiled."""
        if was_taped == self.is_on():
            yield
        elif not was_taped:
            with _stepping_aside():
                yield
        else:
            user = Policy()
            self.start(user)
            try:
                yield
            finally:
                self.stop(user)


def _let_subclasses_be_made(undo: contextlib.ExitStack) -> None:
    """On torch 2.4 `as_subclass` fails under any mode, and with it lazy modules. It is known to work from 2.14."""

    def unseen(as_subclass: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        with _stepping_aside():
            return as_subclass(*args, **kwargs)

    if BUILD.release < (2, 14):
        patches = Patches()
        patches.wrap(torch.Tensor, "as_subclass", unseen)
        undo.callback(patches.undo)


def _is_on_this_thread() -> bool:
    return any(type(mode) is Mode for mode in internals.modes.dispatch_modes())


@contextlib.contextmanager
def _stepping_aside() -> Iterator[None]:
    mode = internals.modes.innermost_dispatch_mode()
    if type(mode) is not Mode:
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()
