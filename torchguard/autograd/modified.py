"""A tensor that the backward pass needs "has been modified by an inplace operation"."""

from __future__ import annotations

import itertools
import re
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..introspect.failed_call import FailedCall
from ..introspect.graphs import leaves_from, op_of
from ..introspect.history import history, key_of_memory
from ..introspect.model_tree import trained_by
from ..introspect.objects import attributes_of, is_a, items_of
from ..messages.text import Fact, compose
from ..runtime import internals
from ..runtime.internals.autograd import next_nodes, sequence_number
from ..runtime.internals.tensors import version_of, view_base
from .graph import FailedGraph, stepped_since

_DESCRIPTION = re.compile(r"\[[^\[]* \[([\d, ]*)\]\].* is at version (\d+); expected version (\d+)")
_NODES_TO_A_WEIGHT = 8
_ASSIGNMENTS = ("copy_slices", "index_put", "index_put_impl", "copy_backwards")
_POSITIONS = {"self": 0, "input": 0, "weight": 1, "mat1": -2, "mat2": -1, "other": -1}  # among a node's inputs
_PASS_IT_ON = "Where a list or a caller holds the old tensor, store or return the new one."
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


class Stale(NamedTuple):
    saver: Any  # the node
    argument: str  # of its op, or the result
    tensor: Tensor | None  # only recent torch shows it
    shape: list[int]
    version: int
    writes: int

    @property
    def is_its_output(self) -> bool:
        return self.argument.startswith("result")


def about(text: str, call: FailedCall) -> str | None:
    graph = FailedGraph(call)
    stale = _find(graph, text)
    if stale is None:
        return None
    weight = _weight_behind(graph, stale)
    return _of_another_tensor(graph, stale) if weight is None else _of_a_weight(graph, stale, weight)


def _find(graph: FailedGraph, text: str) -> Stale | None:
    """The first saved tensor that fails in the same words."""
    described = _DESCRIPTION.search(text)
    if described is None:
        return None
    shape, version = [int(size) for size in re.findall(r"\d+", described[1])], int(described[2])
    for node in graph.nodes:
        for name, reason, tensors in internals.autograd.unreadable_tensors(node):
            if described[0] in reason:
                alike = [each for each in tensors if list(each.shape) == shape and version_of(each) == version]
                tensor = alike[0] if len(alike) == 1 else None
                return Stale(node, name, tensor, shape, version, version - int(described[3]))
    return None


def _weight_behind(graph: FailedGraph, stale: Stale) -> Tensor | None:
    """The parameter, buffer or other leaf that it is, or is a view of."""
    if stale.tensor is None:
        return _weight_by_position(stale)
    leaves = leaves_from([stale.saver], _NODES_TO_A_WEIGHT)
    base, tree = view_base(stale.tensor), graph.names.tree
    registered = (own for _, _, own in itertools.chain(tree.parameters(), tree.buffers()))
    return next((own for own in itertools.chain(leaves, registered) if own is stale.tensor or own is base), None)


def _weight_by_position(stale: Stale) -> Tensor | None:
    inputs, position = next_nodes(stale.saver), _POSITIONS.get(stale.argument)
    node: Any = inputs[position] if position is not None and -len(inputs) <= position < len(inputs) else None
    node = next_nodes(node)[0] if node is not None and op_of(node) in ("t", "as_strided") else node
    weight = node.variable if internals.autograd.is_a_leaf(node) else None
    is_alike = weight is not None and (sorted(weight.shape), version_of(weight)) == (sorted(stale.shape), stale.version)
    return weight if is_alike else None


def _of_a_weight(graph: FailedGraph, stale: Stale, weight: Tensor) -> str:
    names = graph.names
    name = names.weights.get(id(weight)) or names.variable_of(weight)
    what, lines = f"that tensor is {f'`{name}`' if name else 'a weight'}", _lines(graph, stale, weight, None)
    trainers = [each for each in names.optimizers if any(own is weight for own in trained_by(each))]
    movers = [id(each) for each in trainers if _has_ever_moved(each, weight)]
    stepped = next((each for each in stepped_since(stale.saver) if id(each) in movers), None)
    if stepped is None:
        facts = [("trainer", names.label_of(each)) for each in trainers[:1]]
        headline = f"{what}, which has been written to since the forward pass."
        return compose(headline, facts, lines, _cure_for_a_write(graph, weight))
    headline = f"{what}, which {names.label_of(stepped)} stepped after the forward pass."
    if state := graph.successors_of(graph.edges_across(stepped)):
        earlier = "That forward pass belongs to an earlier step, whose graph this one continues."
        return compose(headline, lines, earlier, graph.advice_for_a_state(state))
    advice = (
        "Compute this loss from a new forward pass after that step. If the loss is to train those weights too, you "
        "can instead step only after this backward pass."
    )
    return compose(headline, lines, advice)


