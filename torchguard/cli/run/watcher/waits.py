"""Compares the ranks: who waits in which collective, for whom, and whether their calls can match."""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple, Sequence

from ..record import Loop
from .places import Location
from .status import ProcessStatus

# By what its name holds once the underscores are gone. The first that fits counts.
_KINDS = "barrier reduce_scatter sparse_all_reduce all_reduce all_gather all_to_all broadcast reduce gather scatter"
# The tensors that have the same number of elements on every rank.
_ALIKE = {
    "all_reduce": "inputs",
    "broadcast": "inputs",
    "reduce": "inputs",
    "reduce_scatter": "inputs",
    "all_gather": "outputs",
}


def kind_of(call: dict[str, Any]) -> str | None:
    name = call["op"].replace("_", "")
    return next((kind for kind in _KINDS.split() if kind.replace("_", "") in name), None)


def _load_of(call: dict[str, Any]) -> tuple[int, str] | None:
    which = _ALIKE.get(kind_of(call) or "")
    return (sum(map(math.prod, call[which])), call["dtype"]) if which and call[which] else None


class Wait(NamedTuple):
    """A collective that some rank has open."""

    members: Sequence[int]
    calls: dict[int, dict[str, Any]]  # by rank
    absent: list[int]

    @property
    def waiting(self) -> list[int]:
        return [rank for rank, call in self.calls.items() if call["is_open"]]

    def difference(self, ranks: Sequence[int] | None = None) -> str | None:
        calls = [self.calls[rank] for rank in (self.calls if ranks is None else ranks)]
        if len(set(map(kind_of, calls)) - {None}) > 1:
            return "kind"
        loads = [load for load in map(_load_of, calls) if load]
        if len({size for size, _ in loads}) > 1:
            return "size"
        return "dtype" if len({dtype for _, dtype in loads}) > 1 else None


def waits_among(ranks: dict[int, ProcessStatus]) -> list[Wait]:
    found: dict[tuple[Any, ...], Wait] = {}
    for rank in ranks.values():
        for key, group in (rank.collectives or {}).items():
            call, listed = group["calls"][-1], group["members"]
            identity = key, call["number"], str(listed)
            if call["is_open"] and listed and identity not in found:
                members = range(rank.size or 0) if listed == "all" else listed
                found[identity] = _wait_for(key, call["number"], listed, members, ranks)
    return list(found.values())


def _wait_for(key: str, number: int, listed: Any, members: Sequence[int], ranks: dict[int, ProcessStatus]) -> Wait:
    calls: dict[int, dict[str, Any]] = {}
    absent, unknown = [], []
    for member in members:
        rank = ranks.get(member)
        group = (rank.collectives or {}).get(key) if rank else None
        if rank is None or rank.collectives is None or (group and group["members"] not in (None, listed)):
            unknown.append(member)
        elif group is None or group["last"] < number:
            absent.append(member)
        else:
            calls.update((member, call) for call in group["calls"] if call["number"] == number)
    # If it had entered, a collective that all the others have entered too would have run without it holding the GIL.
    if len(unknown) == 1 and not absent and _is_elsewhere(ranks.get(unknown[0])):
        absent = unknown
    return Wait(members, calls, absent)


def _is_elsewhere(rank: ProcessStatus | None) -> bool:
    if rank is None or (rank.has_ended and rank.status != 0 and not rank.place):
        return False
    place = Location(*rank.place) if rank.place else None
    return rank.status == 0 or (place is not None and not place.is_in_backward and not place.is_in_distributed)


def _passes(loop: Loop) -> Iterator[tuple[int, int, bool]]:
    yield loop.number, loop.batches, bool(loop.has_run_out)
    if loop.previous_length >= 0:
        yield loop.number - 1, loop.previous_length, True


def shared_loop(other: ProcessStatus, waiting: ProcessStatus) -> Loop | None:
    """The other's latest pass of the loop that the waiting rank is in."""
    own = waiting.latest_loop
    is_in_backward = bool(waiting.place and Location(*waiting.place).is_in_backward)  # accelerate reads a batch ahead
    if own is None or (own.has_run_out and not is_in_backward):
        return None
    return next((Loop(*loop) for loop in other.loops if Loop(*loop).site == own.site), None)


def shorter_pass(other: ProcessStatus, waiting: ProcessStatus) -> int | None:
    """The length of a pass of that loop that ran out sooner for the other."""
    theirs, own = shared_loop(other, waiting), waiting.latest_loop
    if theirs is None or own is None or not (theirs.has_run_out or theirs.number > own.number):
        return None
    had = {number: batches for number, batches, _ in _passes(own)}
    shorter = (length for n, length, has_run_out in _passes(theirs) if has_run_out and had.get(n, 0) > length)
    return next(shorter, None)


def finished_sooner(other: ProcessStatus, waiting: ProcessStatus, is_elsewhere: bool) -> int | None:
    """The length of the very pass that the waiting rank is still in, if the other has finished it.

    A loader that reads ahead runs out during the last step. So if both have, the other must be known to have left.
    """
    theirs, own = shared_loop(other, waiting), waiting.latest_loop
    if theirs is None or own is None or theirs.number != own.number or not theirs.has_run_out:
        return None
    return theirs.batches if is_elsewhere or not own.has_run_out else None
