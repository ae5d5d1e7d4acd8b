"""One guarded process, seen from outside."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import select
import signal
from typing import Any

from .. import record, tasks
from ..record import BATCHES, BEAT, INDEX, INDICES, LOADING, SAMPLE, STEPS, Loop, RecordFiles
from . import places, system
from .gil import GilEvidence
from .places import Frames, Location
from .status import ProcessStatus

_SECONDS_WITHOUT_A_BEAT = 1  # after which the GIL may be held
_SECONDS_TO_ABORT = 5
_MOST_READINGS = 32  # of memory
_MOST_OF_A_DUMP = 1 << 18  # bytes


class MemoryHistory:
    """It thins itself out, and so stays small over any number of steps."""

    def __init__(self) -> None:
        self.latest: int | None = None
        self._readings: list[tuple[int, int]] = []
        self._least_distance = 1

    def add(self, step: int, size: int | None) -> None:
        if size is None:
            return
        self.latest = size
        if self._readings and step < self._readings[-1][0]:  # it has gone from counting batches to counting steps
            self._readings, self._least_distance = [], 1
        if step >= (self._readings[-1][0] + self._least_distance if self._readings else 1):
            self._readings.append((step, size))
        if len(self._readings) > _MOST_READINGS:
            self._readings = self._readings[::2]
            self._least_distance = (self._readings[-1][0] - self._readings[0][0]) // len(self._readings)

    def growth(self) -> float | None:
        """The median slope, which one jump at the start or at the end does not move."""
        gap = max(1, len(self._readings) // 4)
        pairs = zip(self._readings, self._readings[gap:])
        slopes = sorted((size - old_size) / (step - old_step) for (old_step, old_size), (step, size) in pairs)
        return slopes[(len(slopes) - 1) // 2] if len(slopes) >= 2 else None


class WatchedProcess:
    def __init__(self, folder: str, name: str, now: float) -> None:
        self.files, self.pid = RecordFiles(folder, name), int(name.partition("-")[0])
        self.handle = system.handle_for(self.pid)
        self.state: dict[str, Any] = {}
        self.started = self.moved = self.advanced = self._beat_at = now  # to advance is to make a step or a batch
        self.ended_at: float | None = None
        self.status: int | None = None
        self.is_an_oom_kill: bool | None = None
        self.shared_memory: tuple[int, int] | None = None
        self.memory = MemoryHistory()
        self._counters = record.blank_counters()
        self._stat = system.stat_of(self.pid)
        self._cpu: collections.deque[tuple[float, float]] = collections.deque(maxlen=4)
        self._pauses: collections.deque[float] = collections.deque(maxlen=5)
        self._version: object = None
        self._error_at: float | None = None
        self._gil = GilEvidence()
        self.has_lost_its_files = False
        self._dump, self._dump_size, self._dump_at = places.Dump(()), 0, now
        self._places: dict[str, Location | None] = {}

    @property
    def is_a_worker(self) -> bool:
        return self.state.get("worker") is not None

    @property
    def is_stopped(self) -> bool:
        return self.ended_at is None and self._stat is not None and self._stat.state in "Tt"

    def look(self, now: float) -> None:
        if self.ended_at is None:
            self._look_at_its_life(now)  # first, so that the files of a dead process are read in their last state
            self._read_the_state(now)
            self._read_the_counters(now)
            self._read_the_dump(now)
            self.has_lost_its_files = not (os.path.exists(self.files.state) and os.path.exists(self.files.counters))
        if self.ended_at is None:
            self._look_at_the_gil(now)
            if not self.is_a_worker or self.memory.latest is None:
                self.read_the_memory()
        elif self.status is None and self._dump.crash:
            self.status = -self._dump.crash

    def read_the_memory(self) -> None:
        size = system.private_memory(self.pid) if self.is_a_worker else system.own_memory(self.pid)
        self.memory.add(self._counters[STEPS] or self._counters[BATCHES], size)

    def _look_at_its_life(self, now: float) -> None:
        stat = system.stat_of(self.pid)
        if stat and self._stat and stat.start != self._stat.start:  # another process has its number
            stat = None
        if self.handle is not None:
            has_ended = bool(select.select([self.handle], [], [], 0)[0])
            stat = system.stat_of(self.pid) if has_ended and stat and stat.status is None else stat
        else:
            has_ended = stat.state == "Z" if stat else self._stat is not None or not tasks.may_be_running(self.pid)
        if has_ended:
            status = stat.status if stat else None
            self.end(now, system.status_after_reaping(self.handle) if status is None and self.handle else status)
        elif stat:
            self._stat = stat
            self._cpu.append((now, stat.cpu_seconds))

    def end(self, now: float, status: int | None) -> None:
        self.ended_at, self.status = self.ended_at or now, status
        self.close()

    def close(self) -> None:
        if self.handle is not None:
            os.close(self.handle)
        self.handle = None

    def _read_the_state(self, now: float) -> None:
        with contextlib.suppress(OSError, ValueError), open(self.files.state, "rb") as file:
            text = file.read()
            if text != self._version:
                self.state, self._version, self._places = json.loads(text), text, {}
        if self._error_at is None and (self.state.get("error") or self.state.get("is_for_a_signal")):
            self._error_at = now

    def _read_the_counters(self, now: float) -> None:
        old, new = self._counters, record.blank_counters()
        with contextlib.suppress(OSError), open(self.files.counters, "rb", buffering=0) as file:
            file.readinto(new)
            if new[STEPS:] != old[STEPS:]:
                self.moved = now
            if (new[STEPS], new[BATCHES]) != (old[STEPS], old[BATCHES]):
                self._pauses.append(now - self.advanced)
                self.advanced = now
            if new[BEAT] != old[BEAT] or self.is_stopped:
                self._beat_at, self._gil = now, GilEvidence()
            self._counters = new

    def _read_the_dump(self, now: float) -> None:
        with contextlib.suppress(OSError):
            if (size := os.path.getsize(self.files.stacks)) > self._dump_size:
                with open(self.files.stacks, "rb") as file:
                    file.seek(max(self._dump_size, size - _MOST_OF_A_DUMP))
                    text = file.read().decode("ascii", "replace")
                self._dump, self._dump_at = places.parse_dump(text), now
                if not self._dump.crash:  # that one is the last, and may not be whole yet
                    self._dump_size = size

    def _look_at_the_gil(self, now: float) -> None:
        thread, silence = self.state.get("thread"), now - self._beat_at
        if (
            not thread
            or silence < _SECONDS_WITHOUT_A_BEAT
            or not system.has_open(self.pid, self.state["dumps"], self.files.stacks)
        ):
            return
        if self._dump.crash:
            if self._dump.crash == signal.SIGABRT and silence > _SECONDS_TO_ABORT:
                system.signal_a_thread(self.pid, self.pid, signal.SIGABRT)  # our own listener is holding it up
        elif not self._gil.is_held:
            self._gil.gather(self.pid, thread, now)
            if self._gil.is_held:
                system.signal_a_thread(self.pid, thread, signal.SIGRTMIN + record.REQUEST)

    def _place(self, frames: Frames) -> Location | None:
        key = ascii(frames)
        if key not in self._places:
            self._places[key] = places.place_of(frames, self.state["plumbing"], self.started)
        return self._places[key]

    def _placed(self, fact: dict[str, Any] | None) -> dict[str, Any] | None:
        """An error or a collective, with words in place of its frames."""
        if not fact:
            return None
        return {
            **fact,
            "frames": None,
            "place": self._place(fact["frames"]),
            "during": self._placed(fact.get("during")),
        }

    def _activity(self) -> str | None:
        if self.ended_at or self._dump.crash or not self._cpu:
            return None
        if self.is_stopped or self._gil.is_held:
            return "GIL" if self._gil.is_held else "stopped"
        (start, used_before), (end, used) = self._cpu[0], self._cpu[-1]
        share = (used - used_before) / (end - start) if end - start > 0.3 else 0.1
        return "idle" if share < 0.05 else "busy" if share > 0.2 else None

    def _whereabouts(self, is_current: bool) -> tuple[Frames, bool]:
        """A stack, and whether it is certain to be the present one, or the last."""
        if error := self.state.get("error"):
            return error["frames"], True
        if self._dump.frames and (self._dump.crash or self._dump_at > self._beat_at):
            return self._dump.frames, True
        doing = self.state.get("doing", {})
        is_of_the_setup = not doing.get("has_begun") and (self._counters[STEPS] or self._counters[BATCHES])
        frames = () if self.state.get("has_exited") or is_of_the_setup else doing.get("frames", ())
        return frames, is_current and not self.ended_at and not self._gil.is_held

    def status_at(self, now: float) -> ProcessStatus:
        state, counters = self.state, self._counters
        is_current = state.get("doing", {}).get("position") == record.position_of(counters)
        doing = state["doing"] if is_current else {}
        frames, is_exact = self._whereabouts(is_current and now - self._beat_at < _SECONDS_WITHOUT_A_BEAT)
        starts = range(record.LOOPS, INDEX, len(Loop._fields))
        loops = [
            record.loop_at(counters, at) for at in sorted(starts, key=lambda at: at != counters[record.LATEST_LOOP])
        ]
        groups = None if self._gil.is_held else state.get("collectives")
        return ProcessStatus(
            pid=self.pid,
            parent=state.get("parent"),
            rank=state.get("rank"),
            worker=state.get("worker"),
            job=state.get("job"),
            size=state.get("size"),
            steps=counters[STEPS],
            batches=counters[BATCHES],
            loops=[loop for loop in loops if loop.number],
            has_ever_moved=any(counters[STEPS:]),
            quiet=now - self.moved,
            usual_pause=sorted(self._pauses)[len(self._pauses) // 2] if len(self._pauses) > 2 else 0.0,
            activity=self._activity(),
            place=self._place(frames),
            is_place_exact=is_exact,
            is_loading=bool(counters[LOADING]),
            sample=counters[INDEX] if counters[SAMPLE] else None,
            indices=counters[INDICES : INDICES + max(0, counters[LOADING])].tolist(),
            index_count=max(0, counters[LOADING]),
            awaits=doing.get("awaits"),
            lost=state.get("lost"),
            collectives=self._placed_calls(groups) if isinstance(groups, dict) else None,
            handling=self._placed(doing.get("handling")),
            error=self._placed(state.get("error")),
            is_for_a_signal=bool(state.get("is_for_a_signal")),
            has_exited=bool(state.get("has_exited")),
            has_ended=self.ended_at is not None,
            trouble_at=self._error_at or self.ended_at,
            status=self.status,
            is_an_oom_kill=self.is_an_oom_kill,
            memory=self.memory.latest,
            growth=self.memory.growth(),
            shared_memory=self.shared_memory,
        )

    def _placed_calls(self, groups: dict[str, Any]) -> dict[str, Any]:
        return {key: {**group, "calls": list(map(self._placed, group["calls"]))} for key, group in groups.items()}
