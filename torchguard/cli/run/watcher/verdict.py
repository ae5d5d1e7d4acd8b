"""How a job has ended, and the words for that."""

from __future__ import annotations

import math
import signal
from typing import NamedTuple, Sequence

from ....messages.amounts import duration
from . import stalls, wording
from .stalls import Stall
from .status import SIGKILL, TO_STOP, ProcessStatus
from .system import signal_name
from .wording import Row

_SECONDS_AT_ONCE = 2  # a launcher takes longer than this to resort to SIGKILL
_SECONDS_TO_HEAR = 0.5  # `run` may learn of a signal for the whole group after a process has died of it
_SHORTEST_STALL, _LONG_WAIT = 2, 10  # seconds
_LAUNCHERS_ERRORS = (
    "ChildFailedError",
    "BrokenProcessPool",
    "ProcessRaisedException",
    "ProcessExitedException",
    "CalledProcessError",
)


class Received(NamedTuple):
    """The latest signal to stop that `run` has had."""

    number: int
    time: float


def outcome_of(process: ProcessStatus, received: Received | None) -> str:
    status = process.status
    if status == 0 or (status is None and process.has_exited and not process.error):
        return "terminated" if process.is_for_a_signal else "finished"
    if process.has_crashed:
        return "failed"
    since_the_signal = (process.trouble_at or 0) - received.time if received else math.inf
    is_after_the_signal = -_SECONDS_TO_HEAR < since_the_signal < _LONG_WAIT and not process.has_timed_out
    if process.has_own_error or (process.has_anothers_error and not is_after_the_signal):
        return "failed"
    is_as_shells_say_it = received is not None and status == 128 + received.number
    is_unknown = status is None or process.has_anothers_error
    was_stopped = (
        process.signal or process.is_for_a_signal or is_as_shells_say_it or (is_unknown and is_after_the_signal)
    )
    return "terminated" if was_stopped else "failed"


def only_relays_a_failure(process: ProcessStatus) -> bool:
    if process.error is None or process.is_for_a_signal:
        return process.is_a_launcher
    return bool(process.error["text"].startswith(_LAUNCHERS_ERRORS))


def at_work(processes: Sequence[ProcessStatus]) -> list[ProcessStatus]:
    """Where there are ranks, the other processes only launch or serve them. Of several jobs, the one in trouble."""
    ranks = [each for each in processes if each.is_a_rank]
    if all(each.has_finished for each in ranks):
        return [each for each in processes if not each.is_a_launcher and not each.is_a_rank]
    jobs = [each for each in ranks if each.job is not None]
    job = max(jobs, key=lambda each: (each.is_in_trouble, not each.has_ended, each.quiet)).job if jobs else None
    return [each for each in processes if each.worker is not None or (each.is_a_rank and each.job in (job, None))]


def unknown_ranks(processes: Sequence[ProcessStatus]) -> str | None:
    missing = set(range(max((each.size or 0 for each in processes), default=0))) - {each.rank for each in processes}
    return f"Nothing is known here of {wording.ranks_named(missing)}." if missing else None


def while_running(headline: str, processes: Sequence[ProcessStatus]) -> str:
    stall = Stall(processes)
    return wording.table(headline, stall.rows(), unknown_ranks(processes), stall.cause())