def _has_ever_moved(optimizer: Optimizer, weight: Tensor) -> bool:
    """A step passes over a weight that has no gradient. Only an optimizer that keeps a state shows that."""
    stateful = [key for key, state in items_of(attributes_of(optimizer).get("state")) or () if state]
    return any(key is weight for key in stateful) if stateful else weight.requires_grad


def _cure_for_a_write(graph: FailedGraph, weight: Tensor) -> str:
    tree = graph.names.tree
    wrappers = (each.module for each in tree.members.values() if is_a(each.module, DistributedDataParallel))
    is_broadcast = any(attributes_of(ddp).get("broadcast_buffers") for ddp in wrappers)
    if is_broadcast and any(own is weight for _, _, own in tree.buffers()):
        return (
            "DDP overwrites buffers at each forward pass. If you make two before one backward pass, join their inputs "
            "into one batch, or pass broadcast_buffers=False."
        )
    return "Write to it only after this backward pass, or compute the loss from a new forward pass after the write."


def _of_another_tensor(graph: FailedGraph, stale: Stale) -> str:
    op, is_custom = op_of(stale.saver), is_a(stale.saver, internals.autograd.CustomBackward)
    role = "the output of" if stale.is_its_output else "one saved by" if is_custom else "an input of"
    key = key_of_memory(stale.tensor)
    holders = [(name, own) for name, own in graph.names.tensors if key and key_of_memory(own) == key]
    users = [node for node in graph.nodes if stale.is_its_output and stale.saver in next_nodes(node)]
    suspects = [node for node in users if next_nodes(node)[0] is stale.saver]
    writer = _writer_of(graph, stale, [own for _, own in holders])
    writer = writer or next(filter(_is_known_to_write, suspects), None)
    if writer is not None:
        advice = _cure_for(op_of(writer))
    elif len(users) == len(suspects) == 1 and op_of(users[0]) in _SIGNS:
        advice = (
            f"The graph shows it going only into {op_of(users[0])}, which may be {_in_words(users[0])}. "
            f"{_cure_for(op_of(users[0]))} Otherwise look for a write through detach() or under no_grad()."
        )
    else:
        advice = "Write to it only after the backward pass, or write into a clone() of it."
    return compose(
        f"that tensor is {role} {op}" + (f", overwritten by {_in_words(writer)}." if writer else "."),
        graph.layer_near(stale.saver),
        [("held in", f"`{name}`") for name, _ in holders[:1]],
        _lines(graph, stale, stale.tensor, writer),
        advice,
    )


def _writer_of(graph: FailedGraph, stale: Stale, holders: list[Tensor]) -> Any:
    """An op in place becomes the tensor's `grad_fn`, and has the earlier one as its first input."""
    before = [stale.saver] if stale.is_its_output else [node for node in next_nodes(stale.saver) if node is not None]
    tensors = [] if stale.tensor is None else [stale.tensor, *holders]
    for tensor in tensors:
        node = tensor.grad_fn if list(tensor.shape) == stale.shape and view_base(tensor) is None else None
        for _ in range(stale.writes):
            if node is None or sequence_number(node) <= sequence_number(stale.saver):
                break
            earlier = next(iter(next_nodes(node)), None)
            if earlier in before:
                return node
            node = earlier
    return None


def _is_known_to_write(node: Any) -> bool:
    """To its first input. Under `locate`, its line may show that."""
    op, site = op_of(node), history.line_that_made(node)
    forms = [f".{op}_(", *([f"{_SIGNS[op]}="] if op in _SIGNS else [])]
    line = "" if site is None else site.source().partition("#")[0]
    return op == "copy_slices" or any(form in line and line.count(form.strip("=_(")) == 1 for form in forms)


def _in_words(writer: Any) -> str:
    op = op_of(writer)
    return "a write to it or to a part of it" if op in _ASSIGNMENTS else f"an in-place {op}"


def _cure_for(op: str) -> str:
    if op in _ASSIGNMENTS or not (hasattr(Tensor, op) or hasattr(functional, op)):
        return f"Write into a clone() of it. {_PASS_IT_ON}"
    if op not in _SIGNS:
        return f"Use {op} without the trailing underscore, or with inplace=False. {_PASS_IT_ON}"
    dropout = ", and give a dropout inplace=False" if op == "mul" else ""
    return f"Write `x = x {_SIGNS[op]} y` in place of `x {_SIGNS[op]}= y` or `x.{op}_(y)`{dropout}. {_PASS_IT_ON}"


def _lines(graph: FailedGraph, stale: Stale, tensor: Tensor | None, writer: Any) -> list[Fact]:
    """Only `locate` knows them."""
    wrote = None if writer is None else history.line_that_made(writer)
    if wrote is None and tensor is not None:
        wrote = history.line_that_wrote(tensor, stale.saver, graph.frames)
    sites = ("saved", history.line_that_made(stale.saver)), ("written", wrote)
    return [(label, site.with_source()) for label, site in sites if site is not None]
