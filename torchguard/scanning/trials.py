"""One run of the step, and what went wrong in it."""

from __future__ import annotations

import enum
import math
import re
from typing import Any, Callable, NamedTuple

from ..errors import KernelError, NonFiniteError
from ..introspect.objects import spelled
from ..messages import notes
from ..messages.finding import Finding
from ..messages.text import first_line
from ..runtime import device
from ..samples import findings
from ..samples.parts import Part, parts_of
from ..state import internal_errors
from .changes import Changes
from .feed import Feed
from .watching import recording

_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\[[\d, ]*\]|\S*[\d/\\]\S*""")  # names, positions, numbers and paths
_FROM_A_WORKER = re.compile(r"Caught (\w+) in DataLoader worker")


class Stage(enum.Enum):
    LOAD = "cannot be loaded"
    COLLATE = "cannot be collated"  # until a sample is tried alone, this also stands for loading
    STEP = "fail in the step"


class Failure(NamedTuple):
    stage: Stage
    error: Exception
    finding: Finding | None = None  # if the guard refused a value

    @property
    def headline(self) -> str:
        refusal = notes.refusal_behind(self.error)
        text = str(refusal or self.error)
        if sent := _FROM_A_WORKER.match(text):  # its text is now that of the whole traceback
            lines = re.findall(rf"(?m)^\S*{sent[1]}\b.*", text)
            return str(lines[-1] if lines else sent[1])[:300]
        return first_line(refusal) if refusal else f"{type(self.error).__name__}: {first_line(self.error)}"

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for two failures that differ only in their particulars."""
        if (finding := self.finding) is not None:
            return self.stage, finding.op, finding.requirement.kind, finding.requirement.argument, finding.module
        return self.stage, _PARTICULARS.sub("", self.headline)

    @property
    def is_about_values(self) -> bool:
        return notes.refusal_behind(self.error) is not None


class Runner:
    def __init__(self, feed: Feed, step: Callable[[Any], Any], changes: Changes) -> None:
        self._feed, self._step, self._changes = feed, step, changes
        self.has_seen_a_loss = False

    def run(self, batch: Any) -> Failure | None:
        """`batch` may be the error that came in its place."""
        if isinstance(batch, Exception):
            return Failure(Stage.COLLATE, batch)
        found: list[Finding] = []
        token = findings.set(found)
        try:
            batch = self._feed.finished(batch)
            with recording(self._changes):
                returned = self._step(batch)
            self._require_finite(returned)
        except Exception as error:
            if (
                internal_errors.is_interruption(error)
                or isinstance(error, KernelError)
                or device.is_kernel_failure(error)
            ):
                raise
            if self._changes.refusal is not None:
                raise self._changes.refusal from None
            self._changes.undo()  # or a NaN in a running mean would spoil the next batch
            is_refusal = found and notes.refusal_behind(error) is not None
            return Failure(Stage.STEP, error, found[-1] if is_refusal else None)
        finally:
            findings.reset(token)
        return None

    def _require_finite(self, returned: Any) -> None:
        parts = _losses_in(returned)
        self.has_seen_a_loss |= bool(parts)
        for path, _, values in parts:
            is_the_loss, values = len(parts) == 1 or path[-1] == "loss", values.double()
            may_be_logits = bool(path) and values.numel() > 1 and path[-1] != "loss"  # which hold -inf on purpose
            is_nan = bool((values != values).any())
            if is_nan or ((values if may_be_logits else values.abs()) == math.inf).any():
                what = "the loss" if is_the_loss else f"the step's result{spelled(path)}"
                raise NonFiniteError(f"{what} is {'NaN' if is_nan else 'inf'}.", phase="forward")


def _losses_in(returned: Any) -> list[Part]:
    """Unless one at the top is called "loss", any value may be it."""
    held = {"loss": returned.loss} if hasattr(type(returned), "loss") else returned  # in a slot, or a property
    parts = [part for part in parts_of(held) if part.values.is_floating_point()]
    return [part for part in parts if part.path[:1] == ("loss",)] or parts
