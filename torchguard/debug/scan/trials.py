"""One run of the step, and what went wrong in it."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

import torch

from ...errors import KernelError, NonFiniteError
from ...explain import notes
from ...explain.finding import Finding
from ...explain.text import first_line
from ...runtime import device
from ...state import faults
from ..samples import findings
from .feeds import Feed
from .models import ModelState

_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\[[\d, ]*\]|\S*[\d/\\]\S*""")  # names, positions, numbers and paths
_FROM_A_WORKER = re.compile(r"Caught (\w+) in DataLoader worker")


class Stage(enum.Enum):
    LOAD = "cannot be loaded"
    COLLATE = "cannot be collated"  # until a sample is tried alone, this also stands for loading
    STEP = "fail in the step"


class Fault(NamedTuple):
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
        """Equal for two faults that differ only in their particulars."""
        module = self.finding.module if self.finding else None
        return self.stage, _PARTICULARS.sub("", self.headline), module

    @property
    def is_about_values(self) -> bool:
        return notes.refusal_behind(self.error) is not None


class Runner:
    def __init__(self, feed: Feed, step: Callable[[Any], Any], models: ModelState) -> None:
        self._feed, self._step, self._models = feed, step, models

    def run(self, batch: Any) -> Fault | None:
        """`batch` may be the error that came in its place."""
        if isinstance(batch, Exception):
            return Fault(Stage.COLLATE, batch)
        found: list[Finding] = []
        token = findings.set(found)
        try:
            _require_finite(self._step(self._feed.placed(batch)))
        except Exception as error:
            if faults.is_interruption(error) or isinstance(error, KernelError) or device.is_kernel_failure(error):
                raise
            self._models.restore_state()  # or a NaN in a running mean would spoil the next batch
            is_refusal = found and notes.refusal_behind(error) is not None
            return Fault(Stage.STEP, error, found[-1] if is_refusal else None)
        finally:
            findings.reset(token)
        return None


def _require_finite(returned: Any) -> None:
    for loss in _losses_in(returned):
        total = loss.detach().double().abs().sum().item() if isinstance(loss, torch.Tensor) else loss
        if not math.isfinite(total):
            raise NonFiniteError(f"the loss is {'NaN' if math.isnan(total) else 'inf'}.", phase="forward")


def _losses_in(returned: Any) -> list[Any]:
    """Beside a loss there may be logits, which can hold -inf on purpose. So of several tensors, the scalars count."""
    if isinstance(returned, float) or (isinstance(returned, torch.Tensor) and returned.is_floating_point()):
        return [returned]
    if isinstance(returned, Mapping):
        parts = [returned["loss"]] if "loss" in returned else list(returned.values())
    else:
        parts = list(returned) if isinstance(returned, (list, tuple)) else [getattr(returned, "loss", None)]
    scalars = (part for part in parts if isinstance(part, float) or (torch.is_tensor(part) and part.numel() == 1))
    return [loss for scalar in scalars for loss in _losses_in(scalar)]
