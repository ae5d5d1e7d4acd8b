"""Settings from outside the program: the flags of `torchguard run`, or else the TORCHGUARD variable.

Each holds for every `enable()` and `guard()`, unless the program passes that very argument.
"""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple, Sequence

from .report import Report

RUN_VARIABLE = "_TORCHGUARD_RUN"
FRONT_VARIABLE = "TORCHGUARD_FRONT"
_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no")


class RunOptions(NamedTuple):
    """What `torchguard run` hands to every Python process below it."""

    strict: bool
    locate: bool
    wait: bool
    finite: str | None
    skip: Sequence[str]
    report: bool
    report_file: str | None
    first_process: int
    task: dict[str, str] | None = None  # where a job has several
    stall: float | None = None
    folder: str | None = None  # where each process keeps its record for the watcher
    machine: str | None = None  # on which that watcher runs

    @property
    def has_a_report(self) -> bool:
        return self.report or bool(self.report_file)

    def as_variable(self) -> str:
        return json.dumps(self._asdict())


def wants_the_front() -> bool:
    setting = os.environ.get(FRONT_VARIABLE, "").strip().lower() or "1"
    if setting not in (*_ON, *_OFF):
        valid = f"{', '.join(_ON)}; and {', '.join(_OFF)}"
        raise ValueError(f"{FRONT_VARIABLE} is {os.environ[FRONT_VARIABLE]!r}. Valid values: {valid}.")
    return setting in _ON


class Flags:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.run: RunOptions | None = None
        self.arguments: dict[str, Any] = {}  # for `enable` and `guard`
        self.reports: tuple[Report, ...] = ()  # that of `--report`, which covers every block

    def read_run_options(self) -> None:
        if RUN_VARIABLE in os.environ:
            run = self.run = RunOptions(**json.loads(os.environ[RUN_VARIABLE]))
            self.arguments = {"strict": run.strict, "skip": run.skip, "wait": run.wait, "finite": run.finite}
            self.reports = (Report(),) if run.has_a_report else ()

    def read_variable(self) -> bool:
        """Whether TORCHGUARD turns the guard on."""
        setting = os.environ.get("TORCHGUARD", "").strip().lower() or "0"
        if setting not in (*_ON, *_OFF, "strict", "nowait"):
            raise ValueError(
                f"TORCHGUARD is {os.environ['TORCHGUARD']!r}. Valid values: {', '.join(_ON)}; {', '.join(_OFF)}; "
                "strict (on, with no fallbacks); and nowait (on, never waiting for the GPU)."
            )
        self.arguments.update({"strict": {"strict": True}, "nowait": {"wait": False}}.get(setting, {}))
        return setting not in _OFF

    @property
    def locate(self) -> bool:
        return self.run is not None and self.run.locate


flags = Flags()