class JobEnd:
    """`first` is the process that `run` started, whether or not it has a record."""

    def __init__(self, first: ProcessStatus, processes: Sequence[ProcessStatus], received: Received | None) -> None:
        self.first, self._received, self._all = first, received, processes
        self._working = at_work(processes) or list(processes)  # a launcher may wait for the other machines
        troubles = [each.trouble_at for each in processes if each.is_in_trouble and each.trouble_at]
        self._trouble_at = min(troubles, default=first.trouble_at or 0)
        others = [each for each in processes if not each.is_a_rank and each not in self._working]
        self.causes = sorted(filter(self._is_a_cause, [*self._working, *others]), key=lambda each: each.trouble_at or 0)
        self.outcome = self._outcome()

    def _was_signalled_before(self, process: ProcessStatus) -> bool:
        own = self.first.trouble_at if self.first.is_for_a_signal or self.first.signal in TO_STOP else None
        times = [time for time in (self._received and self._received.time, own) if time]
        return any(time <= (process.trouble_at or 0) + _SECONDS_TO_HEAR for time in times)

    def _is_a_cause(self, process: ProcessStatus) -> bool:
        if process.is_a_rank and (process.size or 2) > 1 and process.has_own_error:
            return True
        is_earliest = (process.trouble_at or 0) <= self._trouble_at + _SECONDS_AT_ONCE
        if process.signal == SIGKILL:
            is_meant = self._was_signalled_before(process) or self._may_be_its_parents_doing(process)
            return bool(process.is_an_oom_kill) or (is_earliest and not is_meant)
        if process.has_crashed:
            return not process.error  # gloo may abort as a failed process exits
        if process.worker is not None:
            return process.is_in_trouble
        is_of_a_launcher = process.is_a_rank and not process.is_first and not process.has_anothers_error
        if not is_of_a_launcher or not process.is_in_trouble or self._was_signalled_before(process):
            return False
        # A launcher ends the other ranks with SIGTERM once one has failed.
        earlier = (each for each in self._all if each.is_in_trouble and not each.has_anothers_error)
        is_first = not any((each.trouble_at or 0) < (process.trouble_at or 0) for each in earlier)
        is_stopped = process.signal is not None or process.is_for_a_signal or process.has_vanished
        is_first &= not any(each.has_timed_out for each in self._working)
        return not is_stopped or (is_first and (process.trouble_at or 0) <= self._trouble_at)

    def _may_be_its_parents_doing(self, process: ProcessStatus) -> bool:
        """Programs kill their own helpers. If the parent has then neither hung nor complained, it did not mind."""
        parent = next((each for each in self._all if each.pid == process.parent), None)
        if (
            parent is None
            or process.is_a_rank
            or process.worker is not None
            or parent.is_a_launcher
            or not parent.has_exited
        ):
            return False
        return not (
            parent.is_for_a_signal or parent.has_anothers_error or (parent.error and only_relays_a_failure(parent))
        )

    def _outcome(self) -> str:
        own = outcome_of(self.first, self._received)
        ranks = [each for each in self._working if each.is_a_rank]
        if own == "terminated" and self.first.status and any(each in self.causes for each in ranks):
            return "failed" if any(outcome_of(each, None) == "failed" for each in self.causes) else own
        is_a_wrapper = self.first.signal is None and only_relays_a_failure(self.first) and not self.causes
        was_stopped = any(each.is_for_a_signal or each.signal in TO_STOP for each in self._all if each.worker is None)
        return "terminated" if own == "failed" and is_a_wrapper and was_stopped and self._received else own

    def _signal(self) -> int | None:
        """The one that has ended a job that was terminated or killed."""
        if self.first.signal and (self.outcome == "terminated" or self.first.signal == SIGKILL):
            return self.first.signal
        return self._received.number if self._received and self.outcome == "terminated" else None

    def verdict(self) -> str | None:
        is_hidden = not self.first.pid and any(each.is_a_rank and each.is_in_trouble for each in self._working)
        if (self.outcome == "finished" and not is_hidden) or not self._all:  # as by a shell's `torchrun ... | tee`
            return None
        stall = Stall(self._working)
        if self.causes:
            return self._about_the_causes(stall)
        if self.outcome == "terminated" or self._signal():
            return self._about_a_signal(stall)
        failed = [each for each in self._working if each.has_anothers_error]
        if not failed or not (stall.workers or len(stall.ranks) > 1 or unknown_ranks(self._working)):
            return None
        late = [each for each in failed if each.has_timed_out]
        event = f"{wording.names_of(late)} timed out." if late else f"{wording.names_of(failed)} failed."
        return while_running(self._headline(event), self._working)

    def _time_stuck(self) -> float | None:
        quiet = min((each.quiet for each in self._working), default=0.0)
        usual = max((each.usual_pause for each in self._working), default=0.0)
        is_stuck = quiet > max(_SHORTEST_STALL, 3 * usual) and any(each.has_ever_moved for each in self._working)
        is_at_work = all(each.activity == "busy" for each in self._working)  # in steps that are not counted, perhaps
        return quiet if is_stuck and not (is_at_work and not Stall(self._working).waits) else None

    def _headline(self, event: str) -> str:
        seconds = self._time_stuck()
        return f"the job had made no progress for {duration(seconds)} when {event}" if seconds else event

    def _about_a_signal(self, stall: Stall) -> str | None:
        number, is_stuck = self._signal(), self._time_stuck() is not None
        name = "Ctrl-C" if number == signal.SIGINT else signal_name(number) if number else "a signal"
        programs = [each for each in self._working if each.worker is None]
        is_held_up = _is_held_up(stall, _SHORTEST_STALL) or any(map(stalls.hidden_error, programs))
        is_ctrl_c = number == signal.SIGINT or (number is None and self.first.error is not None)
        if is_ctrl_c and not is_held_up and not (is_stuck and len(programs) > 1):
            return None  # the traceback says all
        if self.first.signal is None and not self.first.is_a_launcher and not is_held_up and not is_stuck:
            return None  # it has dealt with the signal in its own way
        if not is_stuck and not is_held_up:
            stall.waits, stall.workers = [], []  # those of an ordinary step
        recent = (each for each in self._working if each.quiet <= max(_SHORTEST_STALL, 3 * each.usual_pause))
        is_moving = not is_held_up and any(each.has_ever_moved for each in recent)
        headline = self._headline(f"{name} ended it.") if is_stuck else f"{name} ended the job"
        headline += "" if is_stuck else " while it was making progress." if is_moving else "."
        memory = (
            None if stall.waits or stall.workers or (is_stuck and len(programs) > 1) else _about_the_largest(programs)
        )
        return wording.table(headline, stall.rows(), unknown_ranks(self._working), stall.cause(), memory)

    def _about_the_causes(self, stall: Stall) -> str | None:
        deaths = [each for each in self.causes if each.signal or each.has_vanished]
        if (
            self.first.has_own_error
            and not self.first.is_a_rank
            and not only_relays_a_failure(self.first)
            and not deaths
        ):
            return None  # the program went on from them, and then failed by itself
        first = self.causes[0]
        alike = [each for each in self.causes if _fate(each) == _fate(first)]
        followers = [each for each in self._working if each.has_anothers_error and each not in self.causes]
        headline = f"{wording.names_of(alike)} {_fate(first, is_first=bool(followers))}."
        is_a_mismatch = any(wait.difference() for wait in stall.waits)
        # NCCL's watchdog aborts the ranks that wait, and a scheduler may end another machine's ranks before ours.
        had_waited = _is_held_up(stall, _SHORTEST_STALL if first.signal in TO_STOP else _LONG_WAIT)
        rows: list[Row] = [
            (each, _fate(each) if is_a_mismatch and each.signal else about_a_cause(each)) for each in self.causes
        ]
        if is_a_mismatch or had_waited:
            rows += stall.rows([each for each in self._working if each.worker is None and not each.has_own_error])
        rows += [(each, "failed as a consequence") for each in followers if not each.has_timed_out]
        if len(rows) == 1:
            headline = f"{first.name} {rows.pop()[1]}"
        closing = [stall.cause()] if is_a_mismatch else [_about_the_largest(deaths), _about_oom(deaths)]
        closing += [stall.cause()] * (had_waited and not is_a_mismatch)
        if self.outcome == "terminated" and (number := self._signal()) and self._received:
            seconds = self._received.time - (first.trouble_at or 0)
            closing += [f"{signal_name(number)} ended the job {duration(seconds)} later."] * (seconds > _SHORTEST_STALL)
        return wording.table(self._headline(headline) if had_waited else headline, rows, *closing)


