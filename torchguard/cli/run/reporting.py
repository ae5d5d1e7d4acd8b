"""`--report` and `--report-file`: at the start, at a failure, at exit, and when a scheduler ends the process."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Callable

import torch

from ... import failures
from ...front import front
from ...messages import notes
from ...runtime import internals, job
from ...runtime.excepthooks import uncaught_error
from ...state.flags import RUN_VARIABLE, RunOptions
from ...state.internal_errors import attempt
from ...state.report import Report
from ...version import __version__
from . import outcome, report_file, tasks, termination
from .outcome import FINISHED, RUNNING, TERMINATED, Outcome, Outcomes


class Reporter:
    def __init__(self, report: Report, options: RunOptions) -> None:
        self._report, self._options = report, claim_a_task(options)
        self._process = os.getpid()
        self._is_first = self._process == self._options.first_process
        self._rank = Rank()
        self._outcomes, self._versions = Outcomes(), Versions()
        self._paths: set[str] = set()  # a process may get its rank after it has written, and no file may stay "running"
        self._lock = threading.RLock()  # the exit and a SIGTERM may coincide
        self._has_ended = False

    def start(self) -> None:
        termination.before_sigterm(lambda: self._end(TERMINATED))
        atexit.register(self._at_exit)
        if self._options.report_file:
            failures.observers.append(self)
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
            failures.explain(error)
        failures.finish()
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
        return self._is_first or any(
            (report.checks, report.errors, report.fallbacks, report.unchecked, report.mistakes)
        )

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


class Versions:
    """What the process runs on."""

    def __init__(self) -> None:
        self._card: str | None = None

    def watch_for_the_card(self, then: Callable[[], None]) -> None:
        """It is asked when the program starts CUDA. We must not start it, and by the end it may be lost."""

        def note() -> None:
            names = (torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count()))
            self._card = ", ".join(dict.fromkeys(names))
            then()

        internals.cuda.when_started(lambda: attempt(note, "naming the card"))

    def as_dict(self) -> dict[str, str | None]:
        toolkit = torch.version.cuda or getattr(torch.version, "hip", None)
        return {"torchguard": __version__, "torch": str(torch.__version__), "cuda": toolkit, "card": self._card}


_OWNER_VARIABLE = "_TORCHGUARD_RANK"


def _command() -> list[str]:
    return list(getattr(sys, "orig_argv", sys.argv))


def claim_a_task(options: RunOptions) -> RunOptions:
    """Where `run` stands outside the launcher, the first process of a task to import torch speaks for that task."""
    if options.report_file and options.task is None and (task := tasks.find_unranked(_command())):
        options = options._replace(task=task, first_process=os.getpid())
        os.environ[RUN_VARIABLE] = options.as_variable()
    return options


def _claim_the_launchers_rank() -> int | None:
    """A rank's own children inherit RANK, and must not overwrite its file."""
    rank = os.environ.get("RANK", "")
    if not rank.isdigit() or tasks.starts_ranks(_command()):  # an agent's RANK is that of its node
        return None
    place = f"{rank} {os.environ.get('LOCAL_RANK', '')}"
    claimed, _, owner = os.environ.get(_OWNER_VARIABLE, "").partition(",")
    if claimed == place and owner != str(os.getpid()):
        return None
    os.environ[_OWNER_VARIABLE] = f"{place},{os.getpid()}"
    return int(rank)


class Rank:
    """The one that this process reports for. It is remembered, since the process group may be gone by the end."""

    def __init__(self) -> None:
        self._last = _claim_the_launchers_rank()

    def now(self) -> int | None:
        if ranks := job.rank_and_size():
            self._last = ranks[0]
        elif job.is_a_helper_process():
            return None
        elif self._last is None:  # the program may have set RANK itself
            self._last = _claim_the_launchers_rank()
        return self._last
