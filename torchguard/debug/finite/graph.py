"""The autograd graph behind a tensor, by the names of its ops."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...runtime.graphs import MOST_NODES, leaves_from, nodes_from
from . import ops


def nodes_behind(value: Tensor, most: int = MOST_NODES) -> list[Any]:
    return list(nodes_from([value.grad_fn], most))


def behind_only(families: frozenset[str], root: Any, most: int = MOST_NODES) -> list[Any]:
    """The root, and the nodes that reach it through ops of these families alone."""
    return list(nodes_from([root], most, lambda node, _: family_of(node) in families))


def parameters_behind(value: Tensor) -> set[int]:
    """Their ids."""
    return set(map(id, leaves_from([value.grad_fn])))


def op_of(node: Any) -> str:
    return ops.name_of_node(node.name())


def family_of(node: Any) -> str:
    return ops.family_of(op_of(node))
