"""The result of a scan, and its words."""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Any, Iterator, Sequence

from ..errors import NonFiniteError
from ..messages import hints
from ..messages.finding import ValueStats, merged
from ..messages.text import Fact, compose, listing, number, text_without_secrets, whereabouts
from ..runtime.internals.loaders import LoaderFacts
from ..samples.indices import in_order
from ..samples.naming import describe_dataset
from ..samples.records import classes_of
from .feed import Feed
from .tally import Case, Tally
from .trials import Stage

_EXAMPLES = 5
_FEWEST_OF_A_FAULT = 5  # samples, for it to be systematic
_QUICK_MISSES = (
    "quick=True passes over a batch whose numbers and lengths all lie among those that have passed. It can miss a "
    "fault that lies in text, in one column of a field or in a combination of values, and a NaN that the model makes."
)
_TOGETHER = (
    "No one sample is proven to cause this, so look at what the collate function adds, such as a pad token, at what is "
    "random, and at what the step needs of a batch, such as more than one sample."
)
_FLEETING = "They passed when they were tried again, so suspect something random in the collate function or the step."
_BY_DELIVERY = "The numbers count samples as the workers delivered them. For the dataset's own order, use no workers."
_NO_LOSS = "The step returned no loss, so nothing was checked for NaN or inf."
_NOT_EXAMINED = "Not examined: the backward pass, and other outcomes of anything random, such as other crops."
_NOT_FINITE = (
    'Look for a missing value in these samples. If there is none, guard(finite="op") finds the op that makes it.'
)
_MAY_HAVE_ENDED = "An iterable dataset usually ends at its first error, so scan it again once this is mended."


class Scan:
    """What `torchguard.scan` found. Print it.

    samples: the bad samples, sorted, and numbered as in `error.samples`.
    errors: for each of them, its error.
    """

    def __init__(self, errors: dict[Any, Exception], text: str) -> None:
        self.samples = in_order(errors)
        self.errors = {sample: errors[sample] for sample in self.samples}
        self._text = text

    def __repr__(self) -> str:
        return self._text


def result_of(tally: Tally, feed: Feed, is_quick: bool, stopped: str | None, has_a_loss: bool) -> Scan:
    """`stopped` says why the scan did not reach the end."""
    bad, seen, facts, draws = len(tally.errors), tally.samples_seen, feed.facts, feed.draws
    undrawn = 0 if draws is None or stopped else (draws.size or 0) - draws.seen.count
    headline = f"torchguard.scan: {f'{bad:,}' if bad else 'none'} of {seen:,} samples {'are' if bad > 1 else 'is'} bad"
    if tally.failed_batches:
        headline += f", and {_counted(tally.failed_batches, 'batch', 'batches')} failed for no single sample's fault"
    summary = compose(
        f"{headline}.",
        [("dataset", describe_dataset(facts.dataset, feed.size))],
        stopped and f"It stopped {stopped}, so the rest was not scanned.",
        f"The sampler did not draw the other {undrawn:,}, so they were not scanned." if undrawn > 0 else None,
        f"{tally.batches_run:,} of {tally.batches_seen:,} batches went through the model.",
        _BY_DELIVERY if bad and feed.is_interleaved else None,
        None if has_a_loss else _NO_LOSS,
        _QUICK_MISSES if is_quick else None,
        None if bad or tally.failed_batches else _NOT_EXAMINED,
    )
    return Scan(tally.errors, "\n\n".join([summary, *_groups(tally, facts)]))


def _groups(tally: Tally, facts: LoaderFacts) -> Iterator[str]:
    faults = [(kind, part) for kind, cases in tally.of_samples.items() for part in _by_fault(cases)]
    for kind, cases in sorted(faults, key=lambda pair: -len(pair[1])):
        stage = cases[0].failure.stage
        if stage is Stage.LOAD:
            cause = None if facts.is_map_style else _MAY_HAVE_ENDED
        else:
            cause = _cause(cases, tally.company.get(kind, []), len(cases) / tally.samples_seen, facts)
        happens = "" if stage is Stage.STEP else f" {stage.value}"
        yield _in_words(f"{_counted(len(cases), 'sample', 'samples')}{happens}", cases, cause)
    for cases in tally.of_batches.values():
        finding = cases[0].failure.finding
        hint = hints.hint(dataclasses.replace(finding, share_of_samples=1)) if finding and finding.stats else None
        yield _in_words(f"{_counted(len(cases), 'batch', 'batches')}, and no single sample", cases, _TOGETHER, hint)
    for cases in tally.fleeting.values():
        yield _in_words(f"{_counted(len(cases), 'batch', 'batches')}, only once", cases, _FLEETING)


def _by_fault(cases: list[Case]) -> list[list[Case]]:
    """Values that lie far from those of a systematic fault have another cause, and must not shape its cure."""
    finding = cases[0].failure.finding
    values = [case.stats.value for case in cases if case.stats and isinstance(case.stats.value, int)]
    if finding is None or len(values) < len(cases):
        return [cases]
    high, counts = finding.requirement.high, collections.Counter(values)
    commonest, count = counts.most_common(1)[0]
    beyond = sorted(value for value in counts if value >= commonest > high)
    # A range of classes goes on until a gap that is far wider than all of it so far.
    gaps = (value for value, after in zip(beyond, beyond[1:]) if after - value > 2 * (value - high) + 1)
    end = next(gaps, math.inf)

    def is_systematic(value: int) -> bool:
        if commonest <= high or (commonest - high > 2 * len(counts) + 1 and count >= _FEWEST_OF_A_FAULT):
            return value == commonest  # a marker, such as -1 or 255
        return high < value <= end

    main = [case for case, value in zip(cases, values) if is_systematic(value)]
    rest = [case for case, value in zip(cases, values) if not is_systematic(value)]
    return [main, *_by_fault(rest)] if rest and len(main) >= _FEWEST_OF_A_FAULT else [cases]


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"


def _in_words(title: str, cases: Sequence[Case], *causes: str | None) -> str:
    first = cases[0].failure
    return compose(
        f"{title}: {text_without_secrets(first.headline)}",
        [("samples", listing([case.name for case in cases[:_EXAMPLES]], total=len(cases)))],
        _values([case.stats for case in cases if case.stats]),
        [("module", str(first.finding.module))] if first.finding and first.finding.module else None,
        whereabouts(next((case.sites for case in cases if case.sites), [])),
        *filter(None, causes),
    )


def _values(all_stats: Sequence[ValueStats]) -> list[Fact]:
    stats = merged(all_stats)
    if len(all_stats) < 2 or not stats.distinct:
        return []
    few = [number(value) for value in stats.few]
    return [("values", listing(few) if few else f"from {number(stats.least)} to {number(stats.most)}")]


def _cause(cases: Sequence[Case], company: Sequence[ValueStats], share: float, facts: LoaderFacts) -> str | None:
    """`company` is of the whole batches that failed, whose valid values tell more than these samples' own."""
    first, all_stats = cases[0].failure, [case.stats for case in cases if case.stats]
    if first.finding is None or not all_stats:
        return _NOT_FINITE if isinstance(first.error, NonFiniteError) else None
    valid = (ValueStats(valid=each.valid, least_valid=each.least_valid, most_valid=each.most_valid) for each in company)
    whole = dataclasses.replace(
        first.finding, stats=merged([*all_stats, *valid]), share_of_samples=share, classes=classes_of(facts.dataset)
    )
    return hints.hint(whole)
