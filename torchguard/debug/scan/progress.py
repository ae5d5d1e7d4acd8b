"""One line on a terminal that says how far a scan has come."""

from __future__ import annotations

import sys
import time

from .tally import Tally

_SECONDS_BETWEEN_LINES = 0.2


class Progress:
    def __init__(self, batches: int | None) -> None:
        self._batches = batches or 0
        self._is_shown = sys.stderr is not None and sys.stderr.isatty()
        self._due, self._width = 0.0, 0

    def show(self, tally: Tally) -> None:
        if self._is_shown and time.monotonic() >= self._due:
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
            of_all = f" of {self._batches:,}" if tally.batches_seen <= self._batches else ""
            self._write(f"torchguard.scan: batch {tally.batches_seen:,}{of_all}, bad samples: {len(tally.errors):,}")

    def erase(self) -> None:
        if self._width:
            self._write("")

    def _write(self, line: str) -> None:
        print(f"\r{line:<{self._width}}\r{line}", end="", file=sys.stderr, flush=True)
        self._width = len(line)
