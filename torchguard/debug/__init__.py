"""The instruments, and their life cycle."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable

import torch

from ..explain.finding import Finding
from ..state.faults import attempt
from ..state.policy import Policy
from .finite import Finite
from .instrument import Instrument
from .locate import Locate
from .samples import Samples

SAMPLES = Samples()
FINITE = Finite(SAMPLES)
LOCATE = Locate()
INSTRUMENTS: tuple[Instrument, ...] = (FINITE, SAMPLES, LOCATE)  # they start, and explain, in this order
on_release: list[Callable[[], None]] = []  # for what is loaded only at need


def start(settings: Policy) -> None:
    """All of them, or none."""
    with contextlib.ExitStack() as undo:
        for instrument in INSTRUMENTS:
            instrument.start(settings)
            undo.callback(instrument.stop, settings, None)
        undo.pop_all()


def stop(settings: Policy, error: BaseException | None = None) -> None:
    """All of them, even if one raises a better error in place of `error`."""
    with contextlib.ExitStack() as stops:
        for instrument in INSTRUMENTS:
            stops.callback(instrument.stop, settings, error)


def release() -> None:
    for instrument in INSTRUMENTS:
        instrument.release()
    for step in on_release:
        step()


def explain_finding(finding: Finding, values: torch.Tensor | None) -> None:
    for instrument in INSTRUMENTS:
        attempt(functools.partial(instrument.explain_finding, finding, values))
