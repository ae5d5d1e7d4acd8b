"""The phrases that verdicts share, and their table."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Sequence, Tuple

from ....messages.amounts import amount, counted
from .places import Location
from .status import ProcessStatus

Row = Tuple[ProcessStatus, str]

_MOST_LINES = 12
_MOST_RUNS = 6  # of ranks in one name
_WIDEST_NAME = 24
_SINGULAR = ("has", "is", "was", "holds", "waits")
_LEAST_GROWTH = 8 << 20  # bytes, over all the steps so far


def ranks_named(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MOST_RUNS]]
    more = f" and {sum(map(len, runs[_MOST_RUNS:]))} more" if runs[_MOST_RUNS:] else ""
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(parts)}{more}"


def names_of(processes: Sequence[ProcessStatus]) -> str:
    if all(each.is_a_rank for each in processes):
        return ranks_named(each.rank or 0 for each in processes)
    kind = "workers" if all(each.worker is not None for each in processes) else "processes"
    return f"{len(processes)} {kind}" if processes[1:] else processes[0].name


def sentence_about(processes: Sequence[ProcessStatus], rest: str) -> str:
    return f"{names_of(processes).capitalize()} {rest}"


def table(headline: str, rows: Sequence[Row], *closing: str | None) -> str:
    """Processes of which the same is said share a line."""
    by_process: dict[int, Row] = {}
    for process, words in rows:
        by_process[id(process)] = process, "\n".join([*by_process.get(id(process), ())[1:], words])
    by_words: dict[tuple[bool, str], list[ProcessStatus]] = {}
    for process, words in by_process.values():
        by_words.setdefault((process.is_a_rank, words), []).append(process)
    named = [
        (names_of(processes), "each " * (len(processes) > 1 and words.startswith(_SINGULAR)) + words)
        for (_, words), processes in by_words.items()
    ]
    if len(named) > _MOST_LINES:  # the last lines are of the ranks and workers that the others wait for
        half = _MOST_LINES // 2
        named[half:-half] = [("...", f"{counted(len(named) - 2 * half, 'more line')} of this kind")]
    width = max((len(name) for name, _ in named if len(name) <= _WIDEST_NAME), default=0)
    indent = "\n" + " " * (width + 4)
    lines = [*(f"{name:<{width}}  " + words.replace("\n", indent) for name, words in named), *filter(None, closing)]
    return "\n  ".join([*f"torchguard: {headline}".splitlines(), *lines])


def situation(process: ProcessStatus, when: str = "") -> str:
    """It follows a verb. The line of source comes last, since it may hold anything."""
    facts = when + loading(process)
    if not process.place:
        return facts
    at = ", last seen at" if not process.is_place_exact else ", at" if facts else " at"
    return f"{facts}{at} {Location(*process.place).words}"


def progress_of(process: ProcessStatus) -> str | None:
    if process.worker is not None or not (process.steps or process.batches):
        return None
    return counted(process.steps, "step") if process.steps else counted(process.batches, "batch")


def after_steps(process: ProcessStatus) -> str:
    return f" after {progress}" if (progress := progress_of(process)) else ""


def loading(process: ProcessStatus) -> str:
    if process.sample is not None or process.index_count == 1:
        return f", loading dataset[{samples_of(process)[0]}]"
    if not process.indices:
        return ", loading a batch" * process.is_loading
    more = process.index_count - len(process.indices)
    return f", loading the batch of samples {', '.join(map(str, process.indices))}" + f" and {more} more" * bool(more)


def samples_of(process: ProcessStatus) -> list[int]:
    if process.sample is not None:
        return [process.sample]
    return list(process.indices) if process.index_count == 1 else []


def error_with_place(error: dict[str, Any]) -> str:
    text = error["text"].rstrip(".")
    return f"{text}\nIt was raised at {Location(*error['place']).words}" if error["place"] else text


def shared_memory(process: ProcessStatus) -> str:
    used, size = process.shared_memory or (0, 0)
    return f"/dev/shm held {amount(used)} of {amount(size)}"


def memory_of(process: ProcessStatus) -> str | None:
    if process.memory is None:
        return None
    words = f"had {amount(process.memory)} of memory to itself"
    if process.growth is None:
        return words
    if process.growth * (process.steps or process.batches) < _LEAST_GROWTH:
        return f"{words}, and no steady growth"
    growth = amount(process.growth) if process.growth >= 1 << 18 else f"{process.growth / (1 << 10):,.1f} KiB"
    return f"{words}, growing by {growth} a {'step' if process.steps else 'batch'}"
