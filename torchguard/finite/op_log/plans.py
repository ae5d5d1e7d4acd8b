"""How each op is put in the op log. That is worked out once, from its name and schema."""

from __future__ import annotations

import enum
import functools
from typing import Any, NamedTuple

import torch

from ...runtime import internals
from .. import ops

_FILLS = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "exponential_", "random_", "_foreach_copy_")
_REDUCTIONS = {"allreduce_": 0, "reduce_scatter_": 1, "_reduce_scatter_base_": 1}


class Treatment(enum.Enum):
    LOG = enum.auto()
    EACH_IN_TURN = enum.auto()  # a foreach op, as one call for each position of its lists
    UNINITIALISED = enum.auto()  # its result is
    VIEW = enum.auto()
    VIEW_OR_COPY = enum.auto()  # such as `to` and `reshape`, which inference mode does not take apart
    WRITES_UNSEEN = enum.auto()


class Plan(NamedTuple):
    treatment: Treatment
    name: str
    family: str = ""
    is_pointwise: bool = False
    is_torchs: bool = True
    has_statistics: bool = False  # its later results are not measured, since they are bad only if the first is
    reduces: int | None = None  # for a collective: the position of what it adds up across the ranks
    reads_first: bool = True  # or else it takes only the shape of its first argument
    written: tuple[tuple[int, str], ...] = ()  # the positions and names of the arguments that it writes


@functools.lru_cache(maxsize=None)
def plan_for(op: Any) -> Plan:
    if not internals.dispatch.is_overload(op):  # a higher-order op
        return Plan(Treatment.WRITES_UNSEEN, str(op))
    aten_name = op.overloadpacket.__name__
    name = ops.name_of(aten_name)
    family = ops.family_of(name)
    return Plan(
        _treatment_of(op, aten_name),
        name,
        family,
        is_pointwise=torch.Tag.pointwise in op.tags or family in (*ops.COPIES, *ops.WITH_A_DOMAIN, "masked_fill"),
        is_torchs=op.namespace == "aten",
        has_statistics=family in ("layer_norm", "group_norm"),
        reduces=_REDUCTIONS.get(aten_name) if op.namespace == "c10d" else None,
        reads_first=not (aten_name in _FILLS or aten_name.endswith("_like") or aten_name.startswith("new_")),
        written=internals.dispatch.written_arguments(op),
    )


def _treatment_of(op: Any, name: str) -> Treatment:
    if "c10d" in op.namespace or name.startswith(("_amp_", "_fused_adam", "_fused_sgd")):
        return Treatment.WRITES_UNSEEN  # a collective's result is not there yet
    if op.namespace != "aten":
        return Treatment.VIEW if op.is_view or op.namespace in ("profiler", "prim") else Treatment.LOG
    if name.startswith("_foreach"):
        return Treatment.EACH_IN_TURN
    if "empty" in name:
        return Treatment.UNINITIALISED
    if name.startswith("resize"):
        return Treatment.WRITES_UNSEEN
    if op.is_view and internals.dispatch.is_composite(op):
        return Treatment.VIEW_OR_COPY
    if op.is_view or torch.Tag.inplace_view in op.tags or name in ("_unsafe_view", "record_stream"):
        return Treatment.VIEW
    return Treatment.VIEW if name == "_local_scalar_dense" else Treatment.LOG
