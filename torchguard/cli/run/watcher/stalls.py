"""The words for a job that does not move: a line for each place, and the cause where the facts settle it."""

from __future__ import annotations

import math
from typing import Any, Iterator, Sequence

from ....messages.amounts import counted
from . import waits, wording
from .places import Location
from .status import ProcessStatus
from .waits import Wait
from .wording import Row, ranks_named, sentence_about

_DOING = {"GIL": "holds the GIL", "stopped": "is stopped", "idle": "is idle", "busy": "is busy"}
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32", "Byte": "uint8"}

_LACK_OF_SHARED_MEMORY = (
    "That batch will never arrive. Give the job more shared memory (Docker's --shm-size), "
    "or lower num_workers or prefetch_factor."
)
_LOST_BATCH = "That batch will never arrive. The worker has printed its error in full."
_HIDDEN_ERROR = "Start with the error of {}. It has not been shown, since the code that handles it is still waiting."
_UNEVEN_BATCHES = "The ranks have different numbers of batches. Give each the same number, as DistributedSampler does."
_OR_JOIN = " If DDP makes all of the loop's collectives, `with model.join():` around it works too."
_OTHER_LINES = (
    "These calls come from different lines. Look for a branch that only some ranks took. If they are meant to meet, "
    "give them the same {}."
)
_AWAITED_WORKER = "The loader waits for {}, which is stuck or slow at that line."
_OTHER_ORDERS = "Each waits for the other in another group. Make these collectives in the same order on every rank."
_FEWER_COLLECTIVES = (
    "finished that loop with fewer collectives. Look for a batch that was skipped there alone, as by `continue`, "
    "or for a branch that only the others took."
)
_TIMEOUT = "If {} should take that long there, raise the process group's timeout. If not, start at that line."
_HIDDEN_OR_HARMLESS = (
    "If the error that {} is handling is a real fault, start there. If it is expected, that rank is slow or stuck at "
    "its line, and a slow one needs a longer timeout for the process group."
)
_ALL_PRESENT_ALIKE = "Every rank has entered it, and none has finished. Look at the devices and the links between them."
_ALL_PRESENT = {
    **dict.fromkeys(("broadcast", "scatter"), "Every rank has entered it. Check that all give the same `src`."),
    **dict.fromkeys(("reduce", "gather"), "Every rank has entered it. Check that all give the same `dst`."),
    "all_to_all": "Every rank has entered it. Check that each expects the sizes that the others send.",
}


