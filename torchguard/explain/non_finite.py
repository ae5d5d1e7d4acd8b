"""Where a NaN or inf came from, as data and in words."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Iterable, Sequence

import torch

from ..errors import NonFiniteError
from ..runtime.stack import Site
from .modules import Located
from .text import Fact, compose, listing, whereabouts

TO_FIND_THE_OP = 'To find the op that made it, rerun with finite="op" (`torchguard run --finite op`).'


class Phase(enum.Enum):
    INPUT = "input"
    PARAMETER = "parameter"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


@dataclass
class Source:
    phase: Phase
    what: str  # a clause
    op: str | None = None
    module: Located | None = None
    lines: Sequence[Site] = ()  # where the op was called; innermost first
    more: list[Fact] = field(default_factory=list)
    tensor: torch.Tensor | None = None  # the input or the parameter that holds it
    advice: str | None = TO_FIND_THE_OP
    samples: tuple[int, ...] = ()

    def facts(self) -> list[Fact]:
        labels = {"called": "made at", "inside": "made in"}
        made = [(labels[label], text) for label, text in whereabouts(self.lines) if label in labels]
        return [("source", self.what), *made, *self.more]


def kind_of(tensor: torch.Tensor) -> str:
    return "NaN" if tensor.isnan().any() else "inf"


def spoilt_buffers(names: Sequence[str]) -> Iterable[Fact]:
    if names:
        shown = [*names[:2], *([f"{len(names) - 2} more"] if names[2:] else ())]
        yield "spoilt", f"{listing(shown)}: not finite from now on, even if the batch is skipped. Reset or reload."


def non_finite_error(headline: str, source: Source) -> NonFiniteError:
    return NonFiniteError(
        compose(headline, source.facts(), whereabouts(), source.advice),
        phase=source.phase.value,
        op=source.op,
        module=source.module.path if source.module else None,
        samples=source.samples,
    )
