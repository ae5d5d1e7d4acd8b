"""Has faulthandler write the stacks at a crash, and when the watcher asks. That needs no GIL.

Signals such as SIGTERM get no handler. A library's own would call it, and a process stuck in a driver would not die.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import weakref
from signal import getsignal  # by name, since our thread must not call a test's mock
from typing import Any, Callable, Iterator

from ....runtime import signals
from ....runtime.patching import Patches
from .. import record

_HIGH_DESCRIPTOR = 1000  # a program that closes all its files must not open one of its own under our number
REQUEST = signal.SIGRTMIN + record.REQUEST if sys.platform == "linux" else None
_CRASHES = () if os.name == "nt" else (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)


class _Output:
    """faulthandler holds it for just as long as it writes there, which tells whether the program has taken over."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor


class StackDumps:
    def __init__(self) -> None:
        self.descriptor: int | None = None
        self._output: Callable[[], object] = lambda: None
        self._handler: int | None = None
        self._has_the_request = False
        self._patches = Patches()

    def start(self, path: str) -> None:
        """It takes only signals that nobody handles. A Java VM, for one, lives on SIGSEGV."""
        if os.name == "nt":  # there, faulthandler also speaks of exceptions that are handled
            return
        import fcntl

        with open(path, "ab", opener=record.private) as file:
            lowest = min(_HIGH_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") - 8)
            self.descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, lowest)
        if not faulthandler.is_enabled() and not any(map(signals.handler_for, _CRASHES)):
            self._watch_crashes()
        if REQUEST and (self._has_the_request or not signals.handler_for(REQUEST)):
            faulthandler.register(REQUEST, self.descriptor)
            self._has_the_request = True
        if not self._patches:
            self._patches.wrap(faulthandler, "is_enabled", self._is_enabled_by_the_program)

    def _is_enabled_by_the_program(self, is_enabled: Callable[[], bool], *_: Any) -> bool:
        return is_enabled() and self._output() is None

    def _watch_crashes(self) -> None:
        if self.descriptor is not None:
            output = _Output(self.descriptor)
            faulthandler.enable(output)
            self._output, self._handler = weakref.ref(output), signals.handler_for(signal.SIGSEGV).value

    def _taken_since(self) -> list[signal.Signals]:
        return [number for number in _CRASHES if signals.handler_for(number).value != self._handler]

    def sees_crashes(self) -> bool:
        return self._output() is not None and not self._taken_since()

    def takes_requests(self) -> bool:
        return REQUEST is not None and self._has_the_request and getsignal(REQUEST) is signal.SIG_DFL

    @contextlib.contextmanager
    def ahead_of_new_handlers(self) -> Iterator[None]:
        """faulthandler then writes the stack first, and hands the signal on to them."""
        saw_crashes = self.sees_crashes()
        self.stop_watching_crashes()
        try:
            yield
        finally:
            if saw_crashes:
                self._watch_crashes()

    def stop_watching_crashes(self) -> None:
        """faulthandler would put back the handlers that it found, whatever has been installed since."""
        if self._output() is not None:
            later = {number: signals.action_for(number) for number in self._taken_since()}
            faulthandler.disable()
            for number, action in later.items():
                signals.set_action(number, action)

    def before_python_ends(self) -> None:
        if not self.sees_crashes():
            self.stop_watching_crashes()
