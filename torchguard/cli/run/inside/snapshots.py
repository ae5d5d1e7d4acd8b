"""What a process that has stopped moving is doing: its stack, the batch that it awaits, and its collectives."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any, Iterable, Iterator

from ....runtime import internals, stack
from ....runtime.device import captures

_KEPT_FOR_A_GROUP = 6
_FIRST_ALLOWANCE = 0.25  # seconds for reading the Flight Recorder, which holds the GIL for some 40 ms
_SHARE_OF_TIME = 0.001  # that is added to it
_MORE_OBJECTS = 1_000_000
_raised: list[int] = []  # the collector's first threshold, while ours stands in for it
_clock = time.monotonic


def frames_of(steps: Iterable[tuple[FrameType, int]]) -> list[tuple[str, int, str]]:
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in steps]


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """The program's finalizers must not run on our thread. `gc.enable()` could undo the program's own `disable()`."""
    if 0 < (first := gc.get_threshold()[0]) < _MORE_OBJECTS and not _raised:
        _raised.append(first)
        gc.set_threshold(first + _MORE_OBJECTS)
    try:
        yield
    finally:
        allow_collections()


def allow_collections() -> None:
    with contextlib.suppress(IndexError):
        if gc.get_threshold()[0] == (first := _raised.pop()) + _MORE_OBJECTS:
            gc.set_threshold(first)


def main_thread() -> dict[str, Any]:
    """It must not let go of the GIL, or the frames that it holds would keep their variables alive."""
    main, innermost = threading.main_thread().ident or 0, sys._current_frames()
    del innermost[threading.get_ident()]  # it would hold itself
    stacks = {thread: list(traceback.walk_stack(frame)) for thread, frame in innermost.items()}
    awaited = (
        internals.loaders.batch_awaited_in([frame for frame, _ in stacks[thread]], is_main=thread == main)
        for thread in sorted(stacks, key=lambda thread: thread != main)
    )
    return {"frames": frames_of(stacks.get(main, ())), "awaits": next(filter(None, awaited), None)}


def is_blocked_in_a_collective(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0) if thread.ident != threading.get_ident() else None
    name = str(frame.f_globals.get("__name__")) if frame else ""
    return name.startswith(("torch.distributed", "torch.autograd", "torch.nn.parallel"))


class CollectiveLog:
    """Reads the Flight Recorder, for the groups that exist since the latest `init_process_group`."""

    def __init__(self, size: int) -> None:
        self._size, self._since = size, time.time_ns()
        self._backends: set[str] = set()
        self._members: dict[str, list[int]] = {}  # they are remembered, since the groups may be gone by the end
        self._allowance, self._allowed_at = _FIRST_ALLOWANCE, _clock()

    def note_the_groups(self) -> None:
        self._backends |= internals.collectives.backends()
        self._members.update(internals.collectives.members_by_name())

    def counts(self) -> tuple[list[int], list[int]]:
        self._backends |= internals.collectives.backends()
        with no_collections():
            return internals.collectives.counts(self._backends)

    def can_afford_a_reading(self) -> bool:
        """NCCL's recorder asks CUDA about its events, which would spoil a capture."""
        self._allowance = min(_FIRST_ALLOWANCE, self._allowance + (_clock() - self._allowed_at) * _SHARE_OF_TIME)
        self._allowed_at = _clock()
        return self._allowance > 0 and not captures.underway

    def read(self, has_just_failed: bool = False) -> dict[str, Any] | None:
        """For each group, its members, the number of its last collective, and a few up to the oldest unfinished one."""
        start = _clock()
        self.note_the_groups()
        with no_collections():
            entries = internals.collectives.recorded(self._backends)
            groups = None if entries is None else self._by_group(entries, has_just_failed)
            del entries
        self._allowance -= _clock() - start
        return groups

    def _by_group(self, entries: list[dict[str, Any]], has_just_failed: bool) -> dict[str, Any]:
        entries = sorted((each for each in entries if each["time_created_ns"] >= self._since), key=_time_of)
        if has_just_failed and entries and all(map(_is_done, entries)):
            entries[-1].update(retired=False, state="failed")  # a timeout retires it like any other
        by_group: dict[str, list[dict[str, Any]]] = {}
        for entry in entries:
            name = entry["process_group"][0]
            key = f"{name} {entry['profiling_name'].partition(':')[0]}"  # each backend of a group counts for itself
            if by_group.get(key) and by_group[key][-1]["collective_seq_id"] > entry["collective_seq_id"]:
                del by_group[key]  # an earlier group had this name
            by_group.setdefault(key, []).append(entry)
        groups = {}
        for key, own in by_group.items():
            end = next((at for at, entry in enumerate(own) if not _is_done(entry)), len(own) - 1) + 1
            members = self._members.get(own[0]["process_group"][0])
            groups[key] = {
                "members": "all" if members and len(members) == self._size else members,
                "last": own[-1]["collective_seq_id"],
                "calls": [_call_of(entry) for entry in own[max(0, end - _KEPT_FOR_A_GROUP) : end]],
            }
        return groups


def _time_of(entry: dict[str, Any]) -> int:
    return int(entry["time_created_ns"])


def _is_done(entry: dict[str, Any]) -> bool:
    """gloo calls a finished one "scheduled" before torch 2.16, and NCCL retires one only some time after its end."""
    return bool(entry["retired"]) or entry["state"] == "completed"


def _call_of(entry: dict[str, Any]) -> dict[str, Any]:
    frames = [(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())]
    return {
        "number": entry["collective_seq_id"],
        "op": entry["profiling_name"].partition(":")[2],
        "inputs": entry["input_sizes"],
        "outputs": entry["output_sizes"],
        "dtype": next(iter(entry.get("input_dtypes", ())), None),
        "is_open": not _is_done(entry),
        "frames": [frame for frame in frames if not stack.is_own(frame[0])],
    }
