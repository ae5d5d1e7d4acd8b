"""The one walk of an autograd graph."""

from __future__ import annotations

import re
from typing import Any, Callable, Iterable, Iterator

from ..runtime import internals

MOST_NODES = 50_000


def nodes_from(
    roots: Iterable[Any],
    most: float = MOST_NODES,
    follows: Callable[[Any, tuple[Any, int]], bool] | None = None,
) -> Iterator[Any]:
    """Nearest first. `follows` is given a node and one of its edges, and says whether to go along that."""
    found = [root for root in dict.fromkeys(roots) if root is not None]
    seen = {None, *found}
    for count, node in enumerate(found):
        if count >= most:
            return
        yield node
        for edge in internals.autograd.next_edges(node):
            if edge[0] not in seen and (follows is None or follows(node, edge)):
                seen.add(edge[0])
                found.append(edge[0])


def leaves_from(roots: Iterable[Any], most: float = MOST_NODES) -> Iterator[Any]:
    """The tensors that the graph gives gradients to, nearest first."""
    return (node.variable for node in nodes_from(roots, most) if internals.autograd.is_a_leaf(node))


def name_of_node(node_name: str) -> str:
    """The forward op of a node such as PowBackward0."""
    name = re.sub(r"Backward\d*$|^Native|^Cudnn", "", node_name.rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[0-9][A-Z])(?=[A-Z])", "_", name).lower()


def op_of(node: Any) -> str:
    return name_of_node(node.name())
