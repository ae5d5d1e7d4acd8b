"""What a scan has found so far, and the line on a terminal that shows it."""

from __future__ import annotations

import sys
import time
import traceback
from typing import Any, NamedTuple, Sequence

from ..errors import InvalidInputError, NonFiniteError
from ..messages import notes
from ..messages.finding import ValueStats
from ..messages.text import shown
from ..runtime import stack
from ..samples.naming import with_name
from .feed import Feed, Item
from .trials import Failure, Stage


class Case(NamedTuple):
    name: str  # of the sample or the batch
    failure: Failure
    sites: list[stack.Site]  # innermost first

    @classmethod
    def of(cls, name: str, failure: Failure) -> Case:
        return cls(name, failure, _detach(failure.error))

    @property
    def stats(self) -> ValueStats | None:
        return self.failure.finding.stats if self.failure.finding else None


def _detach(error: Exception) -> list[stack.Site]:
    """The frames of a thousand tracebacks would hold a thousand batches, so only their lines are kept."""
    steps = traceback.walk_tb(error.__traceback__)
    sites = [stack.Site(frame.f_code.co_filename, line) for frame, line in steps][::-1]
    sites = [site for site in sites if not stack.is_plumbing(site.file)]
    for link in notes.chain_of(error):
        link.__traceback__ = None
    if sites and not isinstance(error, InvalidInputError):  # whose message has the line
        notes.add_note(error, f"{notes.PREFIX}this was raised at {sites[0].with_source()}")
    return sites


class Tally:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.errors: dict[Any, Exception] = {}
        self.of_samples: dict[Any, list[Case]] = {}  # by the kind of failure, as are the next three
        self.of_batches: dict[Any, list[Case]] = {}  # that no single sample causes
        self.fleeting: dict[Any, list[Case]] = {}
        self.company: dict[Any, list[ValueStats]] = {}  # of the whole batches that failed, for their valid values
        self.samples_seen = self.batches_seen = self.batches_run = 0

    @property
    def failed_batches(self) -> int:
        return sum(map(len, (*self.of_batches.values(), *self.fleeting.values())))

    def count_batch(self, items: Sequence[Item]) -> None:
        examined = self._feed.examined
        self.batches_seen += 1
        self.samples_seen += len(items) if examined is None else sum(map(examined.add, map(self._feed.number, items)))

    def add_sample(self, item: Item, failure: Failure) -> None:
        number = self._feed.number(item)
        if number in self.errors:
            return
        name = None if failure.stage is Stage.LOAD else self._feed.name_of(item)
        example = with_name(self._feed.facts, number, None if isinstance(name, Exception) else name)
        if failure.stage is Stage.COLLATE and isinstance(empty := self._feed.none_in(item), str):
            example += f" ({empty} is None, a missing value)"
        self.errors[number] = failure.error
        self.of_samples.setdefault(failure.kind, []).append(Case.of(example, failure))
        if isinstance(failure.error, (InvalidInputError, NonFiniteError)):
            failure.error.samples = (number,)
        notes.add_note(failure.error, f"{notes.PREFIX}scan got this error from {example}.")

    def add_batch(self, groups: dict[Any, list[Case]], items: Any, failure: Failure) -> None:
        numbers = [shown(self._feed.number(item)) for item in items[:8]]
        example = f"[{', '.join(numbers)}{', ...' * (len(items) > 8)}]"
        groups.setdefault(failure.kind, []).append(Case.of(example, failure))

    def add_company(self, failure: Failure) -> None:
        if failure.finding and failure.finding.stats:
            self.company.setdefault(failure.kind, []).append(failure.finding.stats)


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
