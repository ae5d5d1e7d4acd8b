"""What autograd's graphs keep for the backward pass, and near which layer."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, field
from typing import Any, Collection, Iterable, Iterator, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from ..introspect import graphs, objects
from ..introspect.heap import instances_of
from ..introspect.model_tree import Member, ModelTree, parameters_of
from ..runtime import internals
from .allocator import address_of, plain_parts

_MOST_NODES = 100_000
_FARTHEST_OWN_PARAMETER = 3  # in nodes: a weight may be cast and transposed before its layer uses it
_CHECKPOINT = "CheckpointFunctionBackward"


class Nearest(NamedTuple):
    distance: int
    parameter: Tensor | None = None
    layer: tuple[str, ...] | None = None
    is_needed: bool = True  # its gradient leads to a model that is trained, or to a tensor that is no weight


_NONE_NEAR = Nearest(_MOST_NODES)


class Saved(NamedTuple):
    tensor: Tensor
    layer: tuple[str, ...] | None  # the path of the nearest module that has parameters
    is_a_cast_weight: bool
    is_needed: bool


@dataclass
class Graph:
    """The part of a graph that no earlier walk has reached."""

    saved: list[Saved] = field(default_factory=list)
    uses: collections.Counter[int] = field(default_factory=collections.Counter)  # by the parameter's id

    @property
    def passes(self) -> int:
        """How many forward passes it holds. Each has used every parameter at least once."""
        return min(self.uses.values(), default=0)


class Graphs:
    def __init__(self, tree: ModelTree, untrained: Collection[str]) -> None:
        """`untrained` are the names of models."""
        self._untrained = untrained
        self._users = dict(tree.users)
        for whole, shard in internals.training.gathered_parameters(instances_of):
            self._users.setdefault(id(whole), tree.users.get(id(shard), []))
        self._nearest: dict[Any, Nearest] = {}  # by node. It also keeps the nodes, whose Python objects would change
        self.is_checkpointed = False
        members = tree.members.values()
        self._frozen = {  # these are not in any graph, but their layers save them
            address_of(part): parameter
            for member in members
            for parameter in parameters_of(member.module)
            for part in (() if parameter.requires_grad else plain_parts(parameter))
        }
        self._frozen.pop(0, None)

    def behind(self, tensors: Iterable[Tensor]) -> Graph:
        graph = Graph()
        for node, following in self._inputs_first(tensor.grad_fn for tensor in tensors):
            self._add(node, following, graph)
        return graph

    def has_made(self, tensor: Tensor) -> bool:
        """Whether it is the result of an op in a graph that has been walked."""
        return tensor.grad_fn in self._nearest

    def has_used(self, weights: Iterable[Tensor]) -> bool:
        used = {id(nearest.parameter) for nearest in self._nearest.values()}
        return any(id(weight) in used for weight in weights)

    def layers(self) -> set[tuple[str, ...]]:
        return {nearest.layer for nearest in self._nearest.values() if nearest.layer}

    def _inputs_first(self, roots: Iterable[Any]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        unseen = (root for root in roots if root not in self._nearest)
        nodes = graphs.nodes_from(
            unseen, _MOST_NODES - len(self._nearest), lambda _, edge: edge[0] not in self._nearest
        )
        inputs = {node: tuple(filter(None, internals.autograd.next_nodes(node))) for node in nodes}
        # Nodes are numbered as they are made, except those of the leaves.
        for node in sorted(inputs, key=lambda node: internals.autograd.sequence_number(node) if inputs[node] else -1):
            yield node, inputs[node]

    def _add(self, node: Any, following: tuple[Any, ...], graph: Graph) -> None:
        if not following and self._is_a_weight(leaf := getattr(node, "variable", None)):
            users = self._users.get(id(leaf))
            self._nearest[node] = Nearest(0, leaf, None, not users or users[0].path[0] not in self._untrained)
            return
        stored = internals.autograd.stored_values(node)
        tensors = list(_tensors_among([*stored, *objects.attributes_of(node).values()]))
        inputs = [self._nearest.get(after, _NONE_NEAR) for after in following]
        own = [near.parameter for near in inputs if near.parameter is not None]
        is_needed = not inputs or any(near.is_needed for near in inputs)
        nearest = min(inputs, key=lambda near: near.distance, default=_NONE_NEAR)
        if len(following) == 1 and own and not stored and nearest.distance < _FARTHEST_OWN_PARAMETER:
            parameter = own[0] if _only_reshapes(node) else None
            self._nearest[node] = Nearest(nearest.distance + 1, parameter, self._layer_of(own, node), is_needed)
            return
        own += self._frozen_among(tensors)
        is_a_checkpoint = type(node).__name__ == _CHECKPOINT
        self.is_checkpointed |= is_a_checkpoint or any(map(internals.training.is_a_placeholder, stored))
        layer = None if is_a_checkpoint else self._layer_of(own, node) if own else nearest.layer
        self._nearest[node] = Nearest(1 if own else nearest.distance + 1, None, layer, is_needed)
        graph.saved += [Saved(tensor, layer, _is_a_cast(tensor, own), is_needed) for tensor in tensors]
        if stored:
            graph.uses.update(set(map(id, own)))

    def _is_a_weight(self, leaf: object) -> bool:
        return id(leaf) in self._users or issubclass(type(leaf), Parameter)

    def _frozen_among(self, tensors: list[Tensor]) -> list[Tensor]:
        addresses = (address_of(tensor) for tensor in (tensors if self._frozen else ()))
        return [self._frozen[address] for address in addresses if address in self._frozen]

    def _layer_of(self, parameters: list[Tensor], node: Any) -> tuple[str, ...]:
        """A compiled graph is one node with many layers' parameters, and so belongs to what they have in common."""
        paths = [_user(users, node).path for parameter in parameters if (users := self._users.get(id(parameter)))]
        return tuple(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths)))


def _user(users: list[Member], node: Any) -> Member:
    """With tied weights, the head comes after the embedding."""
    return users[0] if type(node).__name__.startswith("Embedding") else users[-1]


def _only_reshapes(node: Any) -> bool:
    return type(node).__name__.startswith(("TBackward", "ToCopy", "Transpose", "View", "Permute", "Expand", "Split"))


def _is_a_cast(tensor: Tensor, parameters: list[Tensor]) -> bool:
    """As autocast makes of each weight."""
    others = (parameter for parameter in parameters if parameter.dtype != tensor.dtype and not tensor.is_nested)
    return any(sorted(parameter.shape) == sorted(tensor.shape) for parameter in others)


def _tensors_among(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        members = value if type(value) in (tuple, list) else [value]
        yield from (member for member in members if issubclass(type(member), Tensor))
