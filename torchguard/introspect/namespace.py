"""What the program calls its models, optimizers and tensors, as far as its variables tell."""

from __future__ import annotations

import collections
import functools
from types import FrameType
from typing import Any, Iterator, Sequence

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..runtime import internals, stack, steps
from ..runtime.call_sites import running_modules
from . import objects
from .model_tree import ModelTree
from .objects import Attribute, Found, attributes_of, is_a


class Namespace:
    def __init__(self, frames: Sequence[FrameType]) -> None:
        programs = [frame for frame in frames if not stack.is_plumbing(frame.f_code.co_filename)]
        by_frame = list(zip(programs, objects.reach(programs)))
        self._found = [found for _, some in by_frame for found in some]
        self._users = [some for frame, some in by_frame if not stack.is_installed(frame.f_code.co_filename)]
        running = (module for module, _ in running_modules(frames)[::-1])
        self.tree = ModelTree([*running, *self._instances_of(Module)])
        classes = collections.Counter(map(self.tree.name_of, self.tree.models))
        for model, kind in [(model, self.tree.name_of(model)) for model in self.tree.models]:
            if classes[kind] > 1 and (variable := self.variable_of(model)):
                self.tree.rename(model, variable)
        self.weights = self.tree.names_of_weights()

    def _instances_of(self, kind: type) -> list[Any]:
        return [found.value for found in self._found if is_a(found.value, kind)]

    def variable_of(self, value: object) -> str | None:
        """The user's plainest name, and then the outermost: a helper calls every optimizer `optimizer`."""
        holders = (found for some in self._users[::-1] for found in some if found.value is value)
        best = min(filter(_has_a_name, holders), key=lambda found: found.depth, default=None)
        return None if best is None else objects.variable_name(best)

    def is_a_list(self, variable: str) -> bool:
        found = (*self._found, *self._kept_by_modules())
        return any(is_a(each.value, list) and objects.variable_name(each) == variable for each in found)

    def label_of(self, optimizer: Optimizer) -> str:
        variable, kind = self.variable_of(optimizer), type(optimizer).__name__
        return f"the optimizer `{variable}`" if variable else f"the {kind} optimizer"

    @functools.cached_property
    def optimizers(self) -> list[Optimizer]:
        return list({id(each): each for each in (*steps.optimizers(), *self._instances_of(Optimizer))}.values())

    @functools.cached_property
    def tensors(self) -> list[tuple[str, Tensor]]:
        """Those in variables, and those that the modules keep beside their parameters."""
        found = (*self._found, *objects.tensors_within(self._kept_by_modules()))
        named = (each for each in found if is_a(each.value, Tensor) and _has_a_name(each))
        return [(objects.variable_name(each), each.value) for each in named]

    def _kept_by_modules(self) -> Iterator[Found]:
        variables = {id(model): self.variable_of(model) for model in self.tree.models}
        for member in self.tree.members.values():
            variable = variables.get(id(self.tree.model_of(member.module)))
            owner = ".".join([variable, *member.attributes]) if variable else member.name
            for name, value in {**attributes_of(member.module), **internals.modules.buffers_of(member.module)}.items():
                if name not in internals.modules.TABLES and is_a(value, (Tensor, tuple, list, dict)):
                    yield Found((owner, Attribute(name)), value)


def _has_a_name(found: Found) -> bool:
    """Whether the program could spell the whole way to it."""
    is_in_a_closure = any(isinstance(step, Attribute) and step.startswith("<") for step in found.path)
    return len(found.path) > found.depth and not is_in_a_closure
