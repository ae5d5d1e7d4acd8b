"""`torchguard doctor --verify`: each row's example on its device, plain and guarded, each in a process of its own."""

from __future__ import annotations

import enum
import multiprocessing
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Sequence

from ...reroute.known_bugs import Example, KnownBug
from ...state.flags import RUN_VARIABLE
from .. import say

_LANES = 4
_CONTEXT_GIB = 1


class Verdict(enum.Enum):
    CONFIRMED = "confirmed"
    NOT_REPRODUCED = "not reproduced"
    STILL_WRONG = "still wrong under the guard"
    SKIPPED = "skipped"


class State(enum.Enum):
    RIGHT = "right"
    WRONG = "wrong"
    FAILED = "failed"
    REFUSED = "refused"
    NO_MEMORY = "out of memory"
    TOO_SLOW = "too slow"
    NOT_RUN = "not run"


class Trial(NamedTuple):
    state: State
    detail: str = ""


def _try_both_sides(example: Example, backward: bool, device: str, guarded: bool, results: Connection) -> None:
    """In the new process. The safe side comes first, since the other may end the context."""
    for stream in (1, 2):  # a failed assert prints a line for each thread
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    warnings.simplefilter("ignore")
    import torch

    from ... import api
    from ...errors import UnsafeCallError
    from ...messages.text import first_line
    from ...reroute.examples import relative_error
    from ...runtime.device import is_out_of_memory

    torch.manual_seed(0)
    torch.set_num_threads(max(1, torch.get_num_threads() // _LANES))
    if guarded:
        api.enable()
    for n in (example.within, example.beyond):
        try:
            error = relative_error(example, n, backward, device)
            tolerance = 0.05 if "16" in example.dtype else 0.01
            results.send(Trial(State.RIGHT if error < tolerance else State.WRONG, f"relative error {error:.1e}"))
            torch.cuda.empty_cache()
        except Exception as failure:
            state = State.NO_MEMORY if is_out_of_memory(failure) else State.FAILED
            results.send(Trial(State.REFUSED if isinstance(failure, UnsafeCallError) else state, first_line(failure)))


def _run(context: Any, bug: KnownBug, guarded: bool, timeout: float) -> list[Trial]:
    results, sender = context.Pipe(duplex=False)
    arguments = bug.example, bug.backward, "cpu" if bug.on_cpu else "cuda", guarded, sender
    process = context.Process(target=_try_both_sides, args=arguments, daemon=True)
    process.start()
    sender.close()
    trials: list[Trial] = []
    try:
        while len(trials) < 2 and results.poll(timeout):
            trials.append(results.recv())
        trials.append(Trial(State.TOO_SLOW, f"no answer in {timeout:g} seconds"))
    except EOFError:
        trials.append(Trial(State.FAILED, "the process crashed"))
    process.kill()
    process.join()
    return [*trials, Trial(State.NOT_RUN)][:2]


def verdict_on(plain: Sequence[Trial], guarded: Sequence[Trial]) -> tuple[Verdict, str]:
    """Each holds the trial within the boundary, and the one beyond it."""
    if plain[0].state is not State.RIGHT:
        return Verdict.SKIPPED, f"the call within the boundary is {plain[0].state.value} too: {plain[0].detail}"
    for trial in guarded:
        if trial.state in (State.WRONG, State.FAILED):
            return Verdict.STILL_WRONG, trial.detail
        if trial.state in (State.NO_MEMORY, State.TOO_SLOW):
            return Verdict.SKIPPED, trial.detail
    if plain[1].state is State.TOO_SLOW:
        return Verdict.SKIPPED, plain[1].detail
    return Verdict.NOT_REPRODUCED if plain[1].state is State.RIGHT else Verdict.CONFIRMED, plain[1].detail


def about(bug: KnownBug) -> dict[str, str]:
    return {"device": "CPU" if bug.on_cpu else "GPU", "call": bug.call, "condition": bug.condition}


def verify(bugs: Sequence[KnownBug], free_gib: float, timeout: float) -> list[dict[str, Any]]:
    """Rows run side by side, as far as the card's memory allows."""
    for name in ("TORCHGUARD", RUN_VARIABLE):
        os.environ.pop(name, None)
    context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    context.set_forkserver_preload(["torch"])
    room, left, done = threading.Condition(), [free_gib], []

    def verify_row(bug: KnownBug) -> dict[str, Any]:
        needed = 0 if bug.on_cpu else bug.example.gib + _CONTEXT_GIB
        sides: dict[str, list[Trial]] = {}
        verdict, detail = Verdict.SKIPPED, f"it needs {needed} GiB, and the card has {free_gib:.0f} GiB free"
        if needed <= free_gib:
            with room:
                room.wait_for(lambda: left[0] >= needed)
                left[0] -= needed
            try:
                sides = {name: _run(context, bug, name == "guarded", timeout) for name in ("plain", "guarded")}
            finally:
                with room:
                    left[0] += needed
                    room.notify_all()
            verdict, detail = verdict_on(**sides)
        done.append(bug)
        say(f"[{len(done)}/{len(bugs)}] {bug.call}: {verdict.value}", sys.stderr)
        trials = {
            name: [{"state": trial.state.value, "detail": trial.detail} for trial in sides[name]] for name in sides
        }
        return {**about(bug), "verdict": verdict.value, "detail": detail, **trials}

    with ThreadPoolExecutor(_LANES) as lanes:
        return list(lanes.map(verify_row, bugs))
