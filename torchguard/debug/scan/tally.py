"""What a scan has found so far."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, field
from typing import Any, Sequence

from ...errors import InvalidInputError, NonFiniteError
from ...explain import notes
from ...explain.finding import Survey
from ...explain.text import shown
from ...runtime import stack
from ..samples.naming import with_name
from .feeds import Feed, Item
from .trials import Fault, Stage

EXAMPLES = 5


@dataclass(eq=False)
class Group:
    """The faults of one kind."""

    first: Fault
    count: int = 0
    examples: list[str] = field(default_factory=list)
    surveys: list[Survey] = field(default_factory=list)
    sites: list[stack.Site] = field(default_factory=list)  # of the first, innermost first

    def add(self, fault: Fault, example: str) -> None:
        self.count += 1
        sites = _detach(fault.error)
        self.sites = self.sites or sites
        if len(self.examples) < EXAMPLES:
            self.examples.append(example)
        if fault.finding and fault.finding.survey:
            self.surveys.append(fault.finding.survey)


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
        self.of_samples: dict[Any, Group] = {}  # by the kind of fault, as are the next three
        self.of_batches: dict[Any, Group] = {}  # that no single sample causes
        self.fleeting: dict[Any, Group] = {}
        self.company: dict[Any, list[Survey]] = {}  # of the whole batches that failed, for their valid values
        self.samples_seen = self.batches_seen = self.batches_run = 0

    @property
    def failed_batches(self) -> int:
        return sum(group.count for group in (*self.of_batches.values(), *self.fleeting.values()))

    def add_lot(self, items: Sequence[Item]) -> None:
        examined = self._feed.examined
        self.batches_seen += 1
        self.samples_seen += len(items) if examined is None else sum(map(examined.add, map(self._feed.number, items)))

    def add_sample(self, item: Item, fault: Fault) -> None:
        number = self._feed.number(item)
        if number in self.errors:
            return
        name = None if fault.stage is Stage.LOAD else self._feed.name_of(item)
        example = with_name(self._feed.facts, number, None if isinstance(name, Exception) else name)
        self.errors[number] = fault.error
        self.of_samples.setdefault(fault.kind, Group(fault)).add(fault, example)
        if isinstance(fault.error, (InvalidInputError, NonFiniteError)):
            fault.error.samples = (number,)
        notes.add_note(fault.error, f"{notes.PREFIX}scan got this error from {example}.")

    def add_batch(self, groups: dict[Any, Group], items: Any, fault: Fault) -> None:
        numbers = [shown(self._feed.number(item)) for item in items[:8]]
        example = f"[{', '.join(numbers)}{', ...' * (len(items) > 8)}]"
        groups.setdefault(fault.kind, Group(fault)).add(fault, example)

    def add_company(self, fault: Fault) -> None:
        if fault.finding and fault.finding.survey:
            self.company.setdefault(fault.kind, []).append(fault.finding.survey)
