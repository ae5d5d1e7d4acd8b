"""Turning the tape's dispatch mode on and off."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator

import torch

from ....runtime import dispatch_modes, internals
from ....runtime.installed import HAS_DISPATCHER_HOOKS
from ....runtime.patching import Patches
from ....state.log import tell_once
from ....state.policy import Policy
from . import Tape, formulas
from .recording import Mode

_RUNS_EAGERLY = 'torchguard: with finite="op", compiled code runs eagerly, so that each op can be seen.'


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
                patches = Patches()
                dispatch_modes.run_compiled_code_eagerly(patches, Mode, lambda: tell_once(_RUNS_EAGERLY))
                dispatch_modes.let_subclasses_be_made(patches, Mode)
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
        if not args or not dispatch_modes.is_on(Mode) or internals.modes.is_tracing():
            return run(*args, **kwargs)
        with formulas.unhindered(self._tape, args[0]):
            return run(*args, **kwargs)

    def is_on(self) -> bool:
        return HAS_DISPATCHER_HOOKS and dispatch_modes.is_on(Mode)

    @contextlib.contextmanager
    def as_before(self, was_taped: bool) -> Iterator[None]:
        """For code that runs a second time: eagerly if it did the first time, and otherwise compiled."""
        if was_taped == self.is_on():
            yield
        elif not was_taped:
            with dispatch_modes.stepping_aside(Mode):
                yield
        else:
            user = Policy()
            self.start(user)
            try:
                yield
            finally:
                self.stop(user)
