"""`torchguard run`: becomes the script's own Python process, so its argv, exit status and signals are untouched."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from typing import NamedTuple, Sequence

SETTINGS_VARIABLE = "_TORCHGUARD_RUN"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class Settings(NamedTuple):
    strict: bool
    locate: bool
    skip: Sequence[str]
    report: bool
    first_process: int


def run(python_arguments: Sequence[str], settings: Settings) -> int:
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, SETTINGS_VARIABLE: json.dumps(settings)}
    environment.pop("TORCHGUARD", None)  # it would replace these settings when the script imports torchguard
    command = [sys.executable, *python_arguments]
    if os.name != "nt":  # there, exec starts a second process and returns to the shell at once
        os.execve(sys.executable, command, environment)
    return subprocess.call(command, env=environment)
