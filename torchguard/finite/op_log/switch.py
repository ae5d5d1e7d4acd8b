"""Turning the op log's dispatch mode on and off."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator

from ...runtime import backward, dispatch_modes, internals
from ...runtime.backward import BackwardPass
from ...runtime.patching import Patches, SharedPatches
from ...state.log import tell_once
from ...state.policy import Policy
from . import OpLog, formulas
from .mode import Mode

_RUNS_EAGERLY = 'torchguard: with finite="op", compiled code runs eagerly, so that each op can be seen.'


class _ModeOfThread(threading.local):
    def __init__(self) -> None:
        self.users: set[Policy] = set()
        self.mode: Mode | None = None


class ModeSwitch:
    """A mode belongs to one thread, and to the backward passes that it starts."""

    def __init__(self, onto: OpLog) -> None:
        self._op_log = onto
        self._thread = _ModeOfThread()
        self._hooks = SharedPatches(self._hook)

    def _hook(self, patches: Patches) -> None:
        dispatch_modes.run_compiled_code_eagerly(patches, Mode, lambda: tell_once(_RUNS_EAGERLY))
        dispatch_modes.let_subclasses_be_made(patches, Mode)
        backward.watch(patches, self._backward)

    def start(self, settings: Policy) -> None:
        self._hooks.add_user(settings)
        thread = self._thread
        if thread.mode is None:
            self._op_log.doubt()
            thread.mode = Mode(self._op_log)
            thread.mode.__enter__()
        thread.users.add(settings)

    def stop(self, settings: Policy) -> None:
        thread = self._thread
        self._hooks.remove_user(settings)
        thread.users &= set(self._hooks.users)
        # Under someone else's mode it has to stay. It then passes ops through, and leaves with a later block.
        if not thread.users and thread.mode is not None and internals.modes.innermost_dispatch_mode() is thread.mode:
            thread.mode.__exit__(None, None, None)
            thread.mode = None

    def _backward(self, run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
        if not dispatch_modes.is_on(Mode) or internals.modes.is_tracing():
            return run()
        with formulas.unhindered(self._op_log, backward_pass.roots):
            return run()

    def is_on(self) -> bool:
        return dispatch_modes.is_on(Mode)

    @contextlib.contextmanager
    def as_before(self, was_logged: bool) -> Iterator[None]:
        """For code that runs a second time: eagerly if it did the first time, and otherwise compiled."""
        if was_logged == self.is_on():
            yield
        elif not was_logged:
            with dispatch_modes.stepping_aside(Mode):
                yield
        else:
            user = Policy()
            self.start(user)
            try:
                yield
            finally:
                self.stop(user)
