"""Where the allocated memory went, in bytes, and all else that the causes are judged on."""

from __future__ import annotations

import enum
import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Tuple

from torch.optim import Optimizer

from ..introspect.failed_call import FailedCall
from ..introspect.model_tree import trained_by
from ..runtime.stack import Site
from .allocator import Blocks, Shortage
from .graphs import Graphs
from .owners import Owners


class Role(enum.Enum):
    """Of the tensors that a variable holds."""

    OF_THE_STEP = enum.auto()  # made from this batch, or the batch itself
    GRAPHS = enum.auto()  # of several forward passes
    RESULTS = enum.auto()  # many of one kind
    WEIGHTS = enum.auto()  # a second copy of them
    OTHER = enum.auto()


class Held(NamedTuple):
    size: int
    name: str
    role: Role
    example: str  # the dtype and the shape of its largest tensor
    is_a_container: bool
    is_an_operand: bool  # of the call that failed
    site: Site | None
    count_of_items: int  # of forward passes, or of like items


class HeldByError(NamedTuple):
    size: int
    name: str | None  # None while it is being handled
    kind: str
    site: Site


Layer = Tuple[str, ...]  # its path, which is empty if that is not known


@dataclass
class Breakdown:
    parameters: Counter[str] = field(default_factory=Counter)  # by the label of their holder, with its buffers
    gradients: Counter[str] = field(default_factory=Counter)  # likewise
    optimizers: Counter[str] = field(default_factory=Counter)  # their state, by label
    cast_weights: int = 0
    activations: Counter[Layer] = field(default_factory=Counter)
    of_untrained_models: Counter[str] = field(default_factory=Counter)  # of the activations, by the model's label
    of_single_rows: int = 0  # of the activations, those whose batch dimension is 1
    is_checkpointed: bool = False
    held: list[Held] = field(default_factory=list)  # the largest first
    held_by_errors: list[HeldByError] = field(default_factory=list)
    garbage: int = 0
    unnamed: int = 0  # tensors that are alive, and that no variable was found for
    freed: int = 0  # between the failure and the count
    unknown: int = 0

    @property
    def of_activations(self) -> int:
        return sum(self.activations.values())

    @property
    def of_the_step(self) -> int:
        """What shrinks with the batch."""
        return self.of_activations + self.freed + self.held_as(Role.OF_THE_STEP)

    def held_as(self, *roles: Role) -> int:
        return sum(held.size for held in self.held if held.role in roles)

    def of_owner(self, label: str) -> int:
        return self.parameters[label] + self.gradients[label] + self.optimizers[label]

    def largest_layers(self) -> list[tuple[str, int]]:
        """Like layers are added up, and each goes with its block: the op that saved a tensor may have come after it."""
        known = {layer: size for layer, size in self.activations.items() if layer and size}
        has_several_models = len({layer[0] for layer in known}) > 1
        groups: Counter[str] = Counter()
        for (model, *names), size in known.items():
            path = ["*" if name.isdigit() else name for name in names]
            block = path[:-1] if len(path) > 1 and path[-1] != "*" else path
            groups[".".join(block if block and block[0] != "*" and not has_several_models else [model, *block])] += size
        return groups.most_common()


@dataclass
class OomContext:
    call: FailedCall
    shortage: Shortage
    blocks: Blocks
    breakdown: Breakdown
    owners: Owners
    graphs: Graphs

    def share(self, size: float) -> float:
        """Of what torch could have had."""
        return size / max(1, self.shortage.capacity)

    @property
    def stepping(self) -> Optimizer | None:
        return self.call.stepping

    @functools.cached_property
    def at_work(self) -> set[str]:
        """The keys of the models that are running, that have a part in a graph, or that are being stepped."""
        running = {key for module in self.call.modules if (key := self.owners.key_of(module))}
        stepped = set() if self.stepping is None else self.owners.models_of(self.stepping)
        return running | stepped | {layer[0] for layer in self.graphs.layers()}

    @functools.cached_property
    def optimizers(self) -> list[Optimizer]:
        """Those that train what is at work. One whose weights another is stepping has been replaced."""
        if self.stepping is not None:
            taken = set(map(id, trained_by(self.stepping)))
            others = (each for each in self.owners.optimizers if not taken.issuperset(map(id, trained_by(each))))
            return [self.stepping, *filter(self._trains_what_is_at_work, others)]
        return list(filter(self._trains_what_is_at_work, self.owners.optimizers))

    def _trains_what_is_at_work(self, optimizer: Optimizer) -> bool:
        return bool(self.owners.models_of(optimizer) & self.at_work) or self.graphs.has_used(trained_by(optimizer))

    @functools.cached_property
    def labels_at_work(self) -> set[str]:
        return {*map(self.owners.labels.__getitem__, self.at_work), *map(self.owners.label_of, self.optimizers)}

    @functools.cached_property
    def activations_to_come(self) -> int:
        """In the rest of the stack of layers that is running, if those are like the ones so far."""
        members = self.owners.tree.members
        paths = (members[id(module)].path for module in self.call.modules[::-1] if id(module) in members)
        path = next((path for path in paths if path[-1].isdigit()), None)
        if path is None or self.call.backward_frame is not None:
            return 0
        stack, done = path[:-1], int(path[-1]) + 1
        count = sum(member.path[:-1] == stack for member in members.values())
        so_far = sum(size for layer, size in self.breakdown.activations.items() if layer[: len(stack)] == stack)
        return so_far * max(0, count - done) // done
