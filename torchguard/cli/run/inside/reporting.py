"""`--report` and `--report-file`. The watcher adds the progress, and finishes both once the process is gone."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any, Callable

import torch

from .... import failures
from ....front import front
from ....messages import notes
from ....runtime import internals
from ....runtime.excepthooks import uncaught_error
from ....state.flags import RUN_VARIABLE, RunOptions
from ....state.internal_errors import attempt, unless_it_fails
from ....state.report import Report
from ....version import __version__
from .. import report_file, tasks
from . import ending
from .monitor import Monitor
from .ranks import own_command


class Reporter(failures.Observer):
    def __init__(self, report: Report, options: RunOptions, monitor: Monitor) -> None:
        self._report, self._options, self._monitor = report, claim_a_task(options), monitor
        self._process = os.getpid()
        self._is_first = self._process == self._options.first_process
        self._versions = Versions()
        self._rank = monitor.rank.now()
        self._paths: set[str] = set()  # a process may get its rank after it has written, and no file may stay "running"
        self._has_printed = False

    def start(self) -> None:
        atexit.register(self._at_exit)
        failures.observers.append(self)
        if self._options.report_file:
            self._versions.watch_for_the_card(then=self._update)
        self._update()
        self._monitor.at_each_look = self._refresh

    def saw_uncaught(self, error: BaseException) -> None:
        """At once, since a failed job may hang until it is killed."""
        if error is uncaught_error():
            self._update()

    def saw_unraised(self, error: BaseException) -> None:
        self._update()

    def _refresh(self) -> None:
        self._rank = self._monitor.published_rank()
        unless_it_fails(self._publish)  # the program's threads may be changing the counts

    def _at_exit(self) -> None:
        if os.getpid() != self._process:
            return
        error = uncaught_error() if self._options.report_file else None
        if error is not None and not notes.own_notes(error):  # the program may have replaced our hook
            failures.explain(error)
        failures.finish()
        self._update(is_exiting=True)
        if text := self._text():  # after the file, because a full pipe would block it
            self._has_printed = True
            self._publish()
            print(text, file=sys.stderr, flush=True)

    def _update(self, is_exiting: bool = False) -> None:
        if os.getpid() != self._process:
            return
        self._rank = self._monitor.rank.now()
        self._publish()
        given, known = self._options.report_file, self._monitor.ending
        error = known.error()
        is_for_a_signal = known.is_for_a_signal(error)
        failure = known.of_a_kernel if error is None or is_for_a_signal else ending.in_full(error)
        last = "finished" if is_exiting and not self._monitor.is_watched() else "running"
        outcome = "failed" if failure else "terminated" if is_for_a_signal else last
        if given and (self._rank is not None or self._is_first or is_exiting or failure):
            for path in self._paths_now():
                report_file.write(path, given, {**self._content(), "outcome": outcome, "failure": failure})

    def _publish(self) -> None:
        has_a_file = self._options.report_file is not None
        file = {"paths": self._paths_now(), "content": self._content()} if has_a_file else None
        self._monitor.publish(report_file=file, report_text=None if self._has_printed else self._text())

    def _is_of_note(self) -> bool:
        report = self._report
        return self._is_first or any(
            (report.checks, report.errors, report.fallbacks, report.unchecked, report.mistakes)
        )

    def _text(self) -> str | None:
        whose = f"process {self._process}" if self._rank is None else f"rank {self._rank}"
        return f"\ntorchguard report, {whose}\n{self._report}" if self._options.report and self._is_of_note() else None

    def _paths_now(self) -> list[str]:
        if self._rank is None and not self._is_first:
            self._paths = set()  # it has turned out to be a rank's helper
        if self._options.report_file and (self._rank is not None or self._is_of_note()):
            path = report_file.path_for(self._options.report_file, self._options.task, self._rank, self._is_first)
            self._paths = self._paths | {path}
        return sorted(self._paths)

    def _content(self) -> dict[str, Any]:
        content = report_file.content_for(self._report, self._rank, self._options.task)
        return {**content, "front": front.is_in_use, "versions": self._versions.as_dict()}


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


def claim_a_task(options: RunOptions) -> RunOptions:
    """Where `run` stands outside the launcher, the first process of a task to import torch speaks for that task."""
    if options.report_file and options.task is None and (task := tasks.find_unranked(own_command())):
        options = options._replace(task=task, first_process=os.getpid())
        os.environ[RUN_VARIABLE] = options.as_variable()
    return options
