"""The result of a scan, and its words."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterator, Sequence

from ..errors import NonFiniteError
from ..messages import hints
from ..messages.finding import ValueStats, merged
from ..messages.text import Fact, compose, listing, number, text_without_secrets, whereabouts
from ..runtime.internals.loaders import LoaderFacts
from ..samples.indices import in_order
from ..samples.naming import describe_dataset
from .feed import Feed
from .tally import Group, Tally
from .trials import Stage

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
_NOT_FINITE = 'Look for NaN in these samples, or run one under guard(finite="op") to find the op that makes it.'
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
    for kind, group in sorted(tally.of_samples.items(), key=lambda pair: -pair[1].count):
        failure = group.first
        happens = "" if failure.stage is Stage.STEP else f" {failure.stage.value}"
        if failure.stage is Stage.LOAD:
            cause = None if facts.is_map_style else _MAY_HAVE_ENDED
        else:
            cause = _cause(group, tally.company.get(kind, []), tally.samples_seen)
        yield _in_words(f"{_counted(group.count, 'sample', 'samples')}{happens}", "samples", group, cause)
    for group in tally.of_batches.values():
        finding = group.first.finding
        hint = hints.hint(finding, may_blame_strays=False) if finding and finding.stats else None
        title = f"{_counted(group.count, 'batch', 'batches')}, and no single sample"
        yield _in_words(title, "samples", group, _TOGETHER, hint)
    for group in tally.fleeting.values():
        yield _in_words(f"{_counted(group.count, 'batch', 'batches')}, only once", "samples", group, _FLEETING)


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"


def _in_words(title: str, label: str, group: Group, *causes: Any) -> str:
    finding = group.first.finding
    return compose(
        f"{title}: {text_without_secrets(group.first.headline)}",
        [(label, listing(group.examples, total=group.count))],
        _values(group.all_stats),
        [("module", str(finding.module))] if finding and finding.module else None,
        whereabouts(group.sites),
        *filter(None, causes),
    )


def _values(all_stats: Sequence[ValueStats]) -> list[Fact]:
    stats = merged(all_stats)
    if len(all_stats) < 2 or not stats.distinct:
        return []
    few = [number(value) for value in stats.few]
    return [("values", listing(few) if few else f"from {number(stats.least)} to {number(stats.most)}")]


def _cause(group: Group, company: Sequence[ValueStats], samples_seen: int) -> str | None:
    finding = group.first.finding
    if finding is None or not group.all_stats:
        return _NOT_FINITE if isinstance(group.first.error, NonFiniteError) else None
    whole = dataclasses.replace(finding, stats=merged([*group.all_stats, *company]))
    return hints.hint_for_a_dataset(whole, group.count, samples_seen)
