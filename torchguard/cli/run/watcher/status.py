"""What is known of one process at one moment. It holds plain values, so that other machines can be sent it."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Sequence

from ..record import Loop
from . import system

SIGKILL = 9
TO_STOP = system.numbers_of("SIGTERM SIGINT SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGXCPU SIGALRM")


@dataclasses.dataclass
class ProcessStatus:
    pid: int = 0
    parent: int | None = None
    rank: int | None = None  # for a worker, that of its loader
    worker: int | None = None
    is_first: bool = False
    is_a_launcher: bool = False
    is_remote: bool = False
    job: int | None = None  # the same for the ranks that share a store
    size: int | None = None

    steps: int = 0
    batches: int = 0
    loops: Sequence[Sequence[int]] = ()  # the latest first
    has_ever_moved: bool = False
    quiet: float = 0.0  # seconds since its last progress
    usual_pause: float = 0.0

    activity: str | None = None  # "idle", "busy", "stopped" or "GIL"
    place: Sequence[Any] | None = None  # a Location
    is_place_exact: bool = True  # otherwise it was only last seen there
    is_loading: bool = False
    sample: int | None = None
    indices: Sequence[int] = ()  # the first few of the batch that it is loading
    index_count: int = 0
    awaits: dict[str, Any] | None = None  # a batch from its workers
    lost: dict[str, Any] | None = None  # a batch that this worker could not hand over
    collectives: dict[str, Any] | None = None
    handling: dict[str, Any] | None = None  # an error, in an `except` or a `finally`

    error: dict[str, Any] | None = None  # that has ended it
    is_for_a_signal: bool = False
    has_exited: bool = False  # Python has run its exit handlers
    has_ended: bool = False
    trouble_at: float | None = None  # when it failed or was told to stop, or else when it ended
    status: int | None = None  # negative for a signal
    is_an_oom_kill: bool | None = None

    memory: int | None = None
    growth: float | None = None  # for each step, or for each batch if it makes no steps
    shared_memory: Sequence[int] | None = None

    @property
    def is_a_rank(self) -> bool:
        return self.rank is not None and self.worker is None

    @property
    def name(self) -> str:
        if self.worker is not None:
            return f"worker {self.worker}" + ("" if self.rank is None else f" of rank {self.rank}")
        if self.is_a_rank:
            return f"rank {self.rank}"
        return "the launcher" if self.is_a_launcher else "the program" if self.is_first else f"process {self.pid}"

    @property
    def signal(self) -> int | None:
        return -self.status if self.status is not None and self.status < 0 else None

    @property
    def has_crashed(self) -> bool:
        """Or has been killed: by any signal other than one that asks it to stop."""
        return self.signal is not None and self.signal not in TO_STOP

    @property
    def has_vanished(self) -> bool:
        """It has ended without Python's exit, and its parent took its status before we could see it."""
        return self.has_ended and self.status is None and not self.has_exited

    @property
    def has_finished(self) -> bool:
        return self.has_ended and not self.is_in_trouble

    @property
    def has_timed_out(self) -> bool:
        return self.has_anothers_error and bool(re.search("imed? ?out", (self.error or {})["text"]))

    @property
    def has_own_error(self) -> bool:
        return self.error is not None and not self.is_for_a_signal and not self.has_anothers_error

    @property
    def has_anothers_error(self) -> bool:
        return self.error is not None and (self.error["is_about_a_peer"] or self.error["is_about_a_worker"])

    @property
    def is_in_trouble(self) -> bool:
        """A loader ends its own workers with SIGTERM, and a pool its processes."""
        if self.is_a_rank or self.is_first:
            return bool(self.error or self.is_for_a_signal or self.status or self.has_vanished)
        has_quit = self.worker is not None and (self.status or 0) > 0 and not self.has_exited
        return has_quit or self.has_crashed

    @property
    def latest_loop(self) -> Loop | None:
        return Loop(*self.loops[0]) if self.loops else None
