"""Last words at SIGTERM, after which the process ends as it would have.

A Python handler would not run while the main thread waits for a GPU, and a framework would find it and call it.
faulthandler's is written in C, and only writes to a file: here, a socket that wakes a thread. That thread needs the
GIL, which it may never get, so the socket also wakes `watchdog.py`, a small process that then ends this one.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import Callable

from ...runtime import signals
from ...state.internal_errors import unless_it_fails

_WATCHDOG = os.path.join(os.path.dirname(__file__), "watchdog.py")


def before_sigterm(last_words: Callable[[], None]) -> None:
    """A handler that the program installs replaces this one, and the program then ends in its own way."""
    if not hasattr(faulthandler, "register") or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return
    signalled, to_signal = socket.socketpair()
    to_signal.setblocking(False)
    if unless_it_fails(lambda: _start_watchdog(signalled)) is not None:
        return  # with nothing to end the process, the signal is left alone

    def wait() -> None:
        if not signalled.recv(1, socket.MSG_PEEK):  # the watchdog has to find it too
            return
        try:
            last_words()
        finally:
            faulthandler.unregister(signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)

    def step_down() -> None:
        """Where the thread is gone: in a forked child, and while Python shuts down."""
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
        to_signal.close()

    faulthandler.register(signal.SIGTERM, to_signal.fileno(), all_threads=False)
    signals.handle_only_once(signal.SIGTERM)
    _start_unseen_thread(wait)
    _hold_sigterm_across_forks(step_down)
    atexit.register(step_down)


def _start_unseen_thread(function: Callable[[], None]) -> None:
    """The program's `threading.enumerate()` does not list it, and it takes no signal that the program has blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(function, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _hold_sigterm_across_forks(in_child: Callable[[], None]) -> None:
    """Until a new child has dropped the handler, its own SIGTERM would wake the parent's thread."""
    forking = threading.local()

    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    os.register_at_fork(after_in_child=in_child)
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=release)


def _start_watchdog(signalled: socket.socket) -> None:
    command = [sys.executable, "-I", "-S", _WATCHDOG, str(os.getpid())]
    silent = subprocess.DEVNULL
    subprocess.run(command, stdin=signalled.fileno(), stdout=silent, stderr=silent, start_new_session=True, check=True)
