"""Applies the options of `torchguard run` inside the script's process and each of its children."""

from __future__ import annotations

import atexit
import dataclasses
import json
import os
import sys
import threading
from types import TracebackType
from typing import Any

from .. import api, policy
from ..explain import kernel_errors
from ..hooks import locate
from ..report import Report
from .run import SETTINGS_VARIABLE, Settings


def guard_this_process() -> None:
    if SETTINGS_VARIABLE not in os.environ:
        return
    settings = Settings(*json.loads(os.environ[SETTINGS_VARIABLE]))
    report = api.enable(strict=settings.strict, skip=settings.skip)
    _explain_uncaught_errors()
    if settings.report:
        atexit.register(_print_report, report, settings.first_process)
    if settings.locate:
        _locate_in_every_thread()


def _print_report(report: Report, first_process: int) -> None:
    if policy.default is not None:  # the script may have called enable() itself
        report = policy.default.reports[0]
    if report.checks or os.getpid() == first_process:
        whose = f"rank {os.environ['RANK']}" if "RANK" in os.environ else f"process {os.getpid()}"
        sys.stderr.write(f"\ntorchguard report, {whose}\n{report}\n")


def _locate_in_every_thread() -> None:
    assert policy.default is not None
    settings = policy.default = dataclasses.replace(policy.default, locate=True)

    def on_first_call(*_: Any) -> None:
        sys.setprofile(None)
        locate.start(settings)

    threading.setprofile(on_first_call)
    atexit.register(locate.stop, SystemExit())  # nothing may probe while the interpreter is taken apart
    locate.start(settings)


def _explain_uncaught_errors() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        with api.paused():
            explained = locate.explain_uncaught(error).with_traceback(traceback)
            kernel_errors.add_note(explained)
            previous(type(explained), explained, traceback)

    sys.excepthook = hook
