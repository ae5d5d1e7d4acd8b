"""Which settings apply to a call: the innermost block of this thread or task, or else the process default."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
from contextvars import Context, ContextVar
from typing import Any, Callable, ContextManager, Iterator, NamedTuple, TypeVar

from .log import tell_once
from .report import Report

T = TypeVar("T")


class FiniteLevel(enum.Enum):
    STEP = "step"
    OP = "op"


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    strict: bool = False
    skip: frozenset[str] = frozenset()
    locate: bool = False
    wait: bool = True
    finite: FiniteLevel | None = None
    reports: tuple[Report, ...] = ()  # its own, and those of the blocks around it

    @functools.cached_property
    def as_paused_blocks(self) -> tuple[Block, ...]:
        """A pause, with this policy around it to count what goes wrong meanwhile."""
        return Block(None, self), Block(None, None)

    def count_check(self, rule: str) -> None:
        for report in self.reports:
            report._checks[rule] += 1

    def count_error(self, rule: str) -> None:
        for report in self.reports:
            report._errors[rule] += 1

    def count_fallback(self, rule: str, site: str) -> None:
        for report in self.reports:
            report._fallbacks[rule, site] += 1

    def count_wait(self, rule: str, site: str) -> None:
        for report in self.reports:
            report._waits[rule, site] += 1

    def count_unchecked(self, reason: str, times: int = 1) -> None:
        for report in self.reports:
            report._unchecked[reason] += times

    def count_mistake(self, name: str, site: str) -> None:
        for report in self.reports:
            report._mistakes[name, site] = None

    def note_the_front(self) -> None:
        for report in self.reports:
            report._has_a_front = True

    def tell_unchecked(self, reason: str, times: int = 1) -> None:
        """Count a gap in the protection, and say so the first time in the process."""
        self.count_unchecked(reason, times)
        tell_once(f"torchguard cannot check {reason}.")


class Block(NamedTuple):
    owner: object
    policy: Policy | None  # None while paused


default: Policy | None = None
blocks: ContextVar[tuple[Block, ...]] = ContextVar("torchguard.blocks", default=())


def current() -> Policy | None:
    """The settings in force. The guard pauses itself for its own ops, and for those inside a checked op."""
    open_blocks = blocks.get()
    return open_blocks[-1].policy if open_blocks else default


def current_in(context: Context) -> Policy | None:
    """The policy of another thread's context, unless this thread has opened a block of its own."""
    their_blocks = context.get(blocks, ())
    return their_blocks[-1].policy if their_blocks and not blocks.get() else current()


def enclosing() -> Policy:
    """The settings in force or, while paused, those that were."""
    return next((block.policy for block in reversed(blocks.get()) if block.policy), default) or Policy()


def is_locating() -> bool:
    policy = current()
    return policy is not None and policy.locate


def run_paused(active: Policy, function: Callable[..., T], /, *args: Any) -> T:
    """As `own_work`, for every guarded call. `active` may be another thread's."""
    outer = blocks.get()
    try:
        blocks.set(active.as_paused_blocks)
        return function(*args)
    finally:
        blocks.set(outer)


@contextlib.contextmanager
def applying(settings: Policy | None) -> Iterator[None]:
    outer = blocks.get()
    try:
        blocks.set((*outer, Block(None, settings)))
        yield
    finally:
        blocks.set(outer)


def own_work() -> ContextManager[None]:
    """For the guard's own ops, which need neither checks nor fallbacks."""
    return applying(None)


def without_finite() -> ContextManager[None]:
    active = current()
    return applying(active and dataclasses.replace(active, finite=None))
