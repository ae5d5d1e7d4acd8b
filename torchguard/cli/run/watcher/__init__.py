"""The process that watches a job from outside. It has no torch, and the job needs nothing from it.

`job` and `processes` read the records, `waits` compares the ranks, and `stalls` and `verdict` find the words.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import shutil
import signal
import sys
import time

from ....messages.amounts import duration
from ....state.flags import RunOptions
from ... import say
from .. import record
from . import reports, system, verdict
from .job import LocalJob
from .processes import WatchedProcess
from .stalls import Stall
from .status import SIGKILL, TO_STOP, ProcessStatus
from .store import OtherMachines
from .verdict import JobEnd, Received

_SECONDS_FOR_STRAGGLERS = 3  # a shell dies of a signal before the launcher below it has ended its ranks
_SECONDS_OF_PROOF = 1  # for which it has to hold, since the records are not all of one moment
_SECONDS_FOR_THE_RECORDS = 2
_SECONDS_BETWEEN_POSTS = 5  # while all is well


class JobWatcher:
    def __init__(self, options: RunOptions, status: int | None = None) -> None:
        self._options, self._status = options, status
        self._job, self._files = LocalJob(options), reports.ReportFiles(options)
        self._others: OtherMachines | None = None
        self._received: Received | None = None
        self._started = self._now = time.time()
        self._next_report = self._next_trade = 0.0
        self._proof: tuple[str | None, float] = None, 0.0
        self._told_proof: str | None = None
        self._has_told_of_the_stall = False
        self._printed: set[int] = set()

    def run(self, messages: int | None) -> None:
        bell = self._open_the_doorbell() if messages is not None else None
        while messages is not None and self._status is None:
            self._look()
            self._speak_if_need_be()
            self._sleep(messages, bell)
        deadline = time.time() + _SECONDS_FOR_STRAGGLERS * (messages is not None and self._status != 0)
        self._look()
        while time.time() < deadline and any(not each.has_ended for each in self._job.statuses() if each.is_a_rank):
            time.sleep(0.05)
            self._look()
        self._conclude()
        if self._options.folder:  # `run` may have been killed
            shutil.rmtree(self._options.folder, ignore_errors=True)

    def _open_the_doorbell(self) -> int | None:
        with contextlib.suppress(OSError):
            if self._options.folder:
                os.mkfifo(path := os.path.join(self._options.folder, record.DOORBELL), 0o600)
                return os.open(path, os.O_RDWR)
        return None

    def _sleep(self, messages: int, bell: int | None) -> None:
        """It looks more often while the job is young, so that even a short one has a few readings of memory."""
        handles = [each.handle for each in self._job.processes.values()]
        newest = max((each.started for each in self._job.processes.values() if not each.is_a_worker), default=self._now)
        seconds = min(1.0, max(0.25, (self._now - newest) / 30))
        ready = select.select([each for each in (messages, bell, *handles) if each is not None], [], [], seconds)[0]
        if bell is not None and bell in ready:
            os.read(bell, 1 << 16)
        if messages in ready:
            lines = os.read(messages, 1 << 16).splitlines() or [f"status {-SIGKILL}".encode()]
            for kind, number in ((line.split()[0], int(line.split()[1])) for line in lines):
                if kind == b"status":
                    self._status = number
                elif number in TO_STOP and not system.ignores(self._options.first_process, number):
                    self._received = Received(number, time.time())
                    if number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                        self._job.note_trouble(time.time())

    def _look(self) -> None:
        self._now = time.time()
        ended = self._job.look(self._now, self._status)
        if self._received and not self._job.is_in_trouble() and self._now > self._received.time + 1:
            self._received = None  # the job has gone on from it
        for process in ended:
            if process is not self._job.first():
                self._report_on(process)
        self._trade(is_urgent=bool(ended) or self._job.is_in_trouble())
        if self._status is None:
            self._job.forget_the_past(self._now)
            self._report_progress()

    def _statuses(self, as_they_are: bool = False) -> list[ProcessStatus]:
        own = self._job.statuses(as_they_are)
        ranks = [each for each in own if each.is_a_rank and each.job is not None]
        if self._others is None or not ranks:
            return own
        known = {each.rank for each in ranks}
        remote = [each for each in self._others.statuses if each.rank not in known]
        for each in remote:
            each.job = ranks[0].job  # each machine may have a name of its own for the store's host
        return [*own, *remote]

    def _trade(self, is_urgent: bool) -> None:
        ranks = [each for each in self._job.processes.values() if each.state.get("store")]
        if not ranks or len(ranks) >= ranks[0].state["size"]:
            return
        address, since = tuple(ranks[-1].state["store"]), min(each.started for each in ranks)
        if self._others is None or (self._others.address, self._others.since) != (address, since):
            if self._others:
                self._others.close()
            self._others = OtherMachines(address, since)
        own = [each for each in self._job.statuses() if each.is_a_rank or (each.rank is not None and _is_of_note(each))]
        quiet = max((each.quiet for each in own if each.is_a_rank), default=0.0)
        is_well = quiet < 1 and not is_urgent
        if is_well:
            self._others.statuses = []
        is_due = self._now >= self._next_trade + _SECONDS_BETWEEN_POSTS * is_well
        if is_due or is_urgent:
            self._others.trade(own, self._now, reads=not is_well)
            self._next_trade = self._now + min(30, max(0.3, quiet / 20))

    def _speak_if_need_be(self) -> None:
        working = verdict.at_work(self._statuses(as_they_are=True))
        proof = None if self._job.is_in_trouble() else Stall(working).proof()
        if proof != self._proof[0]:
            self._proof = proof, self._now
        elif proof and proof != self._told_proof and self._now - self._proof[1] >= _SECONDS_OF_PROOF:
            self._told_proof = proof
            _say(verdict.while_running("this job cannot go on.", working))
        living = [each for each in working if not each.has_ended]
        quiet = min((each.quiet for each in living), default=0.0)
        overdue = quiet - (self._options.stall or math.inf)
        is_ready = all(map(_is_fully_known, living)) or overdue > _SECONDS_FOR_THE_RECORDS
        if overdue < 0:
            self._has_told_of_the_stall = False
        elif is_ready and not self._has_told_of_the_stall:
            self._has_told_of_the_stall = True
            _say(verdict.while_running(f"the job has made no progress for {duration(quiet)}.", working))

    def _report_progress(self) -> None:
        if not self._options.report_file or not self._job.processes or self._now < self._next_report:
            return
        self._next_report = self._now + min(10, max(1, (self._now - self._started) / 60))
        first = self._job.first()
        for process in self._job.processes.values():
            self._files.borrow_from(process.state)
            if process is not first and process.state.get("rank") is not None and not process.ended_at:
                self._report_on(process)
        status = self._job.status_of(first) if first else None
        facts = {**_so_far(first, status), "progress": reports.progress_of(self._job.statuses(True), self._now)}
        self._files.write_for_the_job(first.state if first else {}, facts)

    def _report_on(self, process: WatchedProcess) -> None:
        status = self._job.status_of(process)
        if status is None:
            return
        facts = _so_far(process, status)
        if status.has_ended:
            facts = reports.ending_of(status, process.state, verdict.outcome_of(status, self._received))
        self._files.write_for_a_process(process.state, {**facts, "progress": reports.progress_of([status], self._now)})
        if status.has_ended:
            self._print_its_report(process)

    def _print_its_report(self, process: WatchedProcess) -> None:
        """If it has died before it could."""
        if process.state.get("report_text") and process.pid not in self._printed:
            self._printed.add(process.pid)
            _say(process.state["report_text"])

    def _conclude(self) -> None:
        statuses, own = self._statuses(), self._job.first()
        unrecorded = ProcessStatus(is_first=True, is_a_launcher=True, has_ended=True, trouble_at=self._now)
        first = next((each for each in statuses if each.is_first), unrecorded)
        first.status = self._status
        end = JobEnd(first, statuses, self._received)
        words = end.verdict()
        states = {each.pid: each.state for each in self._job.processes.values()}
        for state in states.values():
            self._files.borrow_from(state)
        facts = {"verdict": words, "progress": reports.progress_of(statuses, self._now)}
        self._files.write_for_the_job(
            own.state if own else {}, {**reports.ending_of_the_job(end, statuses, states), **facts}
        )
        if own:
            self._print_its_report(own)
        if words:
            _say(words)


def _so_far(process: WatchedProcess | None, status: ProcessStatus | None) -> dict[str, object]:
    """A failed process may hang until it is killed."""
    if process is None or status is None or not process.state.get("failure"):
        return {}
    return reports.ending_of(status, process.state, "failed")


def _is_of_note(worker: ProcessStatus) -> bool:
    return bool(worker.is_loading or worker.lost or worker.is_in_trouble)


def _is_fully_known(process: ProcessStatus) -> bool:
    return bool(process.place) and (process.job is None or process.collectives is not None or process.activity == "GIL")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have gone
        say(text, sys.stderr)
