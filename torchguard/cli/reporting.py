"""`--report` and `--report-file`: at the start, at a failure, at exit, and when a scheduler ends the process."""

from __future__ import annotations

import atexit
import os
import sys
import threading

from .. import aftermath
from ..explain import notes
from ..hooks.front import front
from ..runtime.endings import uncaught_error
from ..state.flags import RunOptions
from ..state.report import Report
from . import claims, outcome, report_file, termination
from .outcome import FINISHED, RUNNING, TERMINATED, Outcome, Outcomes
from .versions import Versions


class Reporter:
    def __init__(self, report: Report, options: RunOptions) -> None:
        self._report, self._options = report, claims.claim_a_task(options)
        self._process = os.getpid()
        self._is_first = self._process == self._options.first_process
        self._rank = claims.Rank()
        self._outcomes, self._versions = Outcomes(), Versions()
        self._paths: set[str] = set()  # a process may get its rank after it has written, and no file may stay "running"
        self._lock = threading.RLock()  # the exit and a SIGTERM may coincide
        self._has_ended = False

    def start(self) -> None:
        termination.before_sigterm(lambda: self._end(TERMINATED))
        atexit.register(self._at_exit)
        if self._options.report_file:
            aftermath.witnesses.append(self)
            self._outcomes.watch_exits()
            self._versions.watch_for_the_card(then=self._update)
            self._update()

    def saw_uncaught(self, error: BaseException) -> None:
        """At once, since a failed job may hang until it is killed."""
        if error is uncaught_error():
            self._update()

    def saw_unraised(self, error: BaseException) -> None:
        self._outcomes.of_a_kernel = self._outcomes.of_a_kernel or outcome.failed_with(error)
        self._update()

    def saw_sigterm(self) -> None:
        self._outcomes.of_a_signal = TERMINATED

    def _update(self) -> None:
        if os.getpid() == self._process:
            with self._lock:
                if not self._has_ended:
                    self._write(self._outcomes.known() or RUNNING)

    def _at_exit(self) -> None:
        error = uncaught_error() if self._options.report_file else None
        if error is not None and not notes.own_notes(error):  # the program may have replaced our hook
            aftermath.explain(error)
        aftermath.finish()
        self._end(FINISHED)

    def _end(self, unless_known: Outcome) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self._write(self._outcomes.known() or unless_known)
            self._has_ended = True
            if self._options.report and self._is_of_note():  # after the file, because a full pipe would block it
                rank = self._rank.now()
                whose = f"process {self._process}" if rank is None else f"rank {rank}"
                print(f"\ntorchguard report, {whose}\n{self._report}", file=sys.stderr, flush=True)

    def _is_of_note(self) -> bool:
        report = self._report
        return self._is_first or any((report.checks, report.errors, report.fallbacks, report.unchecked))

    def _write(self, state: Outcome) -> None:
        given, task = self._options.report_file, self._options.task
        if not given:
            return
        rank = self._rank.now()
        if rank is None and not self._is_first:
            self._paths.clear()  # it has turned out to be a rank's helper
        if rank is not None or self._is_first or (state is not RUNNING and self._is_of_note()):
            self._paths.add(report_file.path_for(given, task, rank, self._is_first))
        content = {**self._report.as_dict(), "rank": rank, "outcome": state.name, "failure": state.failure}
        if task:
            content["task"] = task  # by which its siblings know to leave it
        for path in self._paths:
            report_file.write(path, given, {**content, "front": front.is_in_use, "versions": self._versions.as_dict()})
