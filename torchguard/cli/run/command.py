"""`torchguard run`: becomes the command's own process, so its argv, exit status and signals are untouched."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
from typing import Sequence

from ...state.flags import RUN_VARIABLE, RunOptions
from . import report_file, tasks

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
        first_process=os.getpid(),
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
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, RUN_VARIABLE: options.as_variable()}
    environment.pop("TORCHGUARD", None)  # it would replace these settings when the script imports torchguard
    if os.name != "nt":  # there, exec starts a second process and returns to the shell at once
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):  # an ignored signal would stay so after exec
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve(command[0], list(command), environment)
    return wait_for(command, environment)


def wait_for(command: Sequence[str], environment: dict[str, str]) -> int:
    """The console sends Ctrl-C to the child too, and how long it takes to clean up is the child's business."""
    signal.signal(signal.SIGINT, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited
    return subprocess.call(command, env=environment)
