"""Stopping every rank at once, where it is not known which ranks step together, as with DeepSpeed's flat shards.

A collective of ours could hang a correct program there, and a rank that raised alone would leave the others in one of
theirs. So the ranks meet through the job's store: if all are waiting in a step at the same time, all can raise.
"""

from __future__ import annotations

import os
import time
from typing import Any

from ...runtime import job

_FIRST_WAIT_SECONDS = 2.0  # it doubles with each step
_MOST_STEPS = 4  # some ranks may never step, or may run without `finite`
_PAUSE_SECONDS = 0.02
_MET, _MISSED = b"met", b"missed"


class Meeting:
    def __init__(self) -> None:
        self._number = 0
        self._steps_tried: set[int] = set()

    def is_called(self) -> bool:
        """By any rank. It does not wait for them."""
        store = job.store()
        return store is not None and bool(self._steps_tried or store.check([self._key("arrived")]))

    def attend(self, step: int) -> bool:
        """Whether it is time to raise. Otherwise this rank has to go on, and come again at its next step."""
        store = job.store()
        self._steps_tried.add(step)
        seconds = _FIRST_WAIT_SECONDS * 2 ** (len(self._steps_tried) - 1)
        is_over = store is None or self._have_all_come(store, seconds) or len(self._steps_tried) == _MOST_STEPS
        if is_over:
            self._steps_tried.clear()
        return is_over

    def _have_all_come(self, store: Any, seconds: float) -> bool:
        while store.check([self._key("outcome")]):  # held without this rank
            self._number += 1
        outcome, deadline = self._key("outcome"), time.monotonic() + seconds
        if store.add(self._key("arrived"), 1) == job.size():
            store.compare_set(outcome, "", _MET)
        while not store.check([outcome]) and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
        self._number += 1
        return bool(store.compare_set(outcome, "", _MISSED) == _MET)  # the first to set it decides for all

    def _key(self, name: str) -> str:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun keeps the store when it restarts a job
        return f"torchguard/{attempt}/{self._number}/{name}"
