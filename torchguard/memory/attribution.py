"""Gives each allocated block to what holds it. Where several things do, the first in this order gets it."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from ..introspect import heap
from ..introspect.failed_call import FailedCall
from ..introspect.heap import instances_of
from ..introspect.model_tree import ModelTree, buffers_of, parameters_of, trained_by
from ..messages.text import dtype_and_shape
from ..runtime import internals, stack
from .allocator import Blocks, Shortage, Unclaimed, own_bytes
from .breakdown import Breakdown, Held, HeldByError, Role
from .graphs import Graph, Graphs
from .holders import FEWEST_ALIKE, Holder, holders_of
from .owners import Owners
from .reach import Reach, Reached, earlier_errors, live_variables, state_of

_WORTH_A_SEARCH = 0.02  # of the allocated memory
ROUNDING = 0.01  # of the figures in torch's message


class Attribution:
    def __init__(self, call: FailedCall, error: BaseException, shortage: Shortage, blocks: Blocks) -> None:
        self._call, self._shortage, self._unclaimed = call, shortage, Unclaimed(blocks)
        self.breakdown = Breakdown()
        self._seen: dict[int, Any] = {}
        live = Reach(live_variables(call), self._seen)
        self.owners = Owners(live)
        self.tree, self.graphs = self.owners.tree, Graphs(self.owners.tree, self.owners.untrained())

        self._count_models(self.tree, live.optimizers, [reached.value for reached in live.tensors])
        self._count_variables(holders_of(live.tensors, self.tree))
        if self._is_much_unclaimed():
            self._count_inputs_of_checkpoints()
        if self._is_much_unclaimed() and live.is_complete:  # or else the program may hold what seems to be an error's
            self._count_earlier_errors(error, live.errors)
        if self._is_much_unclaimed() and self._unclaimed.may_be_held_by(instances_of(Tensor)):
            self._count_the_rest_of_the_heap()
        self.breakdown.held.sort(key=lambda held: -held.size)
        self.breakdown.is_checkpointed = self.graphs.is_checkpointed or any(
            map(internals.training.is_checkpointing, call.frames)
        )
        self.breakdown.unknown = self._unclaimed.total
        freed = shortage.allocated - shortage.idle_in_pools - sum(blocks.sizes.values())
        self.breakdown.freed = freed if freed > ROUNDING * shortage.allocated else 0

    def _is_much_unclaimed(self) -> bool:
        return self._unclaimed.total > _WORTH_A_SEARCH * self._shortage.allocated

    def _count_models(self, tree: ModelTree, optimizers: Sequence[Optimizer], tensors: Sequence[Tensor]) -> None:
        """An optimizer may be all that is left of an old model."""
        labels = self.owners.labels if tree is self.tree else {}
        for module, path, _ in tree.members.values():
            self._count_weights(labels.get(path[0], path[0]), [*parameters_of(module), *buffers_of(module)])
        for optimizer in optimizers:
            self._count_weights(label := self.owners.label_of(optimizer), trained_by(optimizer))
            self.breakdown.optimizers[label] += self._unclaimed.claim(state_of(optimizer))
        self._count_weights("", [tensor for tensor in tensors if issubclass(type(tensor), Parameter)])

    def _count_weights(self, label: str, weights: Sequence[Tensor]) -> None:
        self.breakdown.parameters[label] += self._unclaimed.claim(weights)
        self.breakdown.gradients[label] += self._unclaimed.claim(_gradients_of(weights))

    def _count_variables(self, holders: list[Holder]) -> None:
        graphs = [self.graphs.behind(self._call.roots_of_backward())]
        outer = [holder for holder in holders if not holder.root.is_in_forward]
        counts = {holder: holder.count_of_like_items() for holder in outer if holder.is_a_container}
        gatherers = [holder for holder in outer if counts.get(holder, 0) >= FEWEST_ALIKE or holder.may_be_a_sum()]
        spent: set[Holder] = set()  # results whose backward passes have run
        # The last step's `loss` is also in the list or in the sum, so those come first.
        for holder in sorted(gatherers, key=lambda holder: (-counts.get(holder, 0), holder.age())):
            without_a_graph = sum(not self.graphs.has_made(tensor) for tensor in holder.tensors)
            graph = self.graphs.behind(holder.tensors)
            if not graph.saved and min(without_a_graph, counts.get(holder, 0)) >= FEWEST_ALIKE:
                spent.add(holder)
            if graph.passes >= FEWEST_ALIKE:
                self._hold(holder, Role.GRAPHS, graph.passes, [saved.tensor for saved in graph.saved])
            else:
                graphs.append(graph)
        graphs.append(self.graphs.behind(tensor for holder in holders for tensor in holder.tensors))
        for graph in graphs:
            self._count_activations(graph)
        shapes = {tensor.shape for member in self.tree.members.values() for tensor in parameters_of(member.module)}
        for holder in sorted(holders, key=lambda holder: (holder.precedence(), -counts.get(holder, 0))):
            count = counts.get(holder, 0)
            self._hold(holder, self._role_of(holder, count, shapes, holder in spent), count)

    def _role_of(self, holder: Holder, like_items: int, shapes_of_weights: set[torch.Size], is_spent: bool) -> Role:
        tensors = [tensor for tensor in holder.tensors if not tensor.is_nested]
        if holder.root.is_in_forward or (not is_spent and any(tensor.grad_fn is not None for tensor in tensors)):
            return Role.OF_THE_STEP
        if len(tensors) > 1 and shapes_of_weights and {tensor.shape for tensor in tensors} >= shapes_of_weights:
            return Role.WEIGHTS
        return Role.RESULTS if like_items >= FEWEST_ALIKE else Role.OTHER

    def _hold(self, holder: Holder, role: Role, count: int, saved: Sequence[Tensor] = ()) -> None:
        tensors = holder.tensors
        if size := self._unclaimed.claim([*tensors, *_gradients_of(tensors), *saved]):
            example = dtype_and_shape(max(tensors, key=lambda tensor: own_bytes(tensor, self._shortage.gpu)))
            is_an_operand = any(operand.tensor is tensor for operand in self._call.operands for tensor in tensors)
            self.breakdown.held.append(
                Held(size, holder.name, role, example, holder.is_a_container, is_an_operand, holder.root.site, count)
            )

    def _count_activations(self, graph: Graph) -> None:
        breakdown = self.breakdown
        for tensor, layer, is_a_cast_weight, is_needed in graph.saved:
            size = self._unclaimed.claim([tensor])
            if is_a_cast_weight:
                breakdown.cast_weights += size
            elif size:
                breakdown.activations[layer or ()] += size
                breakdown.of_single_rows += size * (not tensor.is_nested and tensor.dim() > 2 and len(tensor) == 1)
                if layer and not is_needed:
                    breakdown.of_untrained_models[self.owners.labels[layer[0]]] += size

    def _count_inputs_of_checkpoints(self) -> None:
        """They are kept beside the graph, and not in it."""
        for tensor in filter(self.graphs.has_made, instances_of(Tensor)):
            self.breakdown.activations[()] += self._unclaimed.claim([tensor])

    def _count_earlier_errors(self, error: BaseException, kept: Sequence[Reached]) -> None:
        for earlier in earlier_errors(self._call, error, kept):
            reach = Reach(earlier.variables(), self._seen)
            size = self._claim_all([*reach.modules, *reach.optimizers, *(found.value for found in reach.tensors)])
            sites = (place.site for place in earlier.places if not stack.is_plumbing(place.site.file))
            if size:
                site = next(sites, earlier.places[0].site)
                self.breakdown.held_by_errors.append(HeldByError(size, earlier.name, earlier.kind, site))

    def _count_the_rest_of_the_heap(self) -> None:
        """What is alive is counted before the garbage, which may share its memory."""
        unreachable = heap.unreachable_objects()
        dead = set(map(id, unreachable))
        kinds: tuple[type[Any], ...] = Module, Optimizer, Tensor
        alive = [found for found in instances_of(*kinds) if id(found) not in dead]
        modules, optimizers, tensors = ([found for found in alive if issubclass(type(found), kind)] for kind in kinds)
        tree = ModelTree(module for module in modules if id(module) not in self.tree.members)
        self._count_models(tree, optimizers, tensors)
        in_graphs_of_garbage = self.graphs.behind(found for found in unreachable if issubclass(type(found), Tensor))
        theirs = [saved.tensor for saved in in_graphs_of_garbage.saved]
        theirs += _gradients_of(found for found in unreachable if issubclass(type(found), Tensor))
        only_saved = set(map(id, theirs))  # such a tensor is held from C++, and so never seems unreachable
        others = [tensor for tensor in tensors if id(tensor) not in only_saved and not self.graphs.has_made(tensor)]
        self._count_activations(self.graphs.behind(others))
        self.breakdown.unnamed = self._unclaimed.claim(others)
        self.breakdown.garbage = self._claim_all([*unreachable, *theirs])

    def _claim_all(self, objects: Sequence[Any]) -> int:
        """With their gradients and their graphs."""
        tensors = [found for found in objects if issubclass(type(found), Tensor)]
        for found in objects:
            if issubclass(type(found), Module) and internals.modules.is_initialized(found):
                tensors += [*parameters_of(found), *buffers_of(found)]
        saved = (saved.tensor for saved in self.graphs.behind(tensors).saved)
        return self._unclaimed.claim([*tensors, *_gradients_of(tensors), *saved])


def _gradients_of(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    gradients = (tensor.grad for tensor in tensors if tensor.is_leaf)
    return (gradient for gradient in gradients if gradient is not None)
