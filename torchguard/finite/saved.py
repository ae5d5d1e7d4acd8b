"""Where a NaN can have come from, by what autograd has saved. This needs no op log.

A saved tensor that is finite clears all that lies behind it. One that is bad narrows the search to what lies behind
it, but only if no later op can have discarded its bad values.
"""

from __future__ import annotations

import math
import re
from typing import Any, Iterator, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from ..introspect.graphs import nodes_from
from ..introspect.values import holds_nan, is_bad, is_readable
from ..runtime import internals
from ..runtime.tensors import holds_its_data
from . import ops

Edge = Tuple[Any, int]  # a node, and the number of its forward op's result


class Given(NamedTuple):
    """A bad tensor that no op in the graph has made: a parameter, or one that needs no gradient."""

    tensor: Tensor
    user: Any  # the node


class Region(NamedTuple):
    """The cause is one of these."""

    nodes: Sequence[Any]  # earliest first
    givens: Sequence[Given]
    has_unseen_input: bool  # an op had an input that needs no gradient, and that it did not save
    bad_value: Tensor | None  # where the region ends
    is_all_guilty: bool = True  # every bad value of a lone given has mattered


class SavedValues:
    def __init__(self, value: Tensor) -> None:
        self._end: Edge = value.grad_fn, value.output_nr
        self._values: dict[Edge, Tensor] = {self._end: value}
        self._constants: dict[Any, dict[str, Tensor]] = {}
        self._states: dict[Edge, bool | None] = {}
        for node in ops.nodes_behind(value):
            self._collect(node)

    def _collect(self, node: Any) -> None:
        constants = self._constants[node] = {}
        for name, tensor in internals.autograd.saved_tensors(node):
            if tensor.grad_fn is not None:
                self._values.setdefault((tensor.grad_fn, tensor.output_nr), tensor)
            elif not (tensor.requires_grad or name.startswith(("result", "output", "total_weight"))):
                constants[name] = tensor
        for tensor in internals.autograd.inputs_of(internals.autograd.checkpoint_of(node)):
            if tensor.grad_fn is not None:
                self._values.setdefault((tensor.grad_fn, tensor.output_nr), tensor)
        if isinstance(node, internals.autograd.CustomBackward):  # it may save values of its own, as compiled code does
            constants.clear()
        if hasattr(node, "variable"):
            self._values[node, 0] = node.variable

    def region(self) -> Region:
        nodes = self._uncleared(self._end)
        first: tuple[int, Edge | Given] = internals.autograd.sequence_number(self._end[0]), self._end
        keeping_inf = {
            each
            for each in ops.behind_only(ops.KEEPS_EVERY_INF, self._end[0])
            if ops.family_of_node(each) in ops.KEEPS_EVERY_INF
        }
        for node in self._keeping_every_nan(nodes):
            for order, found in self._bad_inputs(node, node in keeping_inf):
                first = min(first, (order, found), key=lambda pair: (pair[0], not isinstance(pair[1], Given)))
        found = first[1]
        if isinstance(found, Given):
            return Region((), [found], False, found.tensor)
        nodes = self._uncleared(found)
        givens = [given for node in nodes for given in self._givens(node)]
        made_by = [node for node in nodes if not hasattr(node, "variable")]
        has_unseen_input = any(map(self._has_unseen_input, made_by))
        return Region(made_by, givens, has_unseen_input, self._value_of(found), is_all_guilty=False)

    def _uncleared(self, end: Edge) -> list[Any]:
        nodes = nodes_from(
            [end[0]], follows=lambda node, edge: node in self._constants and self._is_bad(edge) is not False
        )
        return sorted(nodes, key=internals.autograd.sequence_number)

    def _keeping_every_nan(self, nodes: Sequence[Any]) -> list[Any]:
        """Those whose inputs reach the end or a layer, whichever elements are NaN."""
        starts = dict.fromkeys([self._end[0], *(node for node in nodes if ops.family_of_node(node) in ops.LAYERS)])
        keeping = {node for node in (*nodes, *starts) if ops.family_of_node(node) in ops.KEEPS_EVERY_NAN}
        return list(nodes_from(filter(keeping.__contains__, starts), follows=lambda _, edge: edge[0] in keeping))

    def _bad_inputs(self, node: Any, keeps_inf: bool) -> Iterator[tuple[int, Edge | Given]]:
        """Those that are sure to matter if the node's result does, each after its place in the forward pass."""
        family, order = ops.family_of_node(node), internals.autograd.sequence_number(node)

        def matters(tensor: Tensor | None) -> bool:
            if tensor is None or holds_nan(tensor):
                return tensor is not None
            if keeps_inf and is_bad(tensor, may_be_a_mask=True):
                return True
            enters_a_layer = family in ops.LAYERS or (
                family in ("t", "to_copy") and tensor.requires_grad and tensor.is_leaf
            )
            return enters_a_layer and is_bad(
                tensor, may_be_a_mask=tensor.dim() < 2 or family == "baddbmm"
            )  # as a bias may

        yield from ((order, given) for given in self._givens(node) if matters(given.tensor))
        for edge in internals.autograd.next_edges(node):
            if edge[0] is not None and not hasattr(edge[0], "variable") and matters(self._value_of(edge)):
                yield internals.autograd.sequence_number(edge[0]), edge

    def _givens(self, node: Any) -> Iterator[Given]:
        is_training = internals.autograd.saved_value(node, "training") is True
        for name, tensor in self._constants.get(node, {}).items():
            is_unused = name.startswith("running") and is_training
            if not is_unused and is_bad(tensor, may_be_a_mask=bool(re.search("mask|bias", name))):
                yield Given(tensor, node)
        for edge in internals.autograd.next_edges(node):
            if hasattr(edge[0], "variable") and self._is_bad(edge):
                yield Given(edge[0].variable, node)

    def _has_unseen_input(self, node: Any) -> bool:
        if ops.family_of_node(node) in (*ops.LAYERS, *ops.OF_ONE_ARGUMENT):  # a missing bias has an edge too
            return False
        saved = sum(tensor.is_floating_point() or not tensor.dim() for tensor in self._constants.get(node, {}).values())
        return internals.autograd.next_nodes(node).count(None) > saved

    def _is_bad(self, edge: Edge) -> bool | None:
        """None if its value is not known."""
        if edge not in self._states:
            tensor = self._value_of(edge)
            is_known = is_readable(tensor) and holds_its_data(internals.tensors.local_part(tensor))
            self._states[edge] = is_bad(tensor) if is_known else False if self._cannot_overflow(edge[0]) else None
        return self._states[edge]

    def _cannot_overflow(self, node: Any) -> bool:
        """For a product of matrices, which does not save its result."""
        if ops.family_of_node(node) not in ("mm", "addmm", "bmm"):
            return False
        edges = internals.autograd.next_edges(node)
        inputs = [*self._constants.get(node, {}).values(), *(self._behind_views(edge) for edge in edges if edge[0])]
        if len(inputs) < len(edges) or not all(is_readable(each) and holds_its_data(each) for each in inputs):
            return False
        bound = math.prod(each.detach().abs().max().item() + 1 for each in inputs) * max(
            max(each.shape, default=1) for each in inputs
        )
        return bool(bound < min(torch.finfo(each.dtype).max for each in inputs))

    def _behind_views(self, edge: Edge) -> Any:
        while (
            edge[0] is not None and edge not in self._values and ops.family_of_node(edge[0]) in (*ops.VIEWS, "to_copy")
        ):
            edge = internals.autograd.next_edges(edge[0])[0]
        return self._values.get(edge)

    def _value_of(self, edge: Edge) -> Any:
        return self._values[edge] if edge in self._values else self._computed_again(edge[0])

    def _computed_again(self, node: Any) -> Tensor | None:
        """For an op whose inputs are all at hand, and which is cheap."""
        family, edges = ops.family_of_node(node), internals.autograd.next_edges(node)
        first, constants = self._values.get(edges[0]) if edges else None, self._constants.get(node, {})
        if first is None or internals.tensors.is_a_wrapper(first) or not holds_its_data(first):
            return None
        if family == "logit":
            return torch.logit(first.detach(), internals.autograd.saved_value(node, "eps"))
        if family in ops.OF_ONE_ARGUMENT:
            return getattr(torch, family)(first.detach())  # type: ignore[no-any-return]
        if family == "embedding" and "indices" in constants:
            return first.detach()[constants["indices"]]
        return None
