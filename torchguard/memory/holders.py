"""The variables and attributes that hold tensors, and which of them gather many of one kind."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, field
from typing import Iterable

from torch import Tensor

from ..introspect.model_tree import ModelTree
from ..introspect.objects import Attribute, Path, spelled
from ..runtime import stack
from ..runtime.internals.autograd import sequence_number
from .reach import Reached, Root

FEWEST_ALIKE = 3  # two of a kind may be a pair, such as two crops
_FEWEST_NAMED_ITEMS = 8  # fewer keys that are strings may be the fields of a record
_SUMS = ("AddBackward", "CatBackward", "CopySlices")


@dataclass(eq=False)
class Holder:
    """A variable, or an attribute of one, with all that its containers hold."""

    name: str
    root: Root
    members: list[tuple[Path, Tensor]] = field(default_factory=list)  # each with its path within the holder

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self.members]

    @property
    def is_a_container(self) -> bool:
        return any(path for path, _ in self.members)

    def count_of_like_items(self) -> int:
        """The most items in one container that have a tensor of one kind at the same place."""
        keys = collections.defaultdict(set)
        for path, tensor in self.members:
            for at, key in enumerate(path):
                if not isinstance(key, Attribute):
                    keys[path[:at], path[at + 1 :], tensor.dtype, tensor.dim()].add(key)
        counts = (len(found) for found in keys.values() if len(found) >= _FEWEST_NAMED_ITEMS or not _are_names(found))
        return max(counts, default=0)

    def may_be_a_sum(self) -> bool:
        """Whether it may have been built up in a loop, as by `total += loss`."""
        graphs = (tensor for tensor in self.tensors if tensor.grad_fn is not None)
        return any(tensor.numel() == 1 or type(tensor.grad_fn).__name__.startswith(_SUMS) for tensor in graphs)

    def precedence(self) -> int:
        """A tensor with several holders goes to the lowest: the forward pass, then the program, and then torch."""
        is_torchs = self.root.site is not None and stack.is_plumbing(self.root.site.file)
        return 0 if self.root.is_in_forward else 2 if is_torchs else 1

    def age(self) -> int:
        """The lower, the later its newest graph was made."""
        return -max((sequence_number(tensor.grad_fn) for tensor in self.tensors if tensor.grad_fn), default=0)


def _are_names(keys: Iterable[object]) -> bool:
    return any(type(key) is str for key in keys)


def holders_of(reached: Iterable[Reached], tree: ModelTree) -> list[Holder]:
    """The same attribute of several layers, as a hook fills on each, is one holder."""
    holders: dict[tuple[object, Path], Holder] = {}
    layers: dict[Holder, set[tuple[str, ...]]] = collections.defaultdict(set)
    for root, path, tensor in reached:
        depth = next((at for at, key in enumerate(path) if not isinstance(key, Attribute)), len(path))
        member = tree.members.get(id(root.module))
        key = (id(root) if member is None else member.path[0], path[:depth])
        if key not in holders:
            start = root.name if root.module is None else tree.name_of(root.module)
            holders[key] = Holder(start + spelled(path[:depth]), root)
        within = path[depth:] if member is None or depth == len(path) else (Attribute(member.name), *path[depth:])
        holders[key].members.append((within, tensor))
        layers[holders[key]].update([] if member is None else [member.path])
    for (_, attributes), holder in holders.items():
        if len(paths := layers[holder]) > 1:
            shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths))
            holder.name = f"{'.'.join(names[0] for names in shared)}.*{spelled(attributes)}"
    return list(holders.values())
