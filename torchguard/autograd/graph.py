"""The graph of a backward pass that has failed, beside the program's variables."""

from __future__ import annotations

import itertools
import re
from typing import Any, Tuple

from torch import Tensor
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..introspect.failed_call import FailedCall
from ..introspect.graphs import leaves_from, nodes_from
from ..introspect.model_tree import trained_by
from ..introspect.modules import Located, nearest_parameters
from ..introspect.namespace import Namespace
from ..messages.text import Fact, listing
from ..runtime import steps
from ..runtime.internals.autograd import is_a_leaf, next_edges, sequence_number, shape_of_result

Edge = Tuple[Any, int]  # a node, and the number of one of its results

_MOST_VARIABLES = 200
_MOST_EDGES = 16


class FailedGraph:
    def __init__(self, call: FailedCall) -> None:
        self.frames = call.unchanged_frames
        self.names = Namespace(self.frames)
        made = (node for node in nodes_from(root.grad_fn for root in call.roots_of_backward()) if not is_a_leaf(node))
        self.nodes = sorted(made, key=sequence_number, reverse=True)  # as the engine takes them
        with_graphs = ((name, tensor) for name, tensor in self.names.tensors if tensor.grad_fn is not None)
        self.variables = list(itertools.islice(with_graphs, _MOST_VARIABLES))

    def layer_near(self, node: Any) -> list[Fact]:
        """The one that the node belongs to, or else comes after."""
        users = self.names.tree.users.get(id(next(nearest_parameters(node), None)), [])
        return [("near", str(Located.of(user))) for user in users[-1:]]

    def edges_across(self, optimizer: Optimizer) -> list[Edge]:
        """The results from before its latest step that the graph has used since."""
        first = steps.next_node_after(optimizer)
        edges = (edge for node in self.nodes if sequence_number(node) >= first for edge in next_edges(node))
        made = (edge for edge in edges if edge[0] is not None and not is_a_leaf(edge[0]))
        return list(dict.fromkeys(edge for edge in made if sequence_number(edge[0]) < first))

    def holders_of(self, edges: list[Edge]) -> list[str]:
        """The variables that hold those very results."""
        return [name for name, tensor in self.variables if (tensor.grad_fn, tensor.output_nr) in edges]

    def successors_of(self, edges: list[Edge]) -> list[str]:
        """The variables that hold what the same op of the same layer has since made from them, as a state does."""
        return [name for name, new in self.variables if any(_succeeds(new, *edge) for edge in edges[:_MOST_EDGES])]

    def advice_for_a_state(self, names: list[str]) -> str:
        variables = list(dict.fromkeys(re.sub(r"(\[\d+\])+$", "", name) for name in names))
        name = variables[0] if len(variables) == 1 else "state"
        if name == names[0] or variables[1:]:
            example = f"{name} = {name}.detach()"
        else:
            parts = f"part.detach() for part in {name}"
            example = f"{name} = [{parts}]" if self.names.is_a_list(name) else f"{name} = tuple({parts})"
        is_nested = any("][" in each for each in names)
        return (
            f"This step's result of the same op is in {in_code(names)}. Where that carries a state from step to step, "
            f"detach it at the end of each step{'.' if is_nested else f', as in {example}'}"
        )


def _succeeds(tensor: Tensor, old: Any, number: int) -> bool:
    new: Any = tensor.grad_fn
    is_alike = new is not old and new.name() == old.name() and tensor.output_nr == number
    if not is_alike or shape_of_result(old, number) not in (None, tuple(tensor.shape)):
        return False
    return next(nearest_parameters(new), None) is next(nearest_parameters(old), None) and old in nodes_from([new])


def stepped_since(node: Any) -> list[Optimizer]:
    return [each for each in steps.optimizers() if sequence_number(node) < steps.next_node_after(each)]


def trains_any_behind(optimizer: Optimizer, edges: list[Edge]) -> bool:
    return not set(map(id, trained_by(optimizer))).isdisjoint(map(id, leaves_from(node for node, _ in edges)))


def in_code(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return listing([f"`{name}`" for name in distinct[:3]], total=len(distinct))
