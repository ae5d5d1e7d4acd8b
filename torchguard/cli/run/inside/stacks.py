"""Has faulthandler write the stack at a crash, at a signal to stop, and when the watcher asks. That needs no GIL."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import weakref
from typing import Any, Callable, Iterable, Iterator

from ....runtime import signals
from ....runtime.patching import Patches
from .. import record

_HIGH_DESCRIPTOR = 1000  # a program that closes all its files must not open one of its own under our number
REQUEST = signal.SIGRTMIN + record.REQUEST if sys.platform == "linux" else None
_CRASHES = () if os.name == "nt" else (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)
_TO_STOP = () if os.name == "nt" else (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class _Output:
    """faulthandler holds it for just as long as it writes there, which tells whether the program has taken over."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor


class StackDumps:
    def __init__(self) -> None:
        self.descriptor: int | None = None
        self._for_crashes: Callable[[], object] = lambda: None
        self._crash_handler: int | None = None
        self._for_signals: dict[int, tuple[Callable[[], object], int | None]] = {}
        self._patches = Patches()

    def start(self, path: str) -> None:
        """It takes only signals that nobody handles. A Java VM, for one, lives on SIGSEGV."""
        if os.name == "nt":  # there, faulthandler also speaks of exceptions that are handled
            return
        import fcntl

        with open(path, "ab", opener=record.private) as file:
            lowest = min(_HIGH_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") - 8)
            self.descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, lowest)
        if not faulthandler.is_enabled() and not signals.handler_for(signal.SIGSEGV):
            self._watch_crashes()
        for number in (*_TO_STOP, REQUEST):
            if number and not signals.handler_for(number):
                output = _Output(self.descriptor)
                faulthandler.register(number, output, all_threads=number == REQUEST, chain=number != REQUEST)
                self._for_signals[number] = weakref.ref(output), signals.handler_for(number).value
        if not self._patches:
            self._patches.wrap(faulthandler, "register", self._make_way)

    def _watch_crashes(self) -> None:
        if self.descriptor is not None:
            output = _Output(self.descriptor)
            faulthandler.enable(output)
            self._for_crashes, self._crash_handler = weakref.ref(output), signals.handler_for(signal.SIGSEGV).value

    def sees_crashes(self) -> bool:
        return self._for_crashes() is not None

    def takes_requests(self) -> bool:
        return REQUEST in self._for_signals and signal.getsignal(REQUEST) is signal.SIG_DFL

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
        if self.sees_crashes():
            with _keeping_later_handlers(_CRASHES, self._crash_handler):
                faulthandler.disable()

    def stop(self) -> None:
        """In a forked child, whose stacks would pass for its parent's."""
        self.stop_watching_crashes()
        for number in list(self._for_signals):
            self._give_up(number)
        self.descriptor = None  # it stays open, since the program may have closed it and used the number again

    def _make_way(self, register: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
        """For a signal that it believes it has already, faulthandler would install no handler."""
        number = args[0] if args else kwargs.get("signum")
        if isinstance(number, int) and number in self._for_signals:
            self._give_up(number)
        register(*args, **kwargs)

    def _give_up(self, number: int) -> None:
        output, handler = self._for_signals.pop(number)
        if output() is not None:
            with _keeping_later_handlers([number], handler):
                faulthandler.unregister(number)


@contextlib.contextmanager
def _keeping_later_handlers(numbers: Iterable[int], ours: int | None) -> Iterator[None]:
    """faulthandler puts back the handler that it found, whatever has been installed since."""
    later = {number: signals.action_for(number) for number in numbers if signals.handler_for(number).value != ours}
    yield
    for number, action in later.items():
        signals.set_action(number, action)
