"""The watcher's part of `--report` and `--report-file`: the progress, the outcome and the verdict."""

from __future__ import annotations

import datetime
from typing import Any, Sequence

from ....state.flags import RunOptions
from ....state.report import Report
from .. import report_file
from . import verdict, wording
from .status import ProcessStatus
from .system import signal_name
from .verdict import JobEnd


def progress_of(processes: Sequence[ProcessStatus], now: float) -> dict[str, Any]:
    def entry(each: ProcessStatus) -> dict[str, Any]:
        return {
            "name": each.name,
            "steps": each.steps,
            "batches": each.batches,
            "seconds_without_progress": round(each.quiet),
            "memory": each.memory,
            "memory_growth": None if each.growth is None else round(each.growth),
        }

    own = sorted((each for each in processes if not each.is_remote), key=lambda each: (each.rank or 0, each.pid))
    time = datetime.datetime.fromtimestamp(now, datetime.timezone.utc).isoformat(timespec="seconds")
    return {"time": time, "processes": list(map(entry, own))}


def failure_of(process: ProcessStatus, state: dict[str, Any]) -> dict[str, Any]:
    """`state` is its record's, which a process on another machine has not here."""
    if state.get("failure"):
        return dict(state["failure"])
    if process.error and not process.is_for_a_signal:
        kind, _, message = process.error["text"].partition(": ")
    elif process.status is not None and process.status > 0:
        kind, message = "SystemExit", state.get("complaint") or str(process.status)
    else:
        kind = signal_name(process.signal) if process.signal else "unknown"
        message = f"{process.name} {verdict.about_a_cause(process)}"
    return {"type": kind, "message": message, "note": None, "samples": wording.samples_of(process)}


def ending_of(process: ProcessStatus, state: dict[str, Any], outcome: str) -> dict[str, Any]:
    """A kernel that failed with nothing waiting for it is a failure, even if the status is 0."""
    outcome = "failed" if state.get("failure") and not process.has_anothers_error else outcome
    failure = failure_of(process, state) if outcome == "failed" else None
    return {"outcome": outcome, "failure": failure, "exit_status": process.status}


def ending_of_the_job(end: JobEnd, processes: Sequence[ProcessStatus], states: dict[int, Any]) -> dict[str, Any]:
    def state_of(process: ProcessStatus) -> dict[str, Any]:
        return {} if process.is_remote else dict(states.get(process.pid, {}))

    ending = ending_of(end.first, state_of(end.first), end.outcome)
    others = [each for each in processes if each.error and not each.is_for_a_signal and not each.is_first]
    first_failed = end.causes or sorted(others, key=lambda each: each.trouble_at or 0)
    if ending["failure"] and first_failed:
        failure = failure_of(first_failed[0], state_of(first_failed[0]))
        is_a_follower = end.first.is_a_rank and end.causes and end.causes[0] is not end.first  # as under Lightning
        if is_a_follower or (verdict.only_relays_a_failure(end.first) and not end.first.is_a_rank):
            ending["failure"] = {**failure, "rank": first_failed[0].rank}
        elif end.first.has_anothers_error:
            ending["failure"]["samples"] = ending["failure"]["samples"] or failure["samples"]
    return ending


class ReportFiles:
    def __init__(self, options: RunOptions) -> None:
        self._given, self._task = options.report_file, options.task
        self._borrowed: dict[str, Any] = {}  # from any process, for a first one that never imports torch

    def write_for_a_process(self, state: dict[str, Any], facts: dict[str, Any]) -> None:
        self.borrow_from(state)
        if file := state.get("report_file"):
            self._write(file["paths"], {**file["content"], **facts})

    def write_for_the_job(self, state: dict[str, Any], facts: dict[str, Any]) -> None:
        """`state` is the first process's. There is no file if nothing has imported torch."""
        if state.get("report_file"):
            self.write_for_a_process(state, facts)
        elif self._given:
            path = report_file.path_for(self._given, self._task, None, is_first=True)
            own = report_file.read(path) or {}  # the process writes it too, even where it can keep no record
            if own.get("outcome") in ("failed", "terminated") and facts.get("outcome") in (
                None,
                "finished",
                own["outcome"],
            ):
                facts = {**facts, "outcome": own["outcome"], "failure": own["failure"]}
            if own or self._borrowed:
                blank = {**report_file.content_for(Report(), None, self._task), **self._borrowed}
                self._write([path], {**blank, **own, **facts})

    def borrow_from(self, state: dict[str, Any]) -> None:
        if file := state.get("report_file"):
            self._borrowed = {key: file["content"][key] for key in ("front", "versions")}

    def _write(self, paths: Sequence[str], content: dict[str, Any]) -> None:
        for path in paths:
            report_file.write(path, self._given or path, content, may_complain=content["outcome"] != "running")
