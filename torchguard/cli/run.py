"""`torchguard run`: becomes the command's own process, so its argv, exit status and signals are untouched."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from typing import Sequence

from ..state.flags import RUN_VARIABLE, RunOptions

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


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
