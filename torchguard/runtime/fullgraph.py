"""`guard()` and `paused()` inside a function that is compiled with `fullgraph=True`, where no real block can open."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Mapping

import torch

from ..state.log import tell_once
from ..state.report import Report
from . import internals
from .installed import BUILD

_PAUSED = "torchguard_paused"
_CAN_ANNOTATE = BUILD.release >= (2, 10)
_NO_COUNTS = Report()  # older Dynamo cannot trace the making of one


@internals.dynamo.run_while_tracing
def is_being_traced() -> bool:
    return internals.dynamo.forbids_graph_breaks()


@internals.dynamo.run_while_tracing
def _say_that_guard_has_no_effect() -> bool:
    tell_once("torchguard.guard() has no effect in a fullgraph=True function. Put it around the call.")
    return True


def guard() -> ContextManager[Report]:
    _say_that_guard_has_no_effect()
    return contextlib.nullcontext(_NO_COUNTS)


def paused() -> ContextManager[Any]:
    """Marks the nodes that are traced inside it, where torch can."""
    return torch.fx.traceback.annotate({_PAUSED: True}) if _CAN_ANNOTATE else contextlib.nullcontext()


def is_paused(node_meta: Mapping[str, Any]) -> bool:
    return _PAUSED in (node_meta.get("custom") or ())
