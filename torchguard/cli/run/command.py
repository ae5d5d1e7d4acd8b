"""`torchguard run`: checks the options, and starts the job with a watcher beside it."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
from typing import Iterator, Sequence

from ...state.flags import RUN_VARIABLE, RunOptions
from ...state.internal_errors import attempt
from . import record, report_file, tasks

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def main(options: argparse.Namespace) -> int:
    target = options.target[1:] if options.target[:1] == ["--"] else options.target
    if not target:
        return _refuse("give a script, a command, or -m and a module")
    command = [sys.executable, "-m", *target] if options.is_module else command_for(target)
    if command is None:
        return _refuse(f"there is no script called {target[0]!r}, and no such command")
    skip = [name.strip() for names in options.skip for name in names.split(",") if name.strip()]
    if skip:
        from ...rules import expand_names  # which imports torch

        try:
            expand_names(skip)
        except ValueError as error:
            return _refuse(str(error))
    run_options = RunOptions(
        strict=options.strict,
        locate=options.locate,
        wait=options.wait,
        finite=options.finite,
        skip=skip,
        report=options.report,
        report_file=None if options.report_file is None else os.path.abspath(options.report_file),
        first_process=0,
        stall=options.stall,
        task=tasks.find(command),
    )
    try:
        if run_options.report_file:
            report_file.prepare(run_options.report_file, run_options.task)
    except OSError as error:
        return _refuse(f"cannot write the report to {options.report_file!r}: {error.strerror}")
    try:
        return run(command, run_options)
    except OSError as error:
        return _refuse(f"cannot start {target[0]!r}: {error.strerror}")


def _refuse(problem: str) -> int:
    print(f"torchguard run: {problem}", file=sys.stderr)
    return 2


def command_for(target: Sequence[str]) -> list[str] | None:
    """What Python can run goes to this Python. Anything else is looked for on PATH, then beside this Python."""
    name = target[0]
    if os.path.isfile(os.path.join(name, "__main__.py")) or (os.path.isfile(name) and not _is_another_program(name)):
        return [sys.executable, "--", *target]
    program = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    return [program, *target[1:]] if program else None


def _is_another_program(path: str) -> bool:
    if path.endswith((".py", ".pyc", ".pyz", ".pyw", ".zip")) or not os.access(path, os.X_OK):
        return False
    with open(path, "rb") as file:
        start = file.readline(256)
    is_binary = b"\0" in start or path.lower().endswith((".bat", ".cmd"))
    return is_binary or (start.startswith(b"#!") and b"python" not in start)


def run(command: Sequence[str], options: RunOptions) -> int:
    if os.name == "nt":
        with _folder_for(options) as options:
            status = wait_for(command, _environment_for(options))
            _watch(options, None, status)
        return status
    from .parent import Parent, exit_status_for

    parent = Parent()
    with _folder_for(options) as options:
        options = options._replace(first_process=parent.start_job(lambda: _execute(command, options)))
        parent.start_helpers(command, lambda messages: _watch(options, messages))
        status = parent.wait()
        if not parent.dismiss_helpers():
            attempt(lambda: _watch(options, None, status), "watching the job")
    return exit_status_for(status)


@contextlib.contextmanager
def _folder_for(options: RunOptions) -> Iterator[RunOptions]:
    """The job runs without one too, and is then not watched."""
    folder = None
    with contextlib.suppress(OSError):
        folder = os.path.abspath(tempfile.mkdtemp(prefix="torchguard-"))
    try:
        yield options._replace(folder=folder, machine=record.this_machine())
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _environment_for(options: RunOptions) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, RUN_VARIABLE: options.as_variable()}
    environment.pop("TORCHGUARD", None)  # it would replace these settings when the script imports torchguard
    return environment


def _execute(command: Sequence[str], options: RunOptions) -> None:
    os.execve(command[0], list(command), _environment_for(options._replace(first_process=os.getpid())))


def _watch(options: RunOptions, messages: int | None, status: int | None = None) -> None:
    """With no pipe for messages, the job is over, and its records get one look."""
    from .watcher import JobWatcher

    JobWatcher(options, status).run(messages)


def wait_for(command: Sequence[str], environment: dict[str, str]) -> int:
    """The console sends Ctrl-C to the child too, and how long it takes to clean up is the child's business."""
    import subprocess

    signal.signal(signal.SIGINT, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited
    return subprocess.call(command, env=environment)
