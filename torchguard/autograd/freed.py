"""The error "Trying to backward through the graph a second time".

The pass that failed has itself freed all that it got through. So the graph alone does not show where the old part
begins, but an optimizer's step or another loss does.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..introspect.failed_call import FailedCall
from ..introspect.graphs import nodes_from
from ..messages.text import compose
from ..runtime import internals, steps
from ..runtime.internals.autograd import next_edges, sequence_number
from . import FREED
from .graph import Edge, FailedGraph, in_code, stepped_since, trains_any_behind

_MOST_TRIED = 20  # of optimizers, losses and edges
_MOST_NODES = 5000


class OtherLoss(NamedTuple):
    name: str | None  # only if it is proven to have had its backward pass
    shared: list[Edge]
    is_since_the_last_step: bool = False


def about(text: str, call: FailedCall) -> str | None:
    graph = FailedGraph(call)
    other_loss = _other_loss(graph)
    # First, since a forward pass on another thread has numbers of its own, and may only look old.
    if other_loss is not None and other_loss.is_since_the_last_step:
        return _advice_for_two(graph, other_loss.name, other_loss.shared)
    crossed = [(each, _with_a_freed_part(graph.edges_across(each))) for each in steps.optimizers()[:_MOST_TRIED]]
    crossed = [(optimizer, edges) for optimizer, edges in crossed if edges]
    for optimizer, edges in crossed:
        if trains_any_behind(optimizer, edges):
            return _of_an_earlier_step(graph, optimizer, edges)
    if other_loss is not None:
        return _advice_for_two(graph, other_loss.name, other_loss.shared)
    if not crossed:
        return _of_a_likely_state(graph)
    optimizer, edges = crossed[0]
    if any(trains_any_behind(other, edges) for other in graph.names.optimizers):  # and has yet to step, as in a GAN
        return _advice_for_two(graph, None, edges)
    return _of_an_earlier_step(graph, optimizer, edges)


def _is_freed(node: Any) -> bool:
    return any(FREED in saved.reason for saved in internals.autograd.unreadable_tensors(node))


def _with_a_freed_part(edges: list[Edge]) -> list[Edge]:
    return [edge for edge in edges[:_MOST_TRIED] if any(map(_is_freed, nodes_from([edge[0]], _MOST_NODES)))]


def _of_an_earlier_step(graph: FailedGraph, optimizer: Optimizer, edges: list[Edge]) -> str:
    holders, state = graph.holders_of(edges), graph.successors_of(edges)
    is_stepped = trains_any_behind(optimizer, edges)
    again = "If what made it is to be trained, compute it anew in each step. If it is a constant or a state, detach it."
    return compose(
        f"a part of this graph is from before the last step of {graph.names.label_of(optimizer)}, and has been freed.",
        graph.layer_near(edges[0][0]),
        [("held in", in_code(holders))] if holders else None,
        graph.advice_for_a_state(state) if state and not holders else again,
        "retain_graph=True is no cure: each step would then go back into an earlier one." if is_stepped else None,
    )


def _other_loss(graph: FailedGraph) -> OtherLoss | None:
    """The latest that shares a freed part of the graph."""
    own = set(graph.nodes)
    losses = [(name, each.grad_fn) for name, each in graph.variables if each.numel() == 1 and each.grad_fn not in own]
    unproven = None
    for name, loss in sorted(losses, key=lambda each: -sequence_number(each[1]))[:_MOST_TRIED]:
        apart = list(nodes_from([loss], follows=lambda _, edge: edge[0] not in own))
        shared = _with_a_freed_part([edge for node in apart for edge in next_edges(node) if edge[0] in own])
        # A metric shares the graph too, but no backward pass has been through it.
        if shared and any(map(_is_freed, apart)):
            return OtherLoss(name, shared, sequence_number(loss) >= steps.next_node_after_all())
        if shared and not any(map(internals.autograd.stored_values, apart)):
            unproven = OtherLoss(None, shared)
    return unproven


def _advice_for_two(graph: FailedGraph, other: str | None, shared: list[Edge]) -> str:
    holders = graph.holders_of(shared)
    stepped = [each for each in stepped_since(shared[0][0]) if trains_any_behind(each, shared)]
    too_early = f", and step {graph.names.label_of(stepped[0])} only after both" if stepped else ""
    return compose(
        f"this loss shares a part of its graph with {f'`{other}`' if other else 'another'}, whose backward pass has "
        "freed that part.",
        graph.layer_near(shared[0][0]),
        [("held in", in_code(holders))] if holders else None,
        "If both are to train that part, call backward() once on their sum, or give the first call "
        f"retain_graph=True{too_early}.",
        f"If only one is, give the other {f'`{holders[0]}.detach()`' if holders else 'a detached tensor'}.",
    )


def _of_a_likely_state(graph: FailedGraph) -> str | None:
    """With no step to go by, as when the weights are updated by hand."""
    if steps.optimizers():
        return None
    kinds = {type(tensor.grad_fn) for _, tensor in graph.variables}
    edges = (edge for node in graph.nodes for edge in next_edges(node) if type(edge[0]) in kinds)
    state = graph.successors_of(list(dict.fromkeys(edges)))
    if not state:
        return None
    return compose(
        "an op of one layer is in this graph more than once, so a part of the graph may be from an earlier step.",
        graph.advice_for_a_state(state),
        "In that case retain_graph=True is no cure, since each step would go back into all the earlier ones.",
    )
