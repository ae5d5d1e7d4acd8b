"""Which settings apply to a call: the innermost block of this thread or task, or else the process default."""

from __future__ import annotations

import contextlib
import logging
import threading
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Iterator, NamedTuple

from .report import Report


@dataclass(frozen=True)
class Policy:
    strict: bool
    skip: frozenset[str]
    locate: bool
    reports: tuple[Report, ...]  # its own, and those of the blocks around it

    def count_check(self, rule: str) -> None:
        for report in self.reports:
            report._checks[rule] += 1

    def count_fallback(self, rule: str, site: str) -> None:
        for report in self.reports:
            report._fallbacks[rule, site] += 1

    def count_wait(self, rule: str, site: str) -> None:
        for report in self.reports:
            report._waits[rule, site] += 1

    def count_unchecked(self, reason: str, times: int = 1) -> None:
        for report in self.reports:
            report._unchecked[reason] += times

    def tell_unchecked(self, reason: str, times: int = 1) -> None:
        """Count a gap in the protection, and say so the first time in the process."""
        self.count_unchecked(reason, times)
        if reason not in _told:
            _told.add(reason)
            logging.getLogger("torchguard").warning("torchguard cannot check %s.", reason)


class Block(NamedTuple):
    owner: object
    policy: Policy | None  # None while paused


class _Inside(threading.local):
    """Whether this thread is inside a call that a rule has dealt with, so that the ops it calls are left alone."""

    checked = False
    rerouted = False


default: Policy | None = None
blocks: ContextVar[tuple[Block, ...]] = ContextVar("torchguard.blocks", default=())
inside = _Inside()
_told: set[str] = set()


def current() -> Policy | None:
    open_blocks = blocks.get()
    return open_blocks[-1].policy if open_blocks else default


def current_in(context: Context) -> Policy | None:
    """The policy of another thread's context, unless this thread has opened a block of its own."""
    open_blocks = blocks.get() or context.get(blocks, ())
    return open_blocks[-1].policy if open_blocks else default


def is_locating() -> bool:
    policy = current()
    return policy is not None and policy.locate


def enclosing_reports() -> tuple[Report, ...]:
    for block in reversed(blocks.get()):
        if block.policy is not None:
            return block.policy.reports
    return default.reports if default else ()


@contextlib.contextmanager
def unguarded_inner_calls() -> Iterator[None]:
    """For a fallback's own ops, which need neither checks nor further fallbacks."""
    before = inside.checked, inside.rerouted
    inside.checked = inside.rerouted = True
    try:
        yield
    finally:
        inside.checked, inside.rerouted = before
