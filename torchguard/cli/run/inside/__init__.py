"""What `torchguard run` does inside the script's process and each of its children, once they import torch."""

from __future__ import annotations

from .... import api
from ....state.flags import flags
from ....state.internal_errors import attempt
from .monitor import Monitor
from .reporting import Reporter


def guard_this_process() -> None:
    if flags.run is None:
        return
    monitor = Monitor(flags.run)
    attempt(monitor.start, "watching the job")  # first, so that `disable()` finds the guard's wrappers outermost
    api.enable()
    for report in flags.reports:
        Reporter(report, flags.run, monitor).start()
    if flags.locate:
        from .... import locate

        locate.feature.cover_new_threads()
