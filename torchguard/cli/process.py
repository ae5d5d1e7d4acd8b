"""Applies the options of `torchguard run` inside the script's process and each of its children."""

from __future__ import annotations

import atexit
import sys
import threading
from typing import Any

from .. import api, debug
from ..state.flags import flags
from ..state.policy import Policy
from .reporting import Reporter


def guard_this_process() -> None:
    if flags.run is None:
        return
    api.enable()
    for report in flags.reports:
        Reporter(report, flags.run).start()
    if flags.locate:
        _locate_in_new_threads_too()


def _locate_in_new_threads_too() -> None:
    settings = Policy(locate=True)

    def on_first_call(*_: Any) -> None:
        sys.setprofile(None)
        debug.LOCATE.start(settings)

    threading.setprofile(on_first_call)
    atexit.register(debug.LOCATE.stop, settings, SystemExit())  # nothing may probe while Python is taken apart
