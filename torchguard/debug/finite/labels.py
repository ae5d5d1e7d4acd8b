"""A loss that is 0/0 because every label is ignored."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...explain.non_finite import Phase, Source
from ...explain.text import summary
from ...runtime import internals
from ...runtime.tensors import holds_its_data
from . import graph, ops

_MEAN = 1  # torch's number for that reduction
_NEAREST_NODES = 64
_SUMS = ops.VIEWS | ops.COPIES | {"sum"}
_ADVICE = (
    "Look for truncation that cuts off every label, or for a mask that covers them all. "
    "Drop such samples, or sum the loss and divide it by a count of at least 1."
)


def all_ignored(loss: Tensor) -> Source | None:
    """Only if no later op can have discarded that NaN."""
    for node in graph.behind_only(ops.KEEPS_EVERY_NAN, loss.grad_fn, _NEAREST_NODES):
        for labels, ignored in filter(None, map(_ignored_labels, _averaged_by(node))):
            what = f"every label in {summary(labels)} is ignore_index ({ignored}), so the mean over them is 0/0"
            return Source(Phase.FORWARD, what, graph.op_of(node), ignored_labels=labels, advice=_ADVICE)
    return None


def _averaged_by(node: Any) -> list[Any]:
    """The node itself, or those whose sum it divides by 0, as trainers do that count the labels themselves."""
    if graph.op_of(node) != "div":
        return [node] if internals.autograd.saved_value(node, "reduction") == _MEAN else []
    saved = (tensor for name, tensor in internals.autograd.saved_tensors(node) if name == "other")
    divisor = next(saved, None)
    is_zero = divisor is not None and holds_its_data(divisor) and not divisor.any()
    return graph.behind_only(_SUMS, internals.autograd.next_nodes(node)[0], _NEAREST_NODES) if is_zero else []


def _ignored_labels(node: Any) -> tuple[Tensor, int] | None:
    if not graph.op_of(node).startswith("nll_loss"):
        return None
    labels = dict(internals.autograd.saved_tensors(node)).get("target")
    ignored = internals.autograd.saved_value(node, "ignore_index")
    ignored -= (ignored >= 2**63) << 64  # some releases give it unsigned
    return (labels, ignored) if labels is not None and holds_its_data(labels) and (labels == ignored).all() else None
