"""Tries a front that has just been built. It runs in a process of its own, which may crash."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Callable

import torch
from torch.nn import functional

from ... import api
from ...checks import records
from ...checks.recorder import recorder
from ...errors import InvalidInputError
from ...front import front

_ROWS = 5
_CALLS: dict[str, Callable[[torch.Tensor, torch.Tensor], Any]] = {
    "embedding": lambda table, ids: functional.embedding(ids, table),
    "index": lambda table, ids: table[ids, ids].softmax(0),
    "cross_entropy": lambda table, ids: functional.cross_entropy(table[:2], ids),
    "gather": lambda table, ids: table.gather(1, ids.expand(_ROWS, 2)),
}


def _require(holds: object, what: str) -> None:
    if not holds:
        sys.exit(f"With the front, {what}.")


def _try_on(device: str) -> None:
    table = torch.rand(_ROWS, _ROWS).to(device)
    good, bad = torch.tensor([0, _ROWS - 1]).to(device), torch.tensor([0, _ROWS]).to(device)
    for rule, call in _CALLS.items():
        expected = call(table, good).cpu()
        for wait in (True, False, False):  # Python makes the first record
            with api.guard(wait=wait) as report:
                result = call(table, good).cpu()
            _require(result.shape == expected.shape and report.checks.get(rule) == 1, f"{rule} was not checked once")
            _require(device != "cpu" or torch.equal(result, expected), f"{rule} gave another result")
        try:
            with api.guard():
                call(table, bad)
        except InvalidInputError:
            continue
        _require(False, f"{rule} let a bad index through")
    _require(all(slot.has_arrived() for slot in recorder.slots()), "a copy did not arrive")
    _require(not any(map(records.finding_in, recorder.slots())), "a good call left a bad record")


if __name__ == "__main__":
    front.load(Path(sys.argv[1]))
    _try_on("cpu")
    if torch.cuda.is_available():
        _try_on("cuda")
    print(
        f"the CPU and on {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "the CPU (no GPU was found)"
    )
