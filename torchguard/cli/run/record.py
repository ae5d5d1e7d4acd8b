"""What each guarded process leaves for the watcher, in a private folder: counters, a state and stack dumps.

The counters are a mapped file, so they are cheap to write, need no GIL to read, and outlive a kill.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import socket
import zlib
from typing import Any, NamedTuple, Sequence

BEAT = 0  # goes up while the process's own thread of ours can get the GIL
STEPS = 1
BATCHES = 2  # received, or in a worker begun
COLLECTIVES = 3  # goes up whenever some have been issued
LOADING = 4  # how many indices the batch that is being loaded has; -1 if they are not known
SAMPLE = 5  # 1 while INDEX is the one that is being loaded
LATEST_LOOP = 6  # where its counters start
LOOPS = 7
MOST_LOOPS = 8
MOST_INDICES = 16


class Loop(NamedTuple):
    """The latest pass of a loop over a DataLoader."""

    site: int  # a hash of its stack, which is the same on every rank
    number: int
    batches: int
    has_run_out: int
    previous_length: int  # -1 unless the pass before ran out


INDEX = LOOPS + MOST_LOOPS * len(Loop._fields)  # of the sample
INDICES = INDEX + 1
COUNTERS = INDICES + MOST_INDICES

REQUEST = 9  # above SIGRTMIN: the signal by which the watcher asks for the stacks
DOORBELL = "doorbell"  # a pipe, by which a process wakes the watcher

# Taken now, because our thread must not call the mocks of a program's tests.
_open, _write, _close, _replace = os.open, os.write, os.close, os.replace
_to_json = json.JSONEncoder(default=repr).encode  # a dataset's keys may be of any type


def blank_counters() -> memoryview:
    return memoryview(bytearray(8 * COUNTERS)).cast("q")


def position_of(counters: memoryview) -> int:
    """It changes with any progress."""
    return zlib.crc32(counters[STEPS:])


def loop_at(counters: Sequence[int], start: int) -> Loop:
    return Loop(*counters[start : start + len(Loop._fields)])


def this_machine() -> str:
    """Process ids mean nothing in another container, or on another host that sees the same folder."""
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        namespace = ""
    return str(zlib.crc32(os.fsencode(socket.gethostname() + namespace)))


class RecordFiles:
    def __init__(self, folder: str, name: str) -> None:
        self._doorbell = os.path.join(folder, DOORBELL)
        self.counters, self.state, self.stacks = (os.path.join(folder, name + end) for end in (".bin", ".json", ".txt"))

    def map_new_counters(self) -> memoryview:
        with open(self.counters, "x+b", buffering=0, opener=private) as file:
            file.write(blank_counters())  # a hole would raise SIGBUS once the disk is full
            return memoryview(mmap.mmap(file.fileno(), 8 * COUNTERS)).cast("q")

    def write_state(self, state: dict[str, Any], is_urgent: bool) -> None:
        text = _to_json(state).encode()
        with contextlib.suppress(OSError):
            if _write_to(f"{self.state}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, text):
                _replace(f"{self.state}.new", self.state)
            if is_urgent and os.name != "nt":
                _write_to(self._doorbell, os.O_RDWR | os.O_NONBLOCK, b".")  # as a reader too, or it might be SIGPIPE

    def remove(self) -> None:
        for path in (self.state, self.counters, self.stacks):
            with contextlib.suppress(OSError):
                os.remove(path)


def _write_to(path: str, flags: int, data: bytes) -> bool:
    descriptor = _open(path, flags, 0o600)
    try:
        return _write(descriptor, data) == len(data)
    finally:
        _close(descriptor)


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
