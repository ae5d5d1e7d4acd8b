"""What a check would cost a graph. It reads memory, so Inductor has to store what it might have fused away."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Callable, Iterable, Sequence

import torch
from torch.fx import Node

from ...runtime import internals

SMALL = 1 << 18  # elements
_INPUTS = ("placeholder", "get_attr")
STORED_ANYWAY = {"sort", "topk", "argmax", "argmin", "max", "min", "mm", "addmm", "bmm", "convolution"}
PLAIN_MAKERS = {"iota", "arange", "full", "cat", "constant_pad_nd", "convert_element_type", "clone"}


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that they are computed from."""
    return walk(nodes, lambda node: node.all_input_nodes)


def walk(nodes: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += step(node)
    return found


def follow_from_inputs(nodes: Sequence[Node]) -> bool:
    """Whether they are the graph's inputs, or plain integer arithmetic on those, which may be done at any time."""
    return all(node.op in _INPUTS or _is_plain(node) for node in ancestors(nodes))


def _is_plain(node: Node) -> bool:
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt):
        return op_name(node).startswith("sym_") or not hasattr(node.target, "tags")
    if is_view(node):
        return True
    is_simple = op_name(node) in PLAIN_MAKERS or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_simple and isinstance(value, torch.Tensor) and not value.is_floating_point()


def from_input_sizes(size: Any, user: Node) -> Any:
    """The same size, computed from the graph's inputs instead of read from a tensor that is made late."""
    if not isinstance(size, Node) or follow_from_inputs([size]):
        return size
    values = ((node, node.meta.get("val")) for node in user.graph.nodes if node.op == "placeholder")
    symbols = {internals.inductor.formula_of(value): node for node, value in values if isinstance(value, torch.SymInt)}
    formula = internals.inductor.formula_of(size.meta["val"])

    def is_polynomial(term: Any) -> bool:
        return (
            term in symbols or term.is_Integer or ((term.is_Add or term.is_Mul) and all(map(is_polynomial, term.args)))
        )

    def combine(function: Any, *operands: Any) -> Node:
        node = user.graph.call_function(function, operands)
        node.meta["val"] = function(
            *(operand.meta["val"] if isinstance(operand, Node) else operand for operand in operands)
        )
        return node

    def build(term: Any) -> Any:
        if not term.args:
            return int(term) if term.is_Integer else symbols[term]
        function = operator.add if term.is_Add else operator.mul
        return functools.reduce(functools.partial(combine, function), map(build, term.args))

    with user.graph.inserting_before(user):
        return build(formula) if is_polynomial(formula) else size


def op_name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is operator.getitem


def is_cheap_to_store(node: Any) -> bool:
    base = node
    while is_view(base):
        base = base.args[0]
    if base.op in _INPUTS or op_name(base) in STORED_ANYWAY or internals.inductor.is_left_to_torchs_kernel(base.target):
        return True
    return _elements(node) <= SMALL and not _may_outgrow_its_inputs(node)


def _elements(node: Node) -> int:
    hints = (internals.inductor.value_in_this_call(size) for size in node.meta["val"].shape)
    return math.prod(hint or 1 for hint in hints)


def _may_outgrow_its_inputs(node: Node) -> bool:
    """With dynamic shapes, `pos[:, None] - pos` may be small now and huge later."""
    inputs = [
        ancestor
        for ancestor in ancestors([node])
        if ancestor.op in _INPUTS and isinstance(ancestor.meta.get("val"), torch.Tensor)
    ]
    return _dynamic_dimensions(node) > max([1, *map(_dynamic_dimensions, inputs)])


def _dynamic_dimensions(node: Node) -> int:
    """The power with which its size grows, so that a flattened (batch, length) counts as two."""

    def elements(size_of_symbols: int) -> float:
        formulas = [internals.inductor.formula_of(size) for size in node.meta["val"].shape if not isinstance(size, int)]
        return math.prod(
            abs(float(formula.subs(dict.fromkeys(formula.free_symbols, size_of_symbols)))) or 1 for formula in formulas
        )

    return round(math.log2(elements(1 << 17) / elements(1 << 16)))
