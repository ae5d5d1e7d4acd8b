"""`scan`: one pass over a loader that finds every bad sample.

A `feed` gives the batches that `draws` asks for. `trials` runs the step, and `watching` notes its `changes`.
`narrowing` finds the samples behind a failure, and `result` puts the `tally` into words.
"""

from __future__ import annotations

import sys
from typing import Any, Callable, Sequence

import torch

from ...explain import notes
from ...runtime import randomness
from ..samples.passes import unwatched
from .draws import length_of
from .feeds import Feed, Item, Lot
from .narrowing import Narrower
from .novelty import Novelty
from .progress import Progress
from .result import Scan, result_of
from .tally import Tally
from .trials import Fault, Runner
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
        self._narrower = Narrower(feed, runner)
        self.tally = Tally(feed)

    def result(self, stopped: str | None) -> Scan:
        return result_of(self.tally, self._feed, self._novelty is not None, stopped, self._runner.has_seen_a_loss)

    def run(self) -> str | None:
        """Why it stopped before the end, if it did."""
        tally, draws = self.tally, self._feed.draws
        progress = Progress(None if draws is None else length_of(draws.sampler))
        try:
            for lot in self._feed.lots():
                tally.add_lot(lot.items)
                if fault := self._screen(lot):
                    self._examine(lot, fault)
                elif lot.suspects:
                    self._add(self._narrower.guilty_among(lot.suspects))
                if len(tally.errors) >= self._limit:
                    return f"at its limit of {self._limit:,} bad samples"
                if fault and tally.failed_batches >= self._limit:
                    return f"at its limit of {self._limit:,} failed batches"
                progress.show(tally)
        finally:
            progress.erase()
        return None

    def _screen(self, lot: Lot) -> Fault | None:
        is_a_batch = not isinstance(lot.batch, Exception)
        new_parts = self._novelty.new_parts(lot.batch) if self._novelty and is_a_batch else []
        if new_parts is None:
            self._narrower.note_a_collated_batch()
            return None
        self.tally.batches_run += is_a_batch
        fault = self._runner.run(lot.batch)
        if fault is None:
            self._narrower.note_a_pass(lot.items)
            if self._novelty:
                self._novelty.add(new_parts)
        return fault

    def _add(self, guilty: Sequence[tuple[Item, Fault]]) -> None:
        for item, fault in guilty:
            if len(self.tally.errors) < self._limit:
                self.tally.add_sample(item, fault)

    def _examine(self, lot: Lot, fault: Fault) -> None:
        tally = self.tally
        if not self._narrower.has_a_control(lot.items, fault):
            notes.add_note(fault.error, notes.PREFIX + _NOTHING_PASSES)
            raise fault.error
        verdict = self._narrower.narrow(lot.items, lot.suspects, fault)
        tally.add_company(fault)
        self._add(verdict.guilty)
        if verdict.was_fleeting:
            tally.add_batch(tally.fleeting, lot.items, fault)
        if verdict.shared is not None:
            tally.add_batch(tally.of_batches, lot.items, verdict.shared)
            is_in_every_batch = tally.of_batches[verdict.shared.kind].count == tally.batches_seen
            if is_in_every_batch and tally.batches_seen == _BATCHES_THAT_SHOW_A_BUG and not fault.is_about_values:
                notes.add_note(fault.error, notes.PREFIX + _NO_BATCH_PASSES)
                raise fault.error
