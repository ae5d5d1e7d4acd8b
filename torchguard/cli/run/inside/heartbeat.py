"""The one thread that `torchguard run` adds to a process."""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading
import time
from typing import Callable

_SECONDS_TO_STOP = 2
_new_thread, _new_lock, _sleep = _thread.start_new_thread, _thread.allocate_lock, time.sleep  # tests mock such names


class Heartbeat:
    """The program's `threading.enumerate()` does not list it, and it takes none of the program's signals."""

    def __init__(self, beat: Callable[[], None], seconds: float) -> None:
        self._beat, self._seconds = beat, seconds
        self._may_stop, self._has_stopped = _new_lock(), _new_lock()
        self.thread_id: int | None = None  # the kernel's
        self.is_running = False

    def start(self) -> None:
        self._may_stop, self._has_stopped = _new_lock(), _new_lock()
        self._may_stop.acquire()
        self._has_stopped.acquire()
        blocked = None if os.name == "nt" else signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _new_thread(self._run, (self._may_stop, self._has_stopped))
            self.is_running = True
        except RuntimeError:  # the system has no thread to spare
            pass
        finally:
            if blocked is not None:
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _run(self, may_stop: _thread.LockType, has_stopped: _thread.LockType) -> None:
        try:
            self.thread_id = threading.get_native_id()
            self._beat()
            while not may_stop.acquire(timeout=self._seconds):
                self._beat()
        finally:
            has_stopped.release()

    def stop(self) -> None:
        """A thread that is in one of torch's calls while Python shuts down aborts the process."""
        if self.is_running:
            self.is_running = False
            self._may_stop.release()
            self._has_stopped.acquire(timeout=_SECONDS_TO_STOP)

    def leave_before_a_fork(self) -> bool:
        """Whether it has. From Python 3.12, a fork warns if the kernel counts a second thread."""
        if sys.version_info < (3, 12) or not self.is_running:
            return False
        self.stop()
        for _ in range(100):
            if os.path.exists(f"/proc/self/task/{self.thread_id}"):
                _sleep(0.0001)
        return True