def _is_held_up(stall: Stall, seconds: float) -> bool:
    """Whether a rank has waited that long in a collective, or a loader for a worker."""
    waiting = [stall.ranks[rank] for wait in stall.waits for rank in wait.waiting]
    return any(each.quiet > seconds or each.lost for each in (*waiting, *stall.workers))


def _fate(process: ProcessStatus, is_first: bool = False) -> str:
    first = " first" * is_first
    if process.has_own_error:
        return f"failed{first}"
    if process.signal:
        return f"died{first}{',' * is_first} of {signal_name(process.signal)}"
    if process.status is not None:
        return f"exited{first} with status {process.status}"
    return f"was told to stop{first}" if process.is_for_a_signal else f"died{first}, of a signal or by os._exit()"


def about_a_cause(process: ProcessStatus) -> str:
    if process.has_own_error and process.error:
        return f"failed{wording.after_steps(process)} with {wording.error_with_place(process.error)}"
    is_late = process.has_exited and process.signal is not None
    return f"{_fate(process)}{' as it was exiting' * is_late}{wording.situation(process, wording.after_steps(process))}"


def _about_the_largest(processes: Sequence[ProcessStatus]) -> str | None:
    largest = max(processes, key=lambda each: each.memory or 0, default=None)
    if largest is None or (memory := wording.memory_of(largest)) is None:
        return None
    shared = f" {wording.shared_memory(largest)}." if largest.shared_memory else ""
    return wording.sentence_about([largest], f"{memory}.{shared}")


def _about_oom(deaths: Sequence[ProcessStatus]) -> str | None:
    if any(each.is_an_oom_kill for each in deaths if each.signal in (SIGKILL, None)):
        return "The kernel counted a kill at that time: the job or its machine ran out of memory."
    if any(each.is_an_oom_kill is False for each in deaths if each.signal == SIGKILL):
        return "The kernel counted no kill for lack of memory. Look for a limit in your scheduler's log."
    return None
