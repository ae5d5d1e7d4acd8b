"""Applies the options of `torchguard run` inside the script's process and each of its children."""

from __future__ import annotations

from ... import api
from ...state.flags import flags
from .reporting import Reporter


def guard_this_process() -> None:
    if flags.run is None:
        return
    api.enable()
    for report in flags.reports:
        Reporter(report, flags.run).start()
    if flags.locate:
        from ... import locate

        locate.feature.cover_new_threads()
