"""What every instrument has."""

from __future__ import annotations

import torch

from ..explain.finding import Finding
from ..state.policy import Policy


class Instrument:
    """Watches a running program so as to explain its failure. It owns its state, and does nothing until `start`."""

    def start(self, settings: Policy) -> None:
        """A block opens, or `enable()` is called. Calls nest, and come from any thread."""

    def stop(self, settings: Policy, error: BaseException | None) -> None:
        """`settings` is the object that `start` got, and `error` is on its way out of the block."""

    def release(self) -> None:
        """The guard was disabled: let go of whatever is kept between blocks."""

    def explain_finding(self, finding: Finding, values: torch.Tensor | None) -> None:
        """Add to what a rule has found. The values are given if they can still be read."""

    def explain_error(self, error: BaseException) -> str | None:
        """A note for an error that is leaving a block or ending the program."""
        return None
