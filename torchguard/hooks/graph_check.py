"""The op that compiled graphs call. It reads the policy at run time, so changing that needs no recompile."""

from __future__ import annotations

import base64
import functools
import json
from typing import Iterator, NamedTuple, Sequence

import torch

from .. import callers, internals, policy
from ..conditions import Condition
from ..explain.invalid_input import Provenance
from ..explain.invocation import Invocation
from ..explain.modules import Located
from ..explain.spelling import name_of_op
from ..rules.checking import enforce, may_read_values

_SPELLED = {"cross_entropy": "cross_entropy", "index_put": "x[...] = v"}  # a graph does not tell the variants apart
_COUNT_FROM_THE_END = ("index", "index_put", "index_fill", "take", "put")
_CPU_RAISES_RUNTIME_ERROR = ("gather", "scatter", "embedding_bag", "max_unpool", "multi_margin_loss")


class Check(NamedTuple):
    """What is known at compile time. It travels as a string in the graph, and so through the on-disk cache."""

    rule: str
    origin: str  # the aten op, before decomposition
    dims: Sequence[int]
    ignore: int | None
    lines: Sequence[tuple[str, int]]  # innermost first
    module: tuple[str, str]  # path and class

    def encode(self) -> str:
        return base64.b64encode(json.dumps(self).encode()).decode()  # safe to quote in generated Python or C++

    def conditions(self, indices: Sequence[torch.Tensor], sizes: Sequence[int]) -> Iterator[Condition]:
        kind, argument = {"cross_entropy": ("label", "target"), "embedding": ("id", "input")}.get(
            self.rule, ("index",) * 2
        )
        index_error = self.rule not in _CPU_RAISES_RUNTIME_ERROR
        if all(index.numel() for index in indices):
            for index, size, dim in zip(indices, sizes, self.dims):
                low = -size if self.rule in _COUNT_FROM_THE_END else 0
                yield Condition(
                    kind, argument, index, low, size - 1, ignore=self.ignore, dim=dim, index_error=index_error
                )


@functools.lru_cache(maxsize=4096)
def _decode(encoded: str) -> tuple[Check, Provenance]:
    check = Check(*json.loads(base64.b64decode(encoded)))
    sites = [callers.Site(*line) for line in check.lines if not callers.is_plumbing(line[0])]
    module = Located("", *check.module) if check.module[0] else None
    return check, Provenance(_SPELLED.get(check.rule) or name_of_op(check.origin, set()), sites, module)


def _checked(indices: list[torch.Tensor], sizes: list[int], encoded: str) -> list[torch.Tensor]:
    check, provenance = _decode(encoded)
    active, on_cpu = policy.current(), all(index.device.type == "cpu" for index in indices)
    if active is not None and check.rule not in active.skip and may_read_values(active, on_cpu):
        active.count_check(check.rule)
        conditions = list(check.conditions(indices, sizes))
        with policy.unguarded_inner_calls():
            enforce(
                check.rule, active, lambda: conditions, functools.partial(_eager_twin, check), provenance=provenance
            )
    return _copies(indices)


def _eager_twin(check: Check, condition: Condition | None) -> Invocation:
    """The smallest eager call that fails in the same way, for the reproducer. Only the index is at hand here."""
    if condition is None:
        return Invocation(check.origin, (), (), {})
    index, size = condition.values, int(condition.high) + 1

    def table(*shape: int) -> torch.Tensor:
        return torch.zeros((), device=index.device).expand(shape)

    if condition.kind == "label":
        logits = table(*index.shape[:1], size, *index.shape[1:])
        options = {} if check.ignore is None else {"ignore_index": check.ignore}
        return Invocation("torch.nn.functional.cross_entropy", ("input", "target"), (logits, index), options)
    if condition.low == 0:
        return Invocation("torch.embedding", ("table", "index"), (table(size, 1), index), {})
    return Invocation("torch.ops.aten.index.Tensor", ("input", "index"), (table(size), [index]), {})


def _copies(indices: list[torch.Tensor], *_: object) -> list[torch.Tensor]:
    return [index.clone(memory_format=torch.contiguous_format) for index in indices]


# Never removed: graphs that were compiled while the guard was installed go on calling it.
_library = torch.library.Library("torchguard", "DEF")
_library.define("checked(Tensor[] indices, SymInt[] sizes, str check) -> Tensor[]")
_library.impl("checked", internals.never_compiled(_checked), "CompositeExplicitAutograd")
_library.impl("checked", _copies, "Meta")
checked = torch.ops.torchguard.checked.default
