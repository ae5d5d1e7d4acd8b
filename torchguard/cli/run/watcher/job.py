"""The job's processes on this machine, and what they were doing before its first trouble."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time

from ....state.flags import RunOptions
from . import system
from .processes import WatchedProcess
from .status import ProcessStatus

_SECONDS_TO_GO_ON = 10  # a program that advances this long after a death has survived it
_SECONDS_OF_AFTERMATH = 75  # torchrun gives its ranks 30, and may do so twice
_SECONDS_OF_A_STALL = 1
_MOST_DEAD = 32
_TIME_BETWEEN_SLOW_READINGS = 100  # as a multiple of what one takes
_OF_THE_END = "error is_for_a_signal has_exited has_ended trouble_at status is_an_oom_kill memory growth".split()  # noqa: SIM905


class LocalJob:
    def __init__(self, options: RunOptions) -> None:
        self._folder, self._first = options.folder, options.first_process
        self.processes: dict[str, WatchedProcess] = {}  # by the name of its files
        self._statuses: dict[str, ProcessStatus] = {}
        self._before: dict[str, ProcessStatus] | None = None
        self._troubled: set[str] = set()
        self._looked_at = self._trouble_at = self._next_slow_reading = 0.0
        self._oom_counter = system.oom_counter()
        self._oom_kills, self._oom_at = system.oom_kills(self._oom_counter), 0.0
        self._shared_memory = system.shared_memory()
        self._turn = 0

    def first(self) -> WatchedProcess | None:
        return next((each for each in reversed(self.processes.values()) if each.pid == self._first), None)

    def look(self, now: float, first_status: int | None = None) -> list[WatchedProcess]:
        """It returns the processes that have ended since the last look, or whose status has come to light."""
        self._discover(now)
        before = {name: (each.ended_at, each.status) for name, each in self.processes.items()}
        for each in self.processes.values():
            each.look(now)
        self._drop([name for name, each in self.processes.items() if each.has_lost_its_files])
        if (first := self.first()) and first.is_stopped:  # as by Ctrl-Z, which is no stall
            for each in self.processes.values():
                each.moved = min(now, each.moved + now - self._looked_at)
        self._looked_at = now
        self._take_statuses_from_parents(now, first_status)
        self._look_at_the_machine(now)
        statuses = {name: self._status_of(each, now) for name, each in self.processes.items() if each.state}
        troubled = {name for name, each in statuses.items() if each.is_in_trouble}
        if troubled - self._troubled:
            self.note_trouble(now)
        elif self._before is not None and self._has_gone_on(statuses, now):
            self._before = None
        self._statuses, self._troubled = statuses, troubled
        return [each for name, each in self.processes.items() if (each.ended_at, each.status) != before[name]]

    def note_trouble(self, now: float) -> None:
        """What follows is aftermath: timeouts close the collectives, and Ctrl-C unwinds the stacks."""
        if self._before is None:
            self._before, self._trouble_at = self._statuses, now

    def is_in_trouble(self) -> bool:
        return self._before is not None

    def _has_gone_on(self, statuses: dict[str, ProcessStatus], now: float) -> bool:
        pairs = [(old, statuses[name]) for name, old in (self._before or {}).items() if name in statuses]
        healthy = [(old, new) for old, new in pairs if not new.is_in_trouble and new.worker is None]
        has_advanced = any(
            (new.steps - old.steps if new.steps else new.batches - old.batches) > 2 for old, new in healthy
        )
        return has_advanced or now > self._trouble_at + _SECONDS_OF_AFTERMATH

    def statuses(self, as_they_are: bool = False) -> list[ProcessStatus]:
        before = {} if as_they_are else self._before or {}
        gone = [each for name, each in before.items() if name not in self._statuses and each.worker is not None]
        return [*(_merged(before.get(name), each) for name, each in self._statuses.items()), *gone]

    def status_of(self, process: WatchedProcess) -> ProcessStatus | None:
        return next((self._statuses.get(name) for name, each in self.processes.items() if each is process), None)

    def _discover(self, now: float) -> None:
        names: list[str] = []
        with contextlib.suppress(OSError):
            names = [name[:-5] for name in os.listdir(self._folder) if name.endswith(".json")] if self._folder else []
        for name in set(names) - set(self.processes):
            new = WatchedProcess(self._folder or "", name, now)
            self._drop([old for old, each in self.processes.items() if each.pid == new.pid])  # it has called exec
            self.processes[name] = new

    def _take_statuses_from_parents(self, now: float, first_status: int | None) -> None:
        told = {int(pid): status for each in self.processes.values() for pid, status in _children_of(each).items()}
        for each in self.processes.values():
            if each.pid == self._first and first_status is not None:
                each.end(now, first_status)
            elif each.ended_at and each.status is None:
                each.status = told.get(each.pid)

    def _look_at_the_machine(self, now: float) -> None:
        kills, shared = system.oom_kills(self._oom_counter), system.shared_memory()
        if kills != self._oom_kills:
            self._oom_kills, self._oom_at = kills, now
        for each in self.processes.values():
            if each.ended_at in (None, now):  # its death may have freed some
                each.shared_memory = max(shared, self._shared_memory) if shared and self._shared_memory else shared
            if each.ended_at == now and kills is not None:  # a large process takes seconds to die
                each.is_an_oom_kill = now - self._oom_at < _SECONDS_TO_GO_ON
        self._shared_memory = shared
        workers = [each for each in self.processes.values() if each.is_a_worker and not each.ended_at]
        if workers and now >= self._next_slow_reading:
            self._turn, start = self._turn + 1, time.process_time()
            workers[self._turn % len(workers)].read_the_memory()
            self._next_slow_reading = now + (time.process_time() - start) * _TIME_BETWEEN_SLOW_READINGS

    def _status_of(self, process: WatchedProcess, now: float) -> ProcessStatus:
        status = process.status_at(now)
        status.is_first = process.pid == self._first
        others = self.processes.values()
        if process.is_a_worker:
            status.rank = next((each.state.get("rank") for each in others if each.pid == process.state["parent"]), None)
        elif status.rank is None:
            children = (each for each in others if each.state.get("parent") == process.pid)
            has_ranks = any(each.state.get("rank") is not None and each.status != 0 for each in children)
            status.is_a_launcher = has_ranks or process.state["starts_ranks"]
        return status

    def forget_the_past(self, now: float) -> None:
        """So that nothing grows with the epochs, and no verdict is about a failure that the program has survived."""
        dead = {name: each for name, each in self._statuses.items() if each.has_ended and not each.is_first}
        living = [self.processes[name] for name, each in self._statuses.items() if not each.has_ended]
        advanced = max((each.advanced for each in living if each.advanced > each.started), default=0.0)
        ranks = {name: each for name, each in dead.items() if each.is_a_rank}
        starts = {each.state.get("rank"): each.started for each in living}
        if any(starts.get(each.rank, 0) > self.processes[name].started for name, each in ranks.items()):
            self._drop(list(ranks))  # they have been started again
            self._before = None
        is_over = not any(each.state.get("rank") is not None for each in living)
        others = [name for name in dead if name not in ranks]
        troubles = [each.trouble_at or 0 for each in ranks.values() if each.is_in_trouble]
        if is_over and troubles and advanced > max(troubles) + _SECONDS_TO_GO_ON:
            self._drop(list(ranks))
        is_notable = {
            name: dead[name].is_in_trouble or dead[name].has_own_error or dead[name].has_vanished for name in others
        }
        is_old = {name: advanced > (dead[name].trouble_at or 0) + _SECONDS_TO_GO_ON for name in others}
        self._drop([name for name in others if is_old[name] or not is_notable[name]] + others[:-_MOST_DEAD])

    def _drop(self, names: list[str]) -> None:
        for name in names:
            if process := self.processes.pop(name, None):
                process.close()
                process.files.remove()
            self._statuses = {other: each for other, each in self._statuses.items() if other != name}


def _children_of(process: WatchedProcess) -> dict[str, int]:
    return dict(process.state.get("children") or {})


def _merged(before: ProcessStatus | None, last: ProcessStatus) -> ProcessStatus:
    """Where it stood still before the trouble, and how it has ended."""
    if before is None or before.quiet < _SECONDS_OF_A_STALL or last.has_own_error:
        return last
    has_died = (last.has_vanished and last.is_a_rank) or last.has_crashed
    has_advanced = (last.steps, last.batches) != (before.steps, before.batches)
    if has_advanced or (has_died and (last.quiet < before.quiet or not last.is_a_rank)):
        return last
    merged = dataclasses.replace(before, **{name: getattr(last, name) for name in _OF_THE_END})
    if has_died or (last.place and not (before.place and before.is_place_exact and before.activity != "busy")):
        merged.place, merged.is_place_exact = last.place, last.is_place_exact
    if before.collectives is None:
        merged.collectives = last.collectives
    return merged
