"""Whether a call in C holds a process's GIL.

faulthandler then has to read the stacks without it, which crashes a process whose Python code is running. A silent
thread of ours is no proof: it may be short of a core, stopped, or losing the GIL to a hundred others.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from . import system

_SHORTEST_INTERVAL = 0.3  # seconds
_FEWEST_REQUESTS = 20  # a thread that waits for the GIL wakes every 5 ms to ask for it
_IDLE = 0.1  # of a core


class ThreadActivity(NamedTuple):
    time: float
    requests: int  # how often our thread has gone to sleep
    mains_sleeps: int
    mains_cpu: float
    others_cpu: float


def _sleeps_of(process: int, thread: int) -> int:
    found = re.search(r"^voluntary_ctxt_switches:\s+(\d+)", system.read(f"/proc/{process}/task/{thread}/status"), re.M)
    return int(found[1]) if found else 0


def _is_another_thread_running(process: int, ours: int) -> bool:
    with contextlib.suppress(OSError):
        others = set(map(int, os.listdir(f"/proc/{process}/task"))) - {process, ours}
        return any(stat.state == "R" for thread in others if (stat := system.stat_of(process, thread)))
    return True


class GilEvidence:
    """For one silence of our thread."""

    def __init__(self) -> None:
        self.is_held = False
        self._last: ThreadActivity | None = None

    def gather(self, process: int, ours: int, now: float) -> None:
        whole, main = system.stat_of(process), system.stat_of(process, process)
        if not whole or not main or (self._last and now - self._last.time < _SHORTEST_INTERVAL):
            return
        sleeps = _sleeps_of(process, ours), _sleeps_of(process, process)
        new = ThreadActivity(now, *sleeps, main.cpu_seconds, whole.cpu_seconds - main.cpu_seconds)
        old, self._last = self._last or new, new
        idle = _IDLE * (new.time - old.time)
        has_main_kept_it = new.mains_sleeps == old.mains_sleeps  # Python code would have had to hand it over
        is_main_idle = new.mains_cpu - old.mains_cpu < idle and main.state != "R"
        self.is_held = (
            new.requests - old.requests >= _FEWEST_REQUESTS
            and (has_main_kept_it or is_main_idle)
            and new.others_cpu - old.others_cpu < idle
            and not _is_another_thread_running(process, ours)
        )
