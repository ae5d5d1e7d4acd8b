"""Gives each allocated block to what holds it. Where several things do, the first in this order gets it."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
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
from .holders import FEWEST_STEPS, Holder, holders_of
from .reach import Reach, Reached, earlier_errors, live_variables, state_of

_WORTH_A_SEARCH = 0.02  # of the allocated memory
_ROUNDING = 0.01  # of the figures in torch's message
_MOST_WORKSPACES = 4  # one for each thread and stream that has used cuBLAS


class Attribution:
    def __init__(self, call: FailedCall, error: BaseException, shortage: Shortage, blocks: Blocks) -> None:
        self._call, self._shortage, self._unclaimed = call, shortage, Unclaimed(blocks)
        self.breakdown = Breakdown()
        self._seen: dict[int, Any] = {}
        live = Reach(live_variables(call), self._seen)
        self.tree, self.optimizers = ModelTree(live.modules), live.optimizers
        self._graphs = Graphs(self.tree)

        self._count_models(self.tree, live.optimizers, [reached.value for reached in live.tensors])
        self._count_variables(holders_of(live.tensors, self.tree))
        self._count_workspaces(blocks)
        if self._is_much_unclaimed():
            self._count_inputs_of_checkpoints()
        if self._is_much_unclaimed() and live.is_complete:  # or else the program may hold what seems to be an error's
            self._count_earlier_errors(error, live.errors)
        if self._is_much_unclaimed():
            self._count_the_rest_of_the_heap()
        if call.backward_frame is not None:
            self._count_unfinished_gradients(blocks)
        self._count_ddps_buckets()
        self.breakdown.held.sort(key=lambda held: -held.size)
        self.breakdown.is_checkpointed = self._graphs.is_checkpointed
        self.breakdown.unknown = self._unclaimed.total
        freed = shortage.allocated - sum(blocks.sizes.values())
        self.breakdown.freed = freed if freed > _ROUNDING * shortage.allocated else 0

    def models_at_work(self) -> list[Module]:
        """The outermost module that is running, or else the models that have a part in a graph."""
        running = [self.tree.members.get(id(module)) for module in self._call.modules[-1:]]
        paths = {member.path[:1] for member in running if member is not None}
        paths = paths or {layer[:1] for layer in self._graphs.layers()}
        return [module for module, path, _ in self.tree.members.values() if path in paths]

    def _is_much_unclaimed(self) -> bool:
        return self._unclaimed.total > _WORTH_A_SEARCH * self._shortage.allocated

    def _count_models(self, tree: ModelTree, optimizers: Sequence[Optimizer], tensors: Sequence[Tensor]) -> None:
        breakdown, claim = self.breakdown, self._unclaimed.claim
        parameters = [tensor for tensor in tensors if issubclass(type(tensor), Parameter)]
        parameters += [tensor for optimizer in optimizers for tensor in trained_by(optimizer)]
        for module, path, _ in tree.members.values():
            own = parameters_of(module)
            breakdown.parameters[path[0]] += claim([*own, *buffers_of(module)])
            parameters += own
        breakdown.parameters[""] += claim(parameters)
        breakdown.gradients += claim(_gradients_of(parameters))
        for optimizer in optimizers:
            breakdown.optimizers[type(optimizer).__name__] += claim(state_of(optimizer))

    def _count_variables(self, holders: list[Holder]) -> None:
        graphs = [self._graphs.behind(self._call.roots_of_backward())]
        outer = [holder for holder in holders if not holder.root.is_in_forward]
        counts = {holder: holder.count_of_like_items() for holder in outer if holder.is_a_container}
        gatherers = [holder for holder in outer if counts.get(holder, 0) >= FEWEST_STEPS or holder.may_be_a_sum()]
        spent: set[Holder] = set()  # results whose backward passes have run
        # The last step's `loss` is also in the list or in the sum, so those come first.
        for holder in sorted(gatherers, key=lambda holder: (-counts.get(holder, 0), holder.age())):
            of_earlier_steps = sum(not self._graphs.has_made(tensor) for tensor in holder.tensors)
            graph = self._graphs.behind(holder.tensors)
            if not graph.saved and min(of_earlier_steps, counts.get(holder, 0)) >= FEWEST_STEPS:
                spent.add(holder)
            if graph.passes >= FEWEST_STEPS:
                self._hold(holder, Role.GRAPHS, graph.passes, [saved.tensor for saved in graph.saved])
            else:
                graphs.append(graph)
        graphs.append(self._graphs.behind(tensor for holder in holders for tensor in holder.tensors))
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
        return Role.RESULTS if like_items >= FEWEST_STEPS else Role.OTHER

    def _hold(self, holder: Holder, role: Role, count: int, saved: Sequence[Tensor] = ()) -> None:
        tensors = holder.tensors
        if size := self._unclaimed.claim([*tensors, *_gradients_of(tensors), *saved]):
            example = dtype_and_shape(max(tensors, key=lambda tensor: own_bytes(tensor, self._shortage.gpu)))
            is_an_operand = any(operand.tensor is tensor for operand in self._call.operands for tensor in tensors)
            self.breakdown.held.append(
                Held(size, holder.name, role, example, holder.is_a_container, is_an_operand, holder.root.site, count)
            )

    def _count_activations(self, graph: Graph) -> None:
        for tensor, layer, is_a_cast_weight in graph.saved:
            size = self._unclaimed.claim([tensor])
            if is_a_cast_weight:
                self.breakdown.cast_weights += size
            elif size:
                self.breakdown.activations[_group_of(layer)] += size

    def _count_inputs_of_checkpoints(self) -> None:
        """They are kept beside the graph, and not in it."""
        for tensor in filter(self._graphs.has_made, instances_of(Tensor)):
            self.breakdown.activations[""] += self._unclaimed.claim([tensor])

    def _count_workspaces(self, blocks: Blocks) -> None:
        sizes = internals.cuda.workspace_sizes(torch.cuda.get_device_capability(self._shortage.gpu))
        addresses = [address for address in self._unclaimed.sizes if blocks.requested[address] in sizes]
        if len(addresses) <= len(sizes) * _MOST_WORKSPACES:
            self.breakdown.workspaces = sum(self._unclaimed.sizes.pop(address) for address in addresses)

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
        modules = [module for module in instances_of(Module) if id(module) not in dead]
        optimizers = [optimizer for optimizer in instances_of(Optimizer) if id(optimizer) not in dead]
        tensors = [tensor for tensor in instances_of(Tensor) if id(tensor) not in dead]
        tree = ModelTree(module for module in modules if id(module) not in self.tree.members)
        self._count_models(tree, optimizers, tensors)
        in_graphs_of_garbage = self._graphs.behind(found for found in unreachable if issubclass(type(found), Tensor))
        theirs = [saved.tensor for saved in in_graphs_of_garbage.saved]
        theirs += _gradients_of(found for found in unreachable if issubclass(type(found), Tensor))
        only_saved = set(map(id, theirs))  # such a tensor is held from C++, and so never seems unreachable
        others = [tensor for tensor in tensors if id(tensor) not in only_saved and not self._graphs.has_made(tensor)]
        self._count_activations(self._graphs.behind(others))
        self.breakdown.unnamed = self._unclaimed.claim(others)
        self.breakdown.garbage = self._claim_all([*unreachable, *theirs])

    def _claim_all(self, objects: Sequence[Any]) -> int:
        """With their gradients and their graphs."""
        tensors = [found for found in objects if issubclass(type(found), Tensor)]
        for found in objects:
            if issubclass(type(found), Module) and internals.modules.is_initialized(found):
                tensors += [*parameters_of(found), *buffers_of(found)]
        saved = (saved.tensor for saved in self._graphs.behind(tensors).saved)
        return self._unclaimed.claim([*tensors, *_gradients_of(tensors), *saved])

    def _count_unfinished_gradients(self, blocks: Blocks) -> None:
        """The engine keeps that of a tied weight to itself, until the last layer that uses it has added its part."""
        members = self.tree.members.values()
        tied = {
            id(own): own for module, _, _ in members for own in parameters_of(module) if self.tree.users[id(own)][1:]
        }
        for size in (own_bytes(weight, self._shortage.gpu) for weight in tied.values() if weight.requires_grad):
            address = next((address for address in self._unclaimed.sizes if blocks.requested[address] == size), None)
            self.breakdown.gradients += 0 if address is None else self._unclaimed.sizes.pop(address)

    def _count_ddps_buckets(self) -> None:
        """They are as large as the gradients, and no Python object stands for them."""
        members = self.tree.members.values()
        for wrapper in (module for module, _, _ in members if issubclass(type(module), DistributedDataParallel)):
            trained = [tensor for tensor in Module.parameters(wrapper) if tensor.requires_grad]
            room = sum(own_bytes(tensor, self._shortage.gpu) for tensor in trained) * (1 + _ROUNDING)
            room -= self.breakdown.gradients if wrapper.gradient_as_bucket_view else 0
            for address, size in sorted(self._unclaimed.sizes.items(), key=lambda block: -block[1]):
                if size <= room + (2 << 20):
                    room -= size
                    self.breakdown.ddp_buckets += self._unclaimed.sizes.pop(address)


def _gradients_of(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    gradients = (tensor.grad for tensor in tensors if tensor.is_leaf)
    return (gradient for gradient in gradients if gradient is not None)


def _group_of(layer: tuple[str, ...] | None) -> str:
    """Like layers are added up, and each goes with its block: the op that saved a tensor may have come after it."""
    if not layer:
        return ""
    model, *path = ["*" if name.isdigit() else name for name in layer]
    block = path[:-1] if len(path) > 1 and path[-1] != "*" else path
    return ".".join(block if block and block[0] != "*" else [model, *block])
