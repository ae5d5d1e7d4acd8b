"""Where a NaN or inf came from, as data and in words."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace
from typing import Iterable, Sequence

import torch

from ..errors import NonFiniteError
from ..introspect.modules import Located
from ..messages import notes
from ..messages.hints import TO_FIND_THE_OP
from ..messages.text import Fact, compose, listing, whereabouts
from ..runtime.stack import Site

CHECK_THE_DATA = "Look for a missing value in the data, or in the code that prepares it for a division by 0."
_UNSEEN = 'finite="op" did not see it made, as in a compiled or custom kernel, another rank, or an earlier step.'
_IN_THE_DATA = "It came in with the data, or an op that needs no gradient made it."
DATA_OR_NO_GRADIENT = f"{_IN_THE_DATA} {TO_FIND_THE_OP}"
WITH_THE_OP_LOG = {TO_FIND_THE_OP: _UNSEEN, DATA_OR_NO_GRADIENT: f"{_IN_THE_DATA} {_UNSEEN}"}  # where it is on already
_MOST_ALTERNATIVES = 4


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
    sample_info: notes.SampleInfo = field(default_factory=notes.SampleInfo)
    used: torch.Tensor | None = None  # a mask of the input's elements that can have mattered. None stands for all
    is_all_guilty: bool = True  # or else some of the input's bad values may have been discarded
    rows: tuple[Sequence[torch.Tensor], Sequence[int]] | None = None  # of these inputs, for which an op made it
    passes_since: int | None = None  # the backward passes after the one that it belongs to
    ignored_labels: torch.Tensor | None = None
    candidates: Sequence[Source] = ()  # of which it is one

    def add_samples(self, info: notes.SampleInfo) -> None:
        self.more += info.facts
        self.sample_info = replace(info, load_again=info.load_again or self.sample_info.load_again)

    def facts(self) -> list[Fact]:
        labels = {"called": "made at", "inside": "made in"}
        made = [(labels[label], text) for label, text in whereabouts(self.lines) if label in labels]
        return [("source", self.what), *made, *self.more]


def one_of(sources: Sequence[Source]) -> Source:
    """For causes that cannot be told apart. It names no op, module or sample that they do not all share."""
    if len(sources) == 1:
        return sources[0]
    shown = [source.what + "".join(f", at {site}" for site in source.lines[:1]) for source in sources]
    shown = list(dict.fromkeys(shown))
    if len(shown) > _MOST_ALTERNATIVES:
        shown[_MOST_ALTERNATIVES - 1 : -1] = [f"one of {len(shown) - _MOST_ALTERNATIVES:,} others"]
    phases, names, places = ({getattr(source, name) for source in sources} for name in ("phase", "op", "module"))
    is_one = len(shown) == 1  # as for the same op in a loop
    is_from_a_search = any(source.advice in WITH_THE_OP_LOG for source in sources)
    return Source(
        phases.pop() if len(phases) == 1 else Phase.BACKWARD if Phase.BACKWARD in phases else Phase.FORWARD,
        shown[0] if is_one else "one of these. The others may be harmless, as a NaN is that gets masked",
        op=names.pop() if len(names) == 1 else None,
        module=places.pop() if len(places) == 1 else None,
        more=[("or" if at else "either", text) for at, text in enumerate(shown) if not is_one],
        advice=TO_FIND_THE_OP if is_from_a_search else None,
        candidates=sources,
    )


def kind_of(tensor: torch.Tensor) -> str:
    return "NaN" if tensor.isnan().any() else "inf"


def spoilt_buffers(names: Sequence[str]) -> Iterable[Fact]:
    if names:
        shown = listing(names[:2], total=len(names))
        yield "spoilt", f"{shown}: not finite from now on, even if the batch is skipped. Reset or reload."


def non_finite_error(headline: str, source: Source) -> NonFiniteError:
    error = NonFiniteError(
        compose(headline, source.facts(), whereabouts(), source.advice),
        phase=source.phase.value,
        op=source.op,
        module=source.module.path if source.module else None,
    )
    notes.attach(error, source.sample_info)
    return error
