"""How the guard calls the features around it without importing them. `lifecycle` says which there are."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, ContextManager

import torch

from .messages.finding import Finding
from .messages.text import Fact
from .state.internal_errors import attempt
from .state.policy import Policy


class Feature:
    """A subclass overrides only what it needs. It owns its state, and does nothing until `start`."""

    reads_live_state = False  # if so, `explain_error` is also called before a framework cleans up after the error

    def start(self, settings: Policy) -> None:
        """A block opens, or `enable()` is called. Calls nest, and come from any thread."""

    def stop(self, settings: Policy, error: BaseException | None) -> None:
        """`settings` is the object that `start` got, and `error` is on its way out of the block."""

    def release(self) -> None:
        """The guard was disabled: let go of whatever is kept between blocks."""

    def remove(self) -> None:
        """The guard is uninstalled, while no other thread runs torch: take off what `release` had to leave."""

    def explain_finding(self, finding: Finding, values: torch.Tensor | None) -> None:
        """Add to what a rule has found. The program may catch the error, so run none of its code."""

    def explain_error(self, error: BaseException) -> str | None:
        """A note for an error that is shown, or is leaving a block. The program may go on, so only read."""
        return None

    def explain_ending(self, error: BaseException) -> str | None:
        """A note for an error that has ended the program or the cell. Only this may run the program's code."""
        return None

    def explain_tensor(self, tensor: torch.Tensor) -> list[Fact]:
        """For `describe`, of a tensor that holds NaN or inf."""
        return []

    def for_recomputation(self) -> Callable[[], ContextManager[None]] | None:
        """A checkpoint is about to run its function. This gives a context in which a second run is like the first."""
        return None


loaded: list[Feature] = []


def start(settings: Policy) -> None:
    """All of them, or none."""
    with contextlib.ExitStack() as undo:
        for feature in loaded:
            feature.start(settings)
            undo.callback(feature.stop, settings, None)
        undo.pop_all()


def stop(settings: Policy, error: BaseException | None = None) -> None:
    """All of them, even if one raises a better error in place of `error`."""
    with contextlib.ExitStack() as stops:
        for feature in loaded:
            stops.callback(feature.stop, settings, error)


def explain_finding(finding: Finding, values: torch.Tensor | None) -> None:
    for feature in loaded:
        attempt(functools.partial(feature.explain_finding, finding, values))


def explain_tensor(tensor: torch.Tensor) -> list[Fact]:
    return [fact for feature in loaded for fact in feature.explain_tensor(tensor)]