class Stall:
    def __init__(self, processes: Sequence[ProcessStatus]) -> None:
        self._processes = processes
        by_rank = sorted(processes, key=lambda each: each.rank or 0)
        self.ranks = {each.rank: each for each in by_rank if each.rank is not None and each.is_a_rank}
        found = waits.waits_among(self.ranks)
        self.waits = [wait for wait in found if wait.difference()] or found  # the others follow from a mismatch
        self._has_timed_out = any(each.has_timed_out for each in processes)
        self.workers = [each for each in processes if self._holds_up_its_loader(each)]

    def _owner_of(self, worker: ProcessStatus) -> ProcessStatus | None:
        owners = (each for each in self._processes if each.awaits and each.rank == worker.rank)
        return next((each for each in owners if worker.pid in (each.awaits or {})["workers"]), None)

    def _holds_up_its_loader(self, worker: ProcessStatus) -> bool:
        owner = self._owner_of(worker) if worker.worker is not None else None
        if owner is None or owner.awaits is None:
            return False
        is_awaited = owner.awaits["from"] == worker.pid and owner.quiet > 1
        return bool(worker.lost) or (worker.quiet > 1 and (worker.is_loading or is_awaited))

    def _lost_batches(self) -> Iterator[ProcessStatus]:
        for worker in self.workers:
            owner = self._owner_of(worker)
            awaits = owner and owner.awaits
            if worker.lost and awaits and (awaits["batch"], awaits["from"]) == (worker.lost["batch"], worker.pid):
                yield worker

    def proof(self) -> str | None:
        """What shows that the job cannot go on, however long it is given, as a text that stays the same meanwhile."""
        for wait in self.waits:
            waiting = [rank for rank in wait.waiting if not self.ranks[rank].has_ended and not self.ranks[rank].error]
            has_gone = any(self.ranks[rank].status == 0 for rank in wait.absent)
            if waiting and (wait.difference(waiting) in ("kind", "size") or has_gone):
                return f"collective {wait.calls[waiting[0]]['number']}"
        return next((f"batch of {worker.pid}" for worker in self._lost_batches()), None)

    def rows(self, processes: Sequence[ProcessStatus] | None = None) -> list[Row]:
        programs = [each for each in self._processes if each.worker is None] if processes is None else processes
        involved = {rank for wait in self.waits for rank in wait.calls}
        in_order = sorted(programs, key=lambda each: (each.rank not in involved, each.rank or 0))
        rows = [(each, self._about(each)) for each in in_order]
        return rows + [(worker, self._about_a_worker(worker)) for worker in self.workers]

    def _about(self, process: ProcessStatus) -> str:
        rank = process.rank if process.is_a_rank else None
        entered = [wait for wait in self.waits if rank in wait.waiting or (rank in wait.calls and wait.difference())]
        missed = [wait for wait in self.waits if rank in wait.absent]
        if entered and rank is not None:
            lines = self._in_a_collective(process, entered[0], entered[0].calls[rank])
        elif missed:
            what = "it" if len(self.waits) == 1 else f"the collective of {ranks_named(missed[0].waiting)}"
            lines = [
                " ".join([f"never entered {what}.", *self._about_its_loader(process), f"It {self._doing(process)}"])
            ]
        else:
            lines = [self._doing(process)]
        if process.error and process.has_anothers_error and not process.has_timed_out and not entered:
            lines.append(f"It failed with {process.error['text']}")
        if handled := hidden_error(process):
            lines.append(f"It is handling {wording.error_with_place(handled)}")
        return "\n".join(lines)

    def _in_a_collective(self, process: ProcessStatus, wait: Wait, call: dict[str, Any]) -> list[str]:
        place, present = _issued_at(process, call), Location(*process.place) if process.place else None
        is_in_a_step = place is not None and place.is_in_backward
        words = f"{'in' if call['is_open'] else 'past'} {waits.kind_of(call) or call['op']}"
        words += f" of step {process.steps + 1}" if is_in_a_step else wording.after_steps(process)
        if wait.difference() in ("size", "dtype"):
            shape: list[int] = next(iter(call["inputs"]), [])
            dtype = _DTYPES.get(call["dtype"], str(call["dtype"]).lower())
            words += f", with {dtype}{shape} ({counted(math.prod(shape), 'element')})"
        if wait.absent and len(self.waits) > 1:
            words += f", waiting for {ranks_named(wait.absent)}"
        lines = [words + (f", at {place.words}" if place else "")]
        if wait.difference():
            lines += self._about_its_loader(process)
        if present and (not place or present.words != place.words) and not process.error:
            lines.append(f"It has gone on to {present.words}")
        return lines

    def _about_its_loader(self, process: ProcessStatus) -> list[str]:
        """Only if it is the loop that a waiting rank is still in."""
        is_elsewhere = process.has_ended or any(wait.difference() for wait in self.waits)
        for waiting in self._some_waiting():
            shorter = waits.shorter_pass(process, waiting)
            length = waits.finished_sooner(process, waiting, is_elsewhere) if shorter is None else shorter
            if length is not None and self._call_of(waiting) != self._call_of(process):
                return [f"Its loader ran out after {counted(length, 'batch')}."]
        return []

    def _call_of(self, process: ProcessStatus) -> object:
        calls = (wait.calls[process.rank] for wait in self.waits if process.rank in wait.waiting)
        return next(((call["op"], call["place"]) for call in calls), None)

    def _some_waiting(self) -> list[ProcessStatus]:
        """One for each collective and kind of call."""
        by_kind = {
            (id(wait), str(self._call_of(self.ranks[rank]))): rank for wait in self.waits for rank in wait.waiting
        }
        return [self.ranks[rank] for rank in by_kind.values()]

    def _about_a_worker(self, worker: ProcessStatus) -> str:
        if not worker.lost:
            return self._doing(worker)
        what = "put a batch in shared memory" if worker.lost["is_of_shm"] else "hand over a batch"
        use = f"\n{wording.shared_memory(worker)}." if worker.lost["is_of_shm"] and worker.shared_memory else ""
        return f"could not {what}: {worker.lost['why']}{use}"

    def cause(self) -> str | None:
        for worker in self._lost_batches():
            return _LACK_OF_SHARED_MEMORY if (worker.lost or {})["is_of_shm"] else _LOST_BATCH
        for wait in self.waits:
            handling = list(filter(hidden_error, self._odd_ones_of(wait)))
            if handling and len(handling) < len(wait.members) and _is_in_its_call(handling[0]):
                return _HIDDEN_ERROR.format(handling[0].name)
        stuck = [worker for worker in self.workers if not worker.lost]
        of_a_worker = _AWAITED_WORKER.format(wording.names_of(stuck)) if len(stuck) == 1 else None
        return next(filter(None, map(self._cause_of, self.waits)), of_a_worker)

    def _odd_ones_of(self, wait: Wait) -> list[ProcessStatus]:
        return [self.ranks[rank] for rank in (*wait.absent, *(wait.calls if wait.difference() else ()))]

    def _cause_of(self, wait: Wait) -> str | None:
        difference, odd = wait.difference(), self._odd_ones_of(wait)
        waiting = self._some_waiting()
        if any(waits.shorter_pass(other, each) is not None for other in odd for each in waiting):
            is_ddps = any(each.place and Location(*each.place).is_in_backward for each in waiting)
            return _UNEVEN_BATCHES + _OR_JOIN * is_ddps
        if finished := list(filter(self._about_its_loader, odd)):
            return sentence_about(finished, _FEWER_COLLECTIVES)
        if difference == "kind":
            return (
                "These calls cannot match. Every rank of a group has to make the same collectives, in the same order."
            )
        lines = {place.words for rank, call in wait.calls.items() if (place := _issued_at(self.ranks[rank], call))}
        if difference and len(lines) > 1:
            return _OTHER_LINES.format(difference)
        if difference:
            is_a_gather = difference == "size" and waits.kind_of(wait.calls[wait.waiting[0]]) == "all_gather"
            cure = " For results of different lengths, use all_gather_object." * is_a_gather
            return f"Every rank has to give this collective a tensor of the same {difference}.{cure}"
        return self._cause_of_an_absence(wait, odd) if odd else self._cause_with_all_present(wait)

    def _cause_of_an_absence(self, wait: Wait, absent: list[ProcessStatus]) -> str | None:
        in_others = [other for other in self.waits if other is not wait and {*other.waiting} & {*wait.absent}]
        is_blocked = all(
            map(_is_in_its_call, (self.ranks[rank] for each in (wait, *in_others) for rank in each.waiting))
        )
        if is_blocked and any({*other.absent} & {*wait.waiting} for other in in_others):
            return _OTHER_ORDERS
        if in_others:
            return None
        if ended := list(filter(self._had_left, absent)):
            return sentence_about(
                ended, "ended without making this collective, which every rank of its group has to make."
            )
        if handling := list(filter(hidden_error, absent)):
            return _HIDDEN_OR_HARMLESS.format(handling[0].name)
        return _TIMEOUT.format(ranks_named(wait.absent)) if self._has_timed_out and not self.workers else None

    def _cause_with_all_present(self, wait: Wait) -> str | None:
        if not len(wait.waiting) == len(wait.members) > 1 or len(self.waits) > 1:
            return None
        return _ALL_PRESENT.get(waits.kind_of(wait.calls[wait.waiting[0]]) or "", _ALL_PRESENT_ALIKE)

    def _had_left(self, process: ProcessStatus) -> bool:
        """One that was still at work when the others timed out may have finished since."""
        return process.status == 0 and not (self._has_timed_out and process.place)

    def _doing(self, process: ProcessStatus) -> str:
        if self._had_left(process):
            return f"ended with status 0{wording.after_steps(process)}"
        is_waiting = process.awaits is not None and process.awaits["is_main"]
        verb = "waits for a batch" if is_waiting else _DOING.get(process.activity or "")
        if not process.is_place_exact and process.place and not verb:
            doing = f"was last seen at {Location(*process.place).words}"
        else:
            doing = (verb or ("is" if process.place else "has left no stack")) + wording.situation(process)
        return f"has done {progress}, and {doing}" if (progress := wording.progress_of(process)) else doing


def hidden_error(process: ProcessStatus) -> dict[str, Any] | None:
    """One that it is handling, or was handling when a collective failed."""
    error = process.handling or (process.error or {}).get("during")
    return error if error and not error["is_about_a_peer"] else None


def _issued_at(process: ProcessStatus, call: dict[str, Any]) -> Location | None:
    """The recorder may have no stack, as for autograd's threads."""
    place = call["place"] or (process.place if call["is_open"] and _is_in_its_call(process) else None)
    return Location(*place) if place else None


def _is_in_its_call(process: ProcessStatus) -> bool:
    """After an asynchronous collective it is free to make the others."""
    place = Location(*process.place) if process.place else None
    return place is not None and (place.is_in_distributed or place.is_in_backward)
