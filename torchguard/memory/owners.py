"""The models and the optimizers: the variable that holds each, and which trains which."""

from __future__ import annotations

import collections

from torch.nn import Module
from torch.optim import Optimizer

from ..introspect.model_tree import ModelTree, parameters_of, trained_by
from .reach import Reach


class Owners:
    """A model's key is the first part of its layers' paths: its class or, if others share that, its variable."""

    def __init__(self, live: Reach) -> None:
        self._live, self.tree, self.optimizers = live, ModelTree(live.modules), live.optimizers
        weighty = {member.path[0] for member in self.tree.members.values() if parameters_of(member.module)}
        classes = [(model, self.tree.name_of(model)) for model in self.tree.models]
        counts = collections.Counter(kind for _, kind in classes)
        self.labels: dict[str, str] = {}  # by key, for messages
        for number, (model, kind) in enumerate(classes, start=1):
            variable, key = live.name_of(model), kind
            if counts[kind] > 1 and kind in weighty:
                key = variable if variable and variable not in self.labels else f"{variable or kind} #{number}"
                self.tree.rename(model, key)
            self.labels[key] = f"`{variable}` ({kind})" if variable else key

    def label_of(self, optimizer: Optimizer) -> str:
        variable, kind = self._live.name_of(optimizer), type(optimizer).__name__
        return f"`{variable}` ({kind})" if variable else kind

    def key_of(self, module: Module) -> str | None:
        member = self.tree.members.get(id(module))
        return None if member is None else member.path[0]

    def models_of(self, optimizer: Optimizer) -> set[str]:
        return {user.path[0] for weight in trained_by(optimizer) for user in self.tree.users.get(id(weight), ())}

    def untrained(self) -> set[str]:
        """Only beside a model that is trained. An optimizer may also work on copies of the weights."""
        trained = {key for optimizer in self.optimizers for key in self.models_of(optimizer)}
        return set(self.labels) - trained if trained else set()

    def modules_of(self, keys: set[str]) -> list[Module]:
        return [model for model in self.tree.models if self.key_of(model) in keys]
