"""From a batch that fails to the samples that make it fail, by running the step on parts of it."""

from __future__ import annotations

import itertools
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence

from ..samples.failing_tensor import BadValues
from .feed import Feed, Item
from .trials import Failure, Runner, Stage

Items = Sequence[Item]

_REPEATS = 3  # a collate function or a step may fail at random, whatever the sample
_FEW_CONTROLS, _MANY_CONTROLS = 6, 32  # a refusal of most samples is still about the data, so it gets more
_HAS_STATE = (
    "scan cannot tell which samples are bad, because samples that have passed now fail too. The step or the dataset "
    "fails at random, or keeps some state that a failure or a second load has changed."
)


class BisectionResult(NamedTuple):
    guilty: list[tuple[Item, Failure]]
    shared: Failure | None = None  # what the others still raise together
    was_fleeting: bool = False  # the batch passed when it was tried again


def _cycled(items: Items, count: int) -> list[Item]:
    return list(itertools.islice(itertools.cycle(items), count))


class Bisector:
    """A sample is guilty if it fails alone, and also among samples that pass."""

    def __init__(self, feed: Feed, runner: Runner) -> None:
        self._feed, self._runner = feed, runner
        self._good: Items = ()  # that pass together
        self._size = 1  # of the largest batch
        self._fill: Callable[[Items], Items] | None = None
        self._collated = self._collate_failures = 0

    def note_a_collated_batch(self) -> None:
        self._collated += 1

    def note_a_pass(self, items: Items) -> None:
        self.note_a_collated_batch()
        if len(items) >= len(self._good):
            self._good, self._size = items, max(self._size, len(items))

    def has_a_control(self, items: Items, failure: Failure) -> bool:
        """Whether anything passes at all. If not, the samples of this batch are no worse than any others."""
        self._size = max(self._size, len(items))
        if self._good:
            return True
        batches = self._feed.ahead()
        mixed = (item for row in itertools.zip_longest(items, *batches[::-1], fillvalue=items[0]) for item in row)
        singles = list(itertools.islice(mixed, _MANY_CONTROLS if failure.is_about_values else _FEW_CONTROLS))
        parts = [[item] for item in singles] + [[item] * self._size for item in singles[:3] if self._size > 1]
        if self._one_passes(batches) or any(self._trial(part) is None for part in parts):
            return True
        return self._one_passes(self._feed.elsewhere(self._size))

    def _one_passes(self, batches: Sequence[Items]) -> bool:
        passing = next(
            (scan_batch for scan_batch in batches[len(batches) // 2 :: 3] if self._trial(scan_batch) is None), None
        )
        if passing is not None:
            self.note_a_pass(passing)
        return passing is not None

    def guilty_among(self, suspects: Items) -> list[tuple[Item, Failure]]:
        """For samples that may fail alone although their batch has passed."""
        self._good = [item for item in self._good if item not in suspects] or self._good
        return self._guilty(pair for item in suspects for pair in self._failing_alone([item]))

    def _guilty(self, failing_alone: Iterable[tuple[Item, Failure]]) -> list[tuple[Item, Failure]]:
        failing = ((item, self._with_its_stage(item, alone)) for item, alone in failing_alone)
        guilty = [(item, alone) for item, alone in failing if self._fails_in_company(item, alone)]
        return [(item, alone) for item, alone in guilty if not self._is_padding(item, alone)]

    def bisect(self, items: Items, suspects: Items, failure: Failure) -> BisectionResult:
        self._collate_failures += failure.stage is Stage.COLLATE
        guilty = self.guilty_among(suspects)
        rest = _without(items, guilty)
        guilty += self._guilty(self._failing_alone(rest)) if rest else []
        if guilty and all(self._trial(self._in_company([])) for _ in range(_REPEATS)):
            raise RuntimeError(_HAS_STATE) from failure.error
        is_dropped = self._feed.drops_last and len(items) < self._size  # so the step need not take a batch this short
        size = self._size if is_dropped else len(items)
        shared = self._trial_without(items, guilty, size)
        if shared is not None and shared.stage is Stage.COLLATE and (odd := self._odd_ones(items, guilty)):
            guilty += odd
            shared = self._trial_without(items, guilty, size)
        return BisectionResult(guilty, shared, was_fleeting=not (guilty or shared or is_dropped))

    def _trial(self, items: Items) -> Failure | None:
        failure = self._runner.run(self._feed.collate(items))
        if failure is None and not self._good:
            self._good = items[:1] if items[0] is items[-1] else items
        return failure

    def _trial_without(self, items: Items, guilty: list[tuple[Item, Failure]], size: int) -> Failure | None:
        rest = _without(items, guilty)
        return self._trial(_cycled(rest, size)) if rest else None

    def _failing_alone(self, items: Items) -> Iterator[tuple[Item, Failure]]:
        half = len(items) // 2
        for part in (items[:half], items[half:]) if half else (items,):
            failure = self._trial(self._filled(part))
            if failure is not None:
                yield from [(part[0], failure)] if len(part) == 1 else self._failing_alone(part)

    def _filled(self, part: Items) -> Items:
        """A step may not take a small batch, as with BatchNorm, or even one of equal samples."""
        if self._fill is None:
            ways: list[Callable[[Items], Items]] = [lambda part: part, lambda part: _cycled(part, self._size)]
            fitting = (way for way in ways if any(self._trial(way([item])) is None for item in self._good[:3]))
            self._fill = next(fitting, self._in_company)
        return self._fill(part)

    def _in_company(self, part: Items) -> Items:
        return [*part, *_cycled(self._good, self._size - len(part))]

    def _with_its_stage(self, item: Item, failure: Failure) -> Failure:
        error = self._feed.name_of(item) if failure.stage is Stage.COLLATE else None
        return Failure(Stage.LOAD, error) if isinstance(error, Exception) else failure

    def _fails_in_company(self, item: Item, alone: Failure) -> bool:
        """Alone, a sample whose labels are all ignored gives NaN, and one that the collator drops leaves no batch."""
        if alone.stage is Stage.LOAD:
            return True
        company = self._in_company([item])

        def fails(items: Items) -> bool:
            failure = self._trial(items)
            return failure is not None and (
                failure.kind == alone.kind or failure.stage is Stage.COLLATE or bool(alone.finding)
            )

        if not all(fails(self._filled([item])) for _ in range(_REPEATS)):
            return False
        # An edge past a graph's last node lands in the next graph, unless it comes last.
        return any(all(fails(order) for _ in range(_REPEATS)) for order in (company, company[::-1]))

    def _is_padding(self, item: Item, alone: Failure) -> bool:
        finding = alone.finding
        if finding is None or finding.stats is None or len(finding.stats.few) != 1 or finding.size == 1:
            return False
        required, value = finding.requirement, finding.stats.value
        bad = BadValues(required.low, required.high, required.ignore, only=frozenset([value]))
        return self._feed.gets_padded(item, bad)

    def _odd_ones(self, items: Items, guilty: list[tuple[Item, Failure]]) -> list[tuple[Item, Failure]]:
        """Those that cannot be collated with the others, as for their shape, where most batches can be."""
        if len(self._good) < 2 or self._collated < self._collate_failures:
            return []
        rest = _without(items, guilty)
        batches = ((item, self._feed.collate(self._in_company([item]))) for item in rest)
        odd = [(item, Failure(Stage.COLLATE, batch)) for item, batch in batches if isinstance(batch, Exception)]
        return odd if len(odd) == 1 or 2 * len(odd) < len(rest) else []


def _without(items: Items, guilty: list[tuple[Item, Failure]]) -> list[Item]:
    dropped = {item for item, _ in guilty}
    return [item for item in items if item not in dropped]
