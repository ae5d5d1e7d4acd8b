"""Turns the bookmarks of a graph that Inductor is about to lower into checks that run ahead of its kernels."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from ...runtime import internals
from ...runtime.installed import BUILD
from ...state import policy
from . import rounding, storage
from .fused_call import FusedCall, decode, encode
from .graph_ops import VALUE_RULES, after, bookmark, enforce_rules

aten = torch.ops.aten

TOO_LARGE = "large values that are computed inside a compiled kernel, which only Inductor's own assert sees"
ROUNDED = "values in a compiled kernel with low-precision floats, where a check could change how those are rounded"
_KERNEL_WRAPPERS = ("triton_kernel_wrapper_functional", "auto_functionalized", "auto_functionalized_v2")
_RESHAPES = (aten.unsqueeze.default, aten.view.default, aten.reshape.default)


class _Bookmarked(NamedTuple):
    node: Node
    call: FusedCall
    chains: list[list[Node]]  # for each tensor: as the user passed it, then the views that lead to the op's argument
    sizes: Sequence[Any]

    @property
    def tensors(self) -> list[Node]:
        return [chain[0] for chain in self.chains]

    @property
    def needs(self) -> list[Node]:
        return [*self.tensors, *(size for size in self.sizes if isinstance(size, Node))]


def release_rounded_values(module: GraphModule) -> None:
    """Before the backward graph is split off, since a value that a bookmark holds would be saved for it."""
    for node in _bookmarks_in(module.graph):
        tensors: Any = node.args[0]
        if not _reaches_a_hook(node) and any(map(rounding.comes_from_unrounded, tensors)):
            example = tensors[0].meta["val"]
            with module.graph.inserting_before(node), example.fake_mode:
                nothing = module.graph.call_function(aten.empty.memory_format, ([],), {"device": example.device})
                nothing.meta["val"] = torch.empty((), device=example.device)
            node.args = [nothing], [], encode([_unchecked(node, ROUNDED).call])
            module.recompile()


def place_checks(module: GraphModule) -> None:
    internals.inductor.lower_as_dependency(after)
    for graph_module in module.modules():
        if isinstance(graph_module, GraphModule) and _bookmarks_in(graph_module.graph):
            _place_in(graph_module.graph, _is_backward(module.graph) or _is_backward(graph_module.graph))
            graph_module.recompile()


def _bookmarks_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is bookmark]


def _is_backward(graph: Graph) -> bool:
    return any(node.op == "placeholder" and node.name.startswith("tangents") for node in graph.nodes)


def _place_in(graph: Graph, is_backward: bool) -> None:
    nodes = _bookmarks_in(graph)
    fused = [] if is_backward else [_read(node) for node in nodes if not _reaches_a_hook(node)]
    distinct: dict[object, _Bookmarked] = {}  # a subgraph may be traced twice
    for bookmarked in fused:
        if bookmarked.call.unchecked and BUILD.release < (2, 9):  # they drop an op whose result is unused
            policy.enclosing().tell_unchecked(bookmarked.call.unchecked)
        distinct.setdefault((encode([bookmarked.call]), *bookmarked.needs), bookmarked)
    groups: dict[object, list[_Bookmarked]] = {}
    for bookmarked in distinct.values():
        device = bookmarked.node.args[0][0].meta["val"].device  # type: ignore[index,union-attr]
        key = device if storage.follow_from_inputs(bookmarked.needs) else bookmarked.node
        groups.setdefault(key, []).append(bookmarked)
    for group in groups.values():
        _insert_check(graph, group)
    for node in nodes:
        graph.erase_node(node)
    graph.eliminate_dead_code()


def _reaches_a_hook(node: Node) -> bool:
    op = internals.dispatch.find_op(decode(node.args[2])[0].op)  # type: ignore[arg-type]
    survives = any(user.target is op for tensor in node.all_input_nodes for user in tensor.users)
    return survives and internals.inductor.is_left_to_torchs_kernel(op)


def _read(node: Node) -> _Bookmarked:
    args: Any = node.args
    tensors, sizes, text = args
    (call,) = decode(text)
    if call.unchecked:
        return _unchecked(node, call.unchecked)
    chains = [_chain(node, tensor) for tensor in tensors]
    if any(rounding.check_could_change(chain[0]) for chain in chains):
        return _unchecked(node, ROUNDED)
    if VALUE_RULES[call.op].is_explicit or all(storage.is_cheap_to_store(chain[0]) for chain in chains):
        return _Bookmarked(node, call, chains, [storage.from_input_sizes(size, node) for size in sizes])
    return _unchecked(node, TOO_LARGE)


def _unchecked(node: Node, reason: str) -> _Bookmarked:
    (call,) = decode(node.args[2])  # type: ignore[arg-type]
    return _Bookmarked(node, call._replace(args=[], kwargs={}, unchecked=reason), [], [])


def _chain(bookmarked: Node, tensor: Any) -> list[Node]:
    """Go above a broadcast, which would be stored in full, or above the reshaping that the same call did."""
    chain, call = [tensor], bookmarked.meta.get("source_fn_stack")
    while chain[0].target is aten.expand.default:
        chain.insert(0, chain[0].args[0])
    is_broadcast = len(chain) > 1
    while not is_broadcast and call and chain[0].target in _RESHAPES and chain[0].meta.get("source_fn_stack") == call:
        chain.insert(0, chain[0].args[0])
    return chain


def _insert_check(graph: Graph, group: list[_Bookmarked]) -> None:
    """One op, and so one sync, for the whole group, where its first call is."""
    first = group[0].node
    order = {node: at for at, node in enumerate(graph.nodes)}
    for node in sorted(
        storage.ancestors([need for bookmarked in group[1:] for need in bookmarked.needs]), key=order.__getitem__
    ):
        if order[node] > order[first]:
            first.prepend(node)
    example = first.args[0][0].meta["val"]  # type: ignore[index,union-attr]
    tensors = [tensor for bookmarked in group for tensor in bookmarked.tensors]
    sizes = [size for bookmarked in group for size in bookmarked.sizes]
    with graph.inserting_before(first), example.fake_mode:
        tensors = rounding.computed_again(tensors)
        done = graph.call_function(
            enforce_rules, (tensors, sizes, encode([bookmarked.call for bookmarked in group]), example.device)
        )
        done.meta["val"] = torch.empty((), dtype=torch.bool, device=example.device)
    for bookmarked in group:
        for chain in bookmarked.chains:
            if chain[0].meta["val"].device == example.device:
                _make_readers_follow(done, bookmarked.node, chain, VALUE_RULES[bookmarked.call.op].is_explicit)


def _make_readers_follow(done: Node, bookmarked: Node, chain: list[Node], guards_a_custom_kernel: bool) -> None:
    """Later ops read `after(done, x)`. That is x, costs nothing once fused, and cannot be scheduled earlier."""
    graph, source = bookmarked.graph, chain[0]
    later, node = set(), bookmarked.next
    while node.op != "root":
        later.add(node)
        node = node.next
    with graph.inserting_before(bookmarked), source.meta["val"].fake_mode:
        copies = [graph.call_function(after, (done, source))]
        copies[0].meta["val"] = torch.where(done.meta["val"], source.meta["val"], source.meta["val"])
        for old, view in zip(chain, chain[1:]):
            copies.append(graph.node_copy(view))
            copies[-1].replace_input_with(old, copies[-2])
    for old, new in zip(chain, copies):
        old.replace_all_uses_with(new, lambda user: user in later and _only_reads(user))
        if guards_a_custom_kernel and old.meta["val"].is_contiguous():  # so that the copy has the same strides
            old.replace_all_uses_with(new, lambda user: user in later and _is_a_custom_kernel(user))


def _is_a_custom_kernel(user: Node) -> bool:
    if internals.dispatch.is_overload(user.target):
        is_foreign = user.target.namespace not in ("aten", "prims", "torchguard")  # type: ignore[union-attr]
        return is_foreign and not internals.dispatch.writes_to_arguments(user.target)
    return getattr(user.target, "__name__", "") in _KERNEL_WRAPPERS


def _only_reads(user: Node) -> bool:
    """Anything else may depend on where the tensor lies in memory."""
    if user.op != "call_function" or not internals.dispatch.is_overload(user.target) or user.target is bookmark:
        return False
    if internals.dispatch.writes_to_arguments(user.target):
        return False
    return user.target.namespace in ("aten", "prims") and "strided" not in user.name and "sym_" not in user.name  # type: ignore[union-attr]
