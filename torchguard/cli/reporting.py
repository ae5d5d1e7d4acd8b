"""`--report` and `--report-file`: at exit, or when a scheduler ends the process."""

from __future__ import annotations

import atexit
import json
import os
import sys
import tempfile
import threading

from ..state.flags import RunOptions
from ..state.report import Report
from . import termination


def problem_with(path: str) -> str | None:
    """Why no report could be written there."""
    if os.path.isdir(path):
        return "it is a folder"
    try:
        with tempfile.TemporaryFile(dir=os.path.dirname(path)):
            return None
    except OSError as error:
        return error.strerror


def report_at_the_end(report: Report, options: RunOptions) -> None:
    process, once = os.getpid(), threading.Lock()

    def deliver() -> None:
        if os.getpid() == process:
            with once:  # the exit and a SIGTERM may coincide
                _deliver(report, options)

    termination.before_sigterm(deliver)
    atexit.register(deliver)


def _deliver(report: Report, options: RunOptions) -> None:
    counts, is_first = report.as_dict(), os.getpid() == options.first_process
    is_of_note = is_first or any(counts[name] for name in ("checks", "errors", "fallbacks", "unchecked"))
    rank = _rank()
    if options.report_file and (is_of_note or rank is not None):
        label = f".rank{rank}" if rank is not None else "" if is_first else f".process{os.getpid()}"
        stem, extension = os.path.splitext(options.report_file)
        _write(f"{stem}{label}{extension}", {**counts, "rank": rank})
    if options.report and is_of_note:  # after the file, because a full pipe would block it
        whose = f"process {os.getpid()}" if rank is None else f"rank {rank}"
        print(f"\ntorchguard report, {whose}\n{report}", file=sys.stderr, flush=True)


def _rank() -> int | None:
    from ..runtime import job

    if ranks := job.rank_and_size():
        return ranks[0]
    is_a_worker = job.is_a_helper_process()  # it inherits RANK, and must not overwrite that rank's file
    return int(os.environ["RANK"]) if os.environ.get("RANK", "").isdigit() and not is_a_worker else None


def _write(path: str, content: dict[str, object]) -> None:
    partial = f"{path}.{os.getpid()}.partial"
    try:
        with open(partial, "w", encoding="utf-8") as file:
            json.dump(content, file, indent=2)
        os.replace(partial, path)
    except OSError as error:
        print(f"torchguard: cannot write the report to {path}: {error.strerror}", file=sys.stderr)
        if os.path.exists(partial):
            os.remove(partial)
