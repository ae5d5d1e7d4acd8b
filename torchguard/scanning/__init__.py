"""`scan`: one pass over a loader that finds every bad sample.

A `feed` gives the batches that `draws` asks for. `trials` runs the step, and `watching` notes its `changes`.
`bisection` finds the samples behind a failure, and `result` puts the `tally` into words.
"""

from __future__ import annotations

import sys
from typing import Any, Callable, Sequence

import torch

from ..introspect import randomness
from ..messages import notes
from ..samples.other_errors import about_missing_labels
from ..samples.passes import unwatched
from .bisection import Bisector
from .draws import length_of
from .feed import Feed, Item, ScanBatch
from .quick import Novelty
from .result import Scan, result_of
from .tally import Progress, Tally
from .trials import Failure, Runner
from .watching import undone_afterwards

_BATCHES_THAT_SHOW_A_BUG = 5  # that all fail for no sample's fault, from the first on
_NOTHING_PASSES = (
    "scan stopped, because nothing that it tried passed: no batch, and no sample alone. So the fault lies in the "
    "step or the loader, or in all the data. The step runs without gradients, and should only compute the loss."
)
_NO_BATCH_PASSES = "scan stopped, because every batch raised this although its samples pass alone."


def scan(loader: Any, step: Callable[[Any], Any], is_quick: bool, limit: int) -> Scan:
    """The caller has turned the guard on."""
    with randomness.preserved(loader, step), unwatched(), Feed(loader) as feed, undone_afterwards() as changes:
        scanner = _Scanner(feed, Runner(feed, step, changes), is_quick, limit)
        try:
            with torch.no_grad():
                stopped = scanner.run()
        except BaseException as error:
            is_interrupted = isinstance(error, KeyboardInterrupt)
            if is_interrupted or scanner.tally.errors:
                print(scanner.result("at Ctrl-C" if is_interrupted else "at an error"), file=sys.stderr)
            raise
        return scanner.result(stopped)


class _Scanner:
    def __init__(self, feed: Feed, runner: Runner, is_quick: bool, limit: int) -> None:
        self._feed, self._runner, self._limit = feed, runner, limit
        self._novelty = Novelty() if is_quick else None
        self._bisector = Bisector(feed, runner)
        self.tally = Tally(feed)

    def result(self, stopped: str | None) -> Scan:
        return result_of(self.tally, self._feed, self._novelty is not None, stopped, self._runner.has_seen_a_loss)

    def run(self) -> str | None:
        """Why it stopped before the end, if it did."""
        tally, draws = self.tally, self._feed.draws
        progress = Progress(None if draws is None else length_of(draws.sampler))
        try:
            for scan_batch in self._feed.batches():
                tally.count_batch(scan_batch.items)
                if failure := self._run_batch(scan_batch):
                    self._examine(scan_batch, failure)
                elif scan_batch.suspects:
                    self._add(self._bisector.guilty_among(scan_batch.suspects))
                if len(tally.errors) >= self._limit:
                    return f"at its limit of {self._limit:,} bad samples"
                if failure and tally.failed_batches >= self._limit:
                    return f"at its limit of {self._limit:,} failed batches"
                progress.show(tally)
        finally:
            progress.erase()
        return None

    def _run_batch(self, scan_batch: ScanBatch) -> Failure | None:
        is_a_batch = not isinstance(scan_batch.batch, Exception)
        new_parts = self._novelty.new_parts(scan_batch.batch) if self._novelty and is_a_batch else []
        if new_parts is None:
            self._bisector.note_a_collated_batch()
            return None
        self.tally.batches_run += is_a_batch
        failure = self._runner.run(scan_batch.batch)
        if failure is None:
            self._bisector.note_a_pass(scan_batch.items)
            if self._novelty:
                self._novelty.add(new_parts)
        return failure

    def _add(self, guilty: Sequence[tuple[Item, Failure]]) -> None:
        for item, failure in guilty:
            if len(self.tally.errors) < self._limit:
                self.tally.add_sample(item, failure)

    def _examine(self, scan_batch: ScanBatch, failure: Failure) -> None:
        tally = self.tally
        if not self._bisector.has_a_control(scan_batch.items, failure):
            notes.add_note(failure.error, notes.PREFIX + _NOTHING_PASSES)
            if missing := about_missing_labels(failure.error, self._feed.facts.dataset):
                notes.add_note(failure.error, notes.PREFIX + missing)
            raise failure.error
        found = self._bisector.bisect(scan_batch.items, scan_batch.suspects, failure)
        tally.add_company(failure)
        self._add(found.guilty)
        if found.was_fleeting:
            tally.add_batch(tally.fleeting, scan_batch.items, failure)
        if found.shared is not None:
            tally.add_batch(tally.of_batches, scan_batch.items, found.shared)
            is_in_every_batch = len(tally.of_batches[found.shared.kind]) == tally.batches_seen
            if is_in_every_batch and tally.batches_seen == _BATCHES_THAT_SHOW_A_BUG and not failure.is_about_values:
                notes.add_note(failure.error, notes.PREFIX + _NO_BATCH_PASSES)
                raise failure.error
