"""Keeps a check from changing where floats are rounded.

A kernel computes bfloat16 and float16 values in float32, and rounds only those that it stores. So a check may not
store such a value, nor come between it and its readers.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from ...runtime import internals
from ...runtime.tensors import tensors_in
from . import storage
from .graph_ops import bookmark
from .storage import walk

_PRODUCTS = {"mm", "bmm", "_int_mm", "_scaled_mm"}
_BIASED_PRODUCTS = {"addmm", "baddbmm", "convolution"}  # on a GPU, the next kernel may be the one to add the bias
_LOOKUPS = {"index", "gather", "embedding"}
_COPIES = {*_LOOKUPS, "cat", "clone"}


def is_unrounded(node: Node) -> bool:
    """Whether it is a low-precision value that has more bits inside a kernel than in memory."""
    is_low = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in _values(node))
    return is_low and not (_is_in_memory(node) or storage.is_view(node) or storage.op_name(node) in _COPIES)


def comes_from_unrounded(value: Node) -> bool:
    """That includes an index or a float32 value, which may come out otherwise in a kernel of its own."""
    return any(map(is_unrounded, walk([value], lambda node: [] if _is_kept(node) else _fused_inputs(node))))


def check_could_change(value: Node) -> bool:
    """A check also ends the kernel that makes its value, so whatever else that makes is stored for later readers."""
    if comes_from_unrounded(value):
        return True
    sources = walk([value], _fused_inputs)
    floats = [node for node in sources if _holds_floats(node)]
    if not floats or all(storage.is_view(node) or _is_in_memory(node) for node in sources):
        return False
    later = walk([value], _fused_users)
    read_later = walk(later, lambda node: [] if node is value else _fused_inputs(node)) - later
    return any(map(is_unrounded, read_later & walk(floats, _fused_users)))


def computed_again(values: list[Node]) -> list[Node]:
    """Copies for a check to read. If the originals were stored, Inductor would store other values after them."""
    if not values:
        return []
    copied = walk(values, lambda node: node.all_input_nodes if _can_repeat(node) else [])
    copies: dict[Node, Node] = {}
    for node in [node for node in values[0].graph.nodes if node in copied and _can_repeat(node)]:
        copies[node] = node.graph.node_copy(node, lambda old: copies.get(old, old))
    return [copies.get(value, value) for value in values]


def _can_repeat(node: Node) -> bool:
    if _is_kept(node) or _is_in_memory(node) or node.target is operator.getitem or "unbacked_bindings" in node.meta:
        return False
    tags = getattr(node.target, "tags", ())
    is_simple = storage.op_name(node) in storage.PLAIN_MAKERS | _LOOKUPS or torch.Tag.pointwise in tags
    return (is_simple or storage.is_view(node)) and torch.Tag.nondeterministic_seeded not in tags


def _is_in_memory(node: Node) -> bool:
    """Whether it is an input, or comes from a kernel that is fused with no other."""
    if node.target is operator.getitem:
        return _is_in_memory(node.all_input_nodes[0])
    if node.op != "call_function" or not internals.dispatch.is_overload(node.target):
        return True
    name = storage.op_name(node)
    is_on_cpu = all(tensor.device.type == "cpu" for tensor in _values(node))
    if name == "topk" or (name == "sort" and is_on_cpu):
        return True
    if name in _PRODUCTS or (name in _BIASED_PRODUCTS and is_on_cpu):
        return not internals.inductor.fuses_into_products()
    return not storage.is_view(node) and internals.inductor.is_left_to_torchs_kernel(node.target)


def _is_kept(node: Node) -> bool:
    """Whether it is stored with or without a check, and loses nothing by that."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    if storage.op_name(maker) in storage.STORED_ANYWAY and not _holds_floats(node):
        return True
    is_exact = all(not tensor.is_floating_point() or tensor.element_size() >= 4 for tensor in _values(node))
    users = [
        user for user in node.users if user.target is not bookmark and not storage.op_name(user).startswith("sym_")
    ]
    return is_exact and any(map(_is_in_memory, users))


def _fused_inputs(node: Node) -> list[Node]:
    return [] if _is_in_memory(node) else [each for each in node.all_input_nodes if _values(each)]


def _fused_users(node: Node) -> list[Node]:
    return [user for user in node.users if _values(user) and not _is_in_memory(user)]


def _values(node: Node) -> list[torch.Tensor]:
    return list(tensors_in([node.meta.get("val")]))


def _holds_floats(node: Node) -> bool:
    return any(tensor.is_floating_point() for tensor in _values(node))
