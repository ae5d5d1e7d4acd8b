"""A call that a rule has stopped or rerouted."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from ..runtime.origin import Origin, capture_whole
from ..runtime.tensors import TENSOR_LIKE
from ..state.faults import attempt
from . import spelling
from .text import Fact, summary


class Invocation(NamedTuple):
    op_path: str  # how a script would spell the op
    names: Sequence[str]  # of the leading arguments
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def named_args(self) -> list[tuple[str, Any]]:
        return [(self.names[at] if at < len(self.names) else f"arg{at}", value) for at, value in enumerate(self.args)]

    def op_name(self, origin: Origin | None = None) -> str:
        return attempt(lambda: spelling.op_name(self.op_path, origin or capture_whole())) or self.op_path

    def tensor_facts(self) -> list[Fact]:
        return [(name, summary(value)) for name, value in self.named_args() if isinstance(value, TENSOR_LIKE)]
