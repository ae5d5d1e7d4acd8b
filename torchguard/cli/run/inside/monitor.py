"""Keeps this process's record up to date, from its start to its end."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import math
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import zlib
from typing import Any, Callable

from .... import failures
from ....messages.text import first_line
from ....runtime import internals, job, stack
from ....runtime.excepthooks import excepthooks, uncaught_error
from ....runtime.installed import BUILD
from ....runtime.patching import Patches
from ....state.flags import RunOptions
from ....state.internal_errors import attempt, unless_it_fails
from .. import record, tasks
from ..record import RecordFiles
from . import ending, snapshots, stacks
from .heartbeat import Heartbeat
from .progress import ProgressCounters
from .ranks import Rank, own_command

_TASK = "watching the job"
_LONGEST_PAUSE = 1.5  # seconds without a collective, after which the Flight Recorder is read
_SECONDS_FOR_A_BEAT = 0.125
_BEATS_FOR_A_LOOK = 4
_BEATS_WHILE_IT_MOVES = 8
_BEATS_FOR_AN_ERROR = 16


class Monitor(failures.Observer):
    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._progress, self._stacks, self._patches = ProgressCounters(), stacks.StackDumps(), Patches()
        self.rank = Rank()
        self._left_for_a_fork = False
        self._begin_anew()

    def _begin_anew(self) -> None:
        self._files: RecordFiles | None = None
        self._state: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._heartbeat = Heartbeat(lambda: attempt(self._beat, _TASK), _SECONDS_FOR_A_BEAT)
        self._log: snapshots.CollectiveLog | None = None
        self._counts: tuple[list[int], list[int]] = [], []
        self._position = self._still_beats = self._looks_without_a_collective = 0
        self._is_aborting = False
        self.at_each_look: Callable[[], None] = lambda: None

    def start(self) -> None:
        self.ending = ending.Ending(has_a_report_file=bool(self._options.report_file))
        self.ending.watch_exits()
        failures.observers.append(self)
        if self._options.folder is None or self._options.machine != record.this_machine():
            return
        self._progress.install(self._patches)
        self._patches.wrap(*internals.loaders.WORKER_SIGNALS, self._become_a_worker)
        if hasattr(internals.collectives.C10D, internals.collectives.SET_DEFAULT_GROUP):
            self._patches.wrap(internals.collectives.C10D, internals.collectives.SET_DEFAULT_GROUP, self._set_group)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._pause, after_in_parent=self._resume, after_in_child=self._leave_the_parent)
        multiprocessing.util.register_after_fork(self, Monitor._open_in_a_child)
        atexit.register(self._at_exit)
        self._open()

    def is_watched(self) -> bool:
        return self._files is not None and os.path.exists(self._files.state)

    def published_rank(self) -> int | None:
        """For our own thread, which must not ask a group that the program may be destroying."""
        return self._state.get("rank")

    def publish(self, is_urgent: bool = False, **changes: Any) -> None:
        with self._lock:
            if self._files is not None and any(self._state.get(key) != value for key, value in changes.items()):
                self._state.update(changes)
                self._files.write_state(self._state, is_urgent)

    def _open(self) -> None:
        if self._files is not None or self._options.folder is None:
            return
        files = RecordFiles(self._options.folder, f"{os.getpid()}-{os.urandom(4).hex()}")
        try:
            self._progress.count_in(files.map_new_counters())
            self._stacks.start(files.stacks)
        except (OSError, ValueError):  # the disk is full, or the job is over
            return files.remove()
        self._files = files
        self.publish(
            is_urgent=True,
            parent=os.getppid(),
            rank=self.rank.now(),
            starts_ranks=tasks.starts_ranks(own_command()) and not job.is_a_helper_process(),
            plumbing=stack.plumbing_folders(),
            dumps=self._stacks.descriptor,
        )
        self._heartbeat.start()

    def _pause(self) -> None:
        self._left_for_a_fork |= self._heartbeat.leave_before_a_fork()

    def _resume(self) -> None:
        if self._left_for_a_fork:
            self._left_for_a_fork = False
            self._heartbeat.start()

    def _leave_the_parent(self) -> None:
        """A bare fork may be about to exec, so it gets a record of its own only as a rank or under multiprocessing."""
        self._left_for_a_fork, self.rank = False, Rank(is_forked=True)
        self._begin_anew()
        self._progress.count_in(record.blank_counters())
        self._stacks.stop_watching_crashes()
        snapshots.allow_collections()

    def _open_in_a_child(self) -> None:
        multiprocessing.util.Finalize(None, self._at_the_end_of_a_child, exitpriority=99)
        attempt(self._open, _TASK)

    def _become_a_worker(self, set_handlers: Callable[[], None], _: Any, args: Any, kwargs: Any) -> None:
        with self._stacks.ahead_of_new_handlers():
            set_handlers()
        if (worker := internals.loaders.worker_starting_in(stack.frames())) is not None:
            self._progress.at_a_workers_pass = lambda: self.publish(lost=None)  # batches are numbered anew
            internals.loaders.on_a_lost_batch(worker, self._note_a_lost_batch)
            self.publish(True, worker=worker.number, rank=None, parent=worker.owner)

    def _note_a_lost_batch(self, number: int, error: BaseException) -> None:
        lost = {"batch": number, "why": first_line(error), "is_of_shm": internals.loaders.lacks_shared_memory(error)}
        self.publish(True, lost=self._state.get("lost") or lost)

    def _set_group(self, set_group: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
        if self._log is not None:
            attempt(self._log.note_the_groups, _TASK)
        set_group(*args, **kwargs)
        if ranks := job.rank_and_size():
            attempt(lambda: self._become_a_rank(size=ranks[1]), _TASK)

    def _become_a_rank(self, size: int) -> None:
        self._open()
        self._log, address = snapshots.CollectiveLog(size), unless_it_fails(internals.collectives.store_address)
        has_other_machines = os.environ.get("LOCAL_WORLD_SIZE") != str(size)
        is_shared = (
            has_other_machines and isinstance(address, tuple) and BUILD.release >= (2, 4)
        )  # as the watcher speaks
        facts = {"job": zlib.crc32(ascii(address).encode()), "size": size, "store": address if is_shared else None}
        self.publish(True, rank=self.rank.now(), collectives=None, **facts)
        # gloo aborts a rank whose sizes differ. The watcher needs faulthandler's word if the listener never returns.
        is_gloo = "gloo" in internals.collectives.backends() and internals.collectives.can_record_gloo()
        if size > 1 and is_gloo and self._stacks.sees_crashes():
            with self._stacks.ahead_of_new_handlers():
                excepthooks.listen_to_the_end()
            atexit.register(self._stacks.stop_watching_crashes)  # ahead of that listener's own removal

    def _beat(self) -> None:
        counters = self._progress.counters
        counters[record.BEAT] += 1
        thread = self._heartbeat.thread_id if self._stacks.takes_requests() else None
        if thread != self._state.get("thread"):
            if stacks.REQUEST:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, {stacks.REQUEST})
            self.publish(thread=thread)
        position, beat = record.position_of(counters), counters[record.BEAT]
        self._position, self._still_beats = position, (self._still_beats + 1) * (position == self._position)
        if self._still_beats % _BEATS_FOR_A_LOOK == 1 or beat % _BEATS_WHILE_IT_MOVES == 0:
            self._look_at_the_main_thread()
            self.at_each_look()
        if beat % _BEATS_FOR_A_LOOK == 0:
            self._look_at_collectives()

    def _look_at_the_main_thread(self) -> None:
        counters = self._progress.counters
        position, has_begun = record.position_of(counters), bool(counters[record.STEPS] or counters[record.BATCHES])
        with snapshots.no_collections():
            doing = snapshots.main_thread()
            last = self._state.get("doing", {})
            doing["handling"] = last["handling"] if last.get("position") == position else None
            if (
                self._still_beats % _BEATS_FOR_AN_ERROR == 2 * _BEATS_FOR_A_LOOK + 1
            ):  # seldom, since it is held meanwhile
                doing["handling"] = ending.being_handled()
        self.publish(doing={**doing, "position": position, "has_begun": has_begun})

    def _look_at_collectives(self) -> None:
        if self._log is None or self._state.get("error"):
            return
        counts = self._log.counts()
        self._progress.counters[record.COLLECTIVES] += counts[0] != self._counts[0]
        if counts != self._counts:
            self._counts, self._looks_without_a_collective = counts, 0
            self.publish(collectives=None)
            return
        self._looks_without_a_collective += 1
        pause = self._looks_without_a_collective * _BEATS_FOR_A_LOOK * _SECONDS_FOR_A_BEAT
        is_due = pause >= min(_LONGEST_PAUSE, (self._options.stall or math.inf) / 2)
        if is_due and self._state.get("collectives") is None and self._log.can_afford_a_reading():
            self._publish_collectives()

    def _publish_collectives(self, has_just_failed: bool = False) -> None:
        if self._log is not None:
            groups = unless_it_fails(lambda: self._log and self._log.read(has_just_failed))  # the GPU may be lost
            self.publish(True, collectives=groups if isinstance(groups, dict) else False)

    def before_explaining(self, error: BaseException) -> None:
        """At once, since the launcher is about to end this process if another has failed."""
        if error is uncaught_error():
            self._note_the_end(error)

    def saw_uncaught(self, error: BaseException) -> None:
        if error is uncaught_error():
            self._note_the_failure(error)

    def saw_unraised(self, error: BaseException) -> None:
        self.ending.of_a_kernel = self.ending.of_a_kernel or ending.in_full(error)
        self.publish(True, failure=self._state.get("failure") or self.ending.of_a_kernel)

    def saw_sigterm(self) -> None:
        self.ending.was_told_to_stop = True

    def saw_abort(self) -> None:
        """If it comes from a collective, the other ranks need time to read their recorders before they are ended."""
        self._is_aborting = True
        self._publish_collectives()
        is_waiting = any(group["calls"][-1]["is_open"] for group in (self._state.get("collectives") or {}).values())
        if is_waiting and snapshots.is_blocked_in_a_collective(threading.main_thread()):
            ctypes.PyDLL(None).sleep(int(2 * _LONGEST_PAUSE))  # with the GIL, so that the program cannot go on

    def _note_the_end(self, error: BaseException | None) -> None:
        if self._files is None or self._state.get("error"):
            return
        is_for_a_signal = self.ending.is_for_a_signal(error)
        brief = None if error is None else ending.in_brief(error)
        if not is_for_a_signal or not self._state.get("collectives"):
            self._publish_collectives(has_just_failed=brief is not None and brief["is_about_a_peer"])
        statuses = unless_it_fails(lambda: error and internals.collectives.statuses_in(error))
        facts = {"children": statuses if isinstance(statuses, dict) else None, "complaint": self.ending.complaint()}
        self.publish(True, error=brief, is_for_a_signal=is_for_a_signal, **facts)

    def _note_the_failure(self, error: BaseException | None) -> None:
        if error is not None and self._options.report_file and not ending.is_for_a_signal(error):
            self.publish(True, failure=ending.in_full(error))

    def _at_the_end_of_a_child(self) -> None:
        """multiprocessing calls this from a `finally`, and a forked child then runs no `atexit`."""
        error = sys.exc_info()[1]
        self._at_exit(error if isinstance(error, (Exception, KeyboardInterrupt)) else None)

    def _at_exit(self, error: BaseException | None = None) -> None:
        while self._is_aborting:  # the thread that aborts would never get the GIL again
            time.sleep(1)
        with contextlib.suppress(KeyboardInterrupt):
            self._heartbeat.stop()
        self._stacks.before_python_ends()
        error = error or self.ending.error()
        attempt(lambda: self._note_the_end(error), _TASK)
        attempt(lambda: self._note_the_failure(error), _TASK)
        self.publish(has_exited=True)
