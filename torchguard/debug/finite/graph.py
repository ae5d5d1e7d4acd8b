"""Walking the autograd graph behind a tensor."""

from __future__ import annotations

from typing import Any, Iterable

from torch import Tensor

from ...runtime import internals
from . import ops

MOST_NODES = 50_000


def nodes_from(roots: Iterable[Any], most: int = MOST_NODES) -> list[Any]:
    """Nearest first."""
    found = [root for root in dict.fromkeys(roots) if root is not None]
    seen = set(found)
    for node in found:
        if len(found) > most:
            break
        following = set(internals.autograd.next_nodes(node)) - {None} - seen
        seen |= following
        found += sorted(following, key=internals.autograd.sequence_number, reverse=True)
    return found


def nodes_behind(value: Tensor, most: int = MOST_NODES) -> list[Any]:
    return nodes_from([value.grad_fn], most)


def behind_only(families: frozenset[str], root: Any, most: int = MOST_NODES) -> list[Any]:
    """The root, and the nodes that reach it through ops of these families alone."""
    found, seen = [root] if root is not None else [], {root, None}
    for node in found:
        if len(found) < most and family_of(node) in families:
            following = [each for each in dict.fromkeys(internals.autograd.next_nodes(node)) if each not in seen]
            seen.update(following)
            found += following
    return found


def parameters_behind(value: Tensor) -> set[int]:
    """Their ids."""
    return {id(node.variable) for node in nodes_behind(value) if hasattr(node, "variable")}


def op_of(node: Any) -> str:
    return ops.name_of_node(node.name())


def family_of(node: Any) -> str:
    return ops.family_of(op_of(node))
