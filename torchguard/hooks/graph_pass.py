"""Finds the index ops in a graph that Inductor is about to lower, and routes their indices through a check."""

from __future__ import annotations

import hashlib
import operator
import re
from typing import Any, Iterator, NamedTuple

import torch
from torch.fx import GraphModule, Node

from .. import rules
from ..rules.checking import INT_OR_LONG
from .graph_check import Check, checked

aten = torch.ops.aten

_RULE_OF = {op.partition(".")[0]: rule.name for op, rule in rules.by_op(rules.RULES).items() if rule.checks_values}
_BY_DIM = (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
_BY_LIST = (aten.index, aten.index_put, aten.index_put_)
_RESHAPES = (aten.unsqueeze.default, aten.view.default, aten.reshape.default)


class _Use(NamedTuple):
    """An index as the user passed it, and the nodes that turn it into the op's argument."""

    source: Node
    steps: list[Node]
    dim: int
    ignore: int | None = None


def _graphs(module: Any) -> list[GraphModule]:
    return [each for each in module.modules() if isinstance(each, GraphModule)] if module is not None else []


def insert_checks(module: GraphModule) -> None:
    if any(node.op == "placeholder" and node.name.startswith("tangents") for node in module.graph.nodes):
        return  # a backward graph: the forward pass has checked its indices
    for graph_module in _graphs(module):
        for node in list(graph_module.graph.nodes):
            _guard(node)
        graph_module.recompile()


def origins_digest(module: Any) -> str:
    """Changes whenever a line or module name that a check would quote changes."""
    origins = {(_lines(node), _module(node)) for each in _graphs(module) for node in each.graph.nodes}
    return hashlib.sha256(repr(sorted(origins)).encode()).hexdigest()


def _lines(node: Node) -> tuple[tuple[str, int], ...]:
    found = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return tuple((file, int(line)) for file, line in reversed(found))


def _module(node: Node) -> tuple[str, str]:
    """The path and class of the innermost module, from a source such as L['self']._modules['wpe']."""
    source, kind = [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1]
    parts = re.findall(
        r"\w+", re.sub(r"getattr|_modules|_orig_mod|^\W*[LG]\['\w+'\]", " ", source.replace("getattr(", ""))
    )
    return ".".join(parts), getattr(kind, "__name__", str(kind).rpartition(".")[2])


def _arguments(node: Node) -> Iterator[tuple[Node, int]]:
    """Each index argument, with the dimension of the first argument that it addresses."""
    packet = getattr(node.target, "overloadpacket", None)
    args: Any = node.args
    if packet is aten.embedding:
        yield args[1], 0
    elif packet in _BY_DIM:
        yield args[2], args[1]
    elif packet in _BY_LIST:
        yield from ((index, dim) for dim, index in enumerate(args[1]) if index is not None)


def _trace_back(node: Node, index: Any, dim: int, is_label: bool) -> _Use:
    """Go above a broadcast, which would be copied in full, and above what the decomposition of a loss added."""
    steps: list[Node] = []
    ignore = None
    while True:
        from_the_loss = is_label and _lines(index) == _lines(node)
        if index.target is aten.expand.default or (from_the_loss and index.target in _RESHAPES):
            source = index.args[0]
        elif from_the_loss and ignore is None and (ignore := _ignored_by(index)) is not None:
            source = index.args[1]
        else:
            return _Use(index, steps, dim, ignore)
        steps.insert(0, index)
        index = source


def _ignored_by(node: Any) -> int | None:
    """The `ignore_index` in `where(target != ignore_index, target, 0)`."""
    if node.target is aten.where.self and node.args[0].target is aten.ne.Scalar:
        target, ignored = node.args[0].args
        if target is node.args[1] and isinstance(ignored, int):
            return ignored
    return None


def _guard(node: Node) -> None:
    arguments = list(_arguments(node))
    origin = getattr(getattr(node.meta.get("original_aten", node.target), "overloadpacket", None), "__name__", "")
    if not arguments or origin not in _RULE_OF:  # other decompositions make their own indices
        return
    rule, source = _RULE_OF[origin], node.args[0]
    assert isinstance(source, Node)
    values = [index.meta.get("val") for index, _ in arguments]
    if not all(isinstance(value, torch.Tensor) and value.dtype in INT_OR_LONG for value in values):
        return  # a mask
    shape = source.meta["val"].shape or (1,)
    dims = [dim % len(shape) for _, dim in arguments]
    if any(isinstance(size, int) and size == 0 for dim, size in enumerate(shape) if dim not in dims):
        return  # an empty result reads nothing

    uses = [_trace_back(node, index, dim, rule == "cross_entropy") for (index, _), dim in zip(arguments, dims)]
    check = Check(rule, origin, dims, uses[0].ignore, _lines(node), _module(node))
    graph = node.graph
    with graph.inserting_before(node):
        sizes = [_size(source, dim, shape[dim]) for dim in dims]
        results = graph.call_function(checked, ([use.source for use in uses], sizes, check.encode()))
        with source.meta["val"].fake_mode:
            results.meta["val"] = [use.source.meta["val"].clone(memory_format=torch.contiguous_format) for use in uses]
        replacements = {index: _redo(use, results, at) for at, ((index, _), use) in enumerate(zip(arguments, uses))}
    node.args = (source, *torch.fx.map_arg(node.args[1:], lambda argument: replacements.get(argument, argument)))


def _size(source: Node, dim: int, size: Any) -> Any:
    if isinstance(size, int):
        return size
    node = source.graph.call_function(aten.sym_size.int, (source, dim))
    node.meta["val"] = size
    return node


def _redo(use: _Use, results: Node, at: int) -> Node:
    """Rebuild the op's argument from the checked copy. That dependency is what makes the check run first."""
    graph = results.graph
    new = graph.call_function(operator.getitem, (results, at))
    new.meta["val"] = results.meta["val"][at]
    old = use.source
    for step in use.steps:
        copy = graph.node_copy(step)
        copy.replace_input_with(old, new)
        old, new = step, copy
    return new
