"""An optimizer that gets no gradients, and one whose gradients are never cleared."""

from __future__ import annotations

import collections
import enum
import functools
import math
import weakref
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..introspect.graphs import leaves_from
from ..introspect.model_tree import trained_by, with_gradients
from ..introspect.namespace import Namespace
from ..introspect.objects import is_a
from ..messages.text import listing
from ..rules.mistakes import Mistake
from ..runtime import internals, stack
from .looking import BackwardWatch, Look, read_norms, readable, readable_by_id

_STEPS = 2  # that have to bear out what the first suggested
_PASSES_READ_FOR_A_STEP = 4


class StepWatch(BackwardWatch):
    """It follows an optimizer's next steps, and the backward passes between them."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._steps = weakref.ref(optimizer), 0
        super().__init__()

    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer is not self._optimizer():
            return
        self._steps += 1
        self.look(self._at_step, optimizer)
        if self._steps == _STEPS:
            self.look(lambda look: look.read([], lambda _: self._judge(look)))  # once all the numbers have come
            self.stop()

    def _at_step(self, look: Look, optimizer: Optimizer) -> None:
        raise NotImplementedError

    def _judge(self, look: Look) -> None:
        raise NotImplementedError

    def _parameters(self) -> list[Tensor]:
        optimizer = self._optimizer()
        return [] if optimizer is None else trained_by(optimizer)


class NoGradients(StepWatch):
    """An optimizer may be idle on purpose. So all that gets gradients has to stand still, with no optimizer."""

    mistake = Mistake.WRONG_OPTIMIZER

    def __init__(self, optimizer: Optimizer) -> None:
        self._passes = 0  # since the last step
        self._receivers: set[int] = set()  # the ids of the parameters that get gradients
        self._norms: dict[int, list[float]] = collections.defaultdict(list)  # by id
        super().__init__(optimizer)

    def before_backward(self, look: Look, roots: list[Any]) -> None:
        self._passes += 1
        if self._passes > _PASSES_READ_FOR_A_STEP:
            return
        own, leaves = set(map(id, self._parameters())), list(leaves_from(roots))
        values = readable_by_id(leaves)
        if not own or own & values.keys() or len(values) < len(leaves):
            return self.stop()
        self._receivers.update(id(leaf) for leaf in leaves if is_a(leaf, Parameter))
        read_norms(look, values, self._note)

    def _note(self, norms: dict[int, float]) -> None:
        for key, norm in norms.items():
            self._norms[key].append(norm)

    def _at_step(self, look: Look, optimizer: Optimizer) -> None:
        if not self._passes or with_gradients(optimizer):
            return self.stop()
        self._passes = 0
        # It may take the gradients from elsewhere, as one with a copy of the weights in float32 does.
        read_norms(look, readable_by_id(trained_by(optimizer)), self._note)

    def _judge(self, look: Look) -> None:
        optimizer, names = self._optimizer(), Namespace(list(stack.frames()))
        held = [parameter for other in names.optimizers if other is not optimizer for parameter in trained_by(other)]
        is_trained = any(len(set(norms)) > 1 for norms in self._norms.values()) or self._norms.keys() & map(id, held)
        left = {key for key in self._receivers if len(self._norms[key]) >= _STEPS}
        if optimizer is not None and left and not is_trained and not any(map(_is_a_shard, held + self._parameters())):
            known = [name for key, name in names.weights.items() if key in left][:3]
            receivers = listing(known, total=len(left)) if known else "other parameters"
            look.warn(
                f"{names.label_of(optimizer)} steps, but none of its parameters gets a gradient, so it trains nothing.",
                f"The gradients go to {receivers}, which it does not hold.",
                "Make the optimizer from the model that you run, after that is built and its layers are replaced.",
            )


class Moment(enum.Enum):
    BEFORE_BACKWARD = enum.auto()
    AFTER_BACKWARD = enum.auto()
    AFTER_STEP = enum.auto()


class Uncleared(StepWatch):
    """Each backward pass finds the gradients as the last pass or step left them. Most programs end this at once."""

    mistake = Mistake.UNCLEARED_GRADIENTS

    def __init__(self, optimizer: Optimizer, followed: list[Tensor]) -> None:
        self._followed = set(map(id, followed))
        # Another's may keep momentum in the gradients, or gather them over several calls before it acts.
        self._is_torchs = type(optimizer).__module__.startswith("torch.")
        self._versions = _versions_of(optimizer)
        self._norms: list[float] = []
        self._has_grown = self._has_given_up = False
        super().__init__(optimizer)

    def before_backward(self, look: Look, roots: list[Any]) -> None:
        self._read(look, Moment.BEFORE_BACKWARD)

    def after_backward(self, look: Look) -> None:
        self._read(look, Moment.AFTER_BACKWARD)

    def _at_step(self, look: Look, optimizer: Optimizer) -> None:
        before, self._versions = self._versions, _versions_of(optimizer)
        if self._versions == before and not self._is_torchs:
            return self._give_up()
        self._read(look, Moment.AFTER_STEP)

    def _read(self, look: Look, moment: Moment) -> None:
        gradients = {id(own): own.grad for own in self._parameters() if id(own) in self._followed}
        present = {key: gradient for key, gradient in gradients.items() if gradient is not None}
        if len(present) < len(self._followed):
            return self._give_up()
        values = {key: value for key, gradient in present.items() if (value := readable(gradient)) is not None}
        read_norms(look, values, functools.partial(self._compare, moment))

    def _compare(self, moment: Moment, by_id: dict[int, float]) -> None:
        before, now = self._norms, list(by_id.values())
        self._norms = now
        if moment is Moment.BEFORE_BACKWARD:
            is_uncleared = not before or now == before
        elif moment is Moment.AFTER_BACKWARD:
            is_uncleared, self._has_grown = True, self._has_grown or now != before
        else:
            is_uncleared = self._has_grown and (now == before or (self._is_torchs and _is_clipped(before, now)))
            self._has_grown = False
        if not (is_uncleared and any(now) and all(map(math.isfinite, now))):
            self._give_up()

    def _give_up(self) -> None:
        self._has_given_up = True
        self.stop()

    def _judge(self, look: Look) -> None:
        optimizer = self._optimizer()
        if optimizer is not None and not self._has_given_up:
            look.warn(
                f"the gradients of {Namespace(list(stack.frames())).label_of(optimizer)} are not cleared between its "
                "steps, so each step also applies all the earlier gradients.",
                "Call its zero_grad() before the backward() of its own loss, or before the first of those that you "
                "accumulate for one step.",
            )


def _is_a_shard(parameter: Tensor) -> bool:
    """Then the graph has another tensor in its place."""
    return internals.tensors.is_a_wrapper(parameter) or internals.tensors.is_flattened_by_fsdp(parameter)


def _versions_of(optimizer: Optimizer) -> list[int | None]:
    return [internals.tensors.version_of(parameter) for parameter in trained_by(optimizer)]


def _is_clipped(before: list[float], now: list[float]) -> bool:
    """Whether all have shrunk by one factor."""
    factors = [new / old for old, new in zip(before, now) if old]
    return len(factors) > 1 and 0.98 * max(factors) <= min(factors) and max(factors) <= 1
