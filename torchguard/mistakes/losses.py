"""Losses that are given the wrong kind of input or target."""

from __future__ import annotations

import collections
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..introspect import modules
from ..introspect.graphs import nodes_from, op_of
from ..messages.text import number, summary
from ..reroute.losses import NONE
from ..rules.mistakes import Mistake
from ..runtime import internals, stack
from ..runtime.calls import Args
from ..runtime.stack import Site
from ..runtime.tensors import PLAIN_TYPES
from . import looking
from .looking import BackwardWatch, Look, look, readable

_LOOKS = 8
_CALLS_WITH_ONE_CLASS = 3  # a table may have a column with one value, and a contrastive loss a short batch
_MOST_NODES = 2000
_NEAR = 6  # nodes

_VIEWS = {"view", "unsafe_view", "reshape_alias", "t", "transpose", "permute", "squeeze", "unsqueeze", "alias"}
_MOVES = _VIEWS | {"clone", "to_copy", "slice", "select", "index"}  # these leave each value as it is
_SUMS_AND_SCALES = _MOVES | {"add", "mul", "div", "sum", "mean", "stack"}

Check = Callable[..., None]  # it takes the line, the loss, and the arguments of torch's function


class LossLine:
    def __init__(self) -> None:
        self.looks_left = _LOOKS
        self._heads_with_one_class: list[int] = []  # for each such call, the id of the nearest parameter

    def look(self, check: Check, loss: Any, args: Args) -> None:
        """Only at a loss that can be trained on."""
        is_plain = type(loss) is Tensor and all(type(tensor) in PLAIN_TYPES for tensor in args[:2]) and len(args) >= 5
        with internals.modes.no_torch_function():
            if is_plain and loss.requires_grad and not args[0].is_nested and looking.settings_for_a_look():
                self.looks_left -= 1
                check(self, loss, *args)

    def has_always_had_one_class(self, logits: Tensor) -> bool:
        """A line may serve many heads, so one of them has to come round again."""
        heads = self._heads_with_one_class
        if logits.shape[:2][-1] == 1:
            heads.append(id(next(modules.nearest_parameters(logits.grad_fn), None)))
        return len(heads) == _LOOKS - self.looks_left >= _CALLS_WITH_ONE_CLASS and len(set(heads)) < len(heads)


def _cross_entropy(line: LossLine, loss: Tensor, input: Tensor, *_: Any) -> None:
    if line.has_always_had_one_class(input):
        look(Mistake.ONE_CLASS, _one_class, input)
    look(Mistake.DOUBLE_ACTIVATION, _activation_before, input, "softmax", "cross_entropy")


def _nll_loss(line: LossLine, loss: Tensor, input: Tensor, target: Any, weight: Any, reduction: int, *_: Any) -> None:
    if reduction != NONE:  # which is a usual way to pick out each target's value
        look(Mistake.NOT_LOG_PROBABILITIES, _values_for_nll_loss, loss, input)


def _with_logits(
    line: LossLine, loss: Tensor, input: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: int
) -> None:
    look(Mistake.DOUBLE_ACTIVATION, _activation_before, input, "sigmoid", "binary_cross_entropy_with_logits")
    if reduction != NONE:  # or else the program may yet mask those targets
        look(Mistake.TARGET_RANGE, _range_of_targets, target, weight)


CHECKS: dict[str, Check] = {
    internals.training.CROSS_ENTROPY: _cross_entropy,
    internals.training.NLL_LOSS: _nll_loss,
    "torch.binary_cross_entropy_with_logits": _with_logits,
}


def _maker_of(values: Tensor) -> str | None:
    """The last op that computed anything."""
    nodes = nodes_from([values.grad_fn], _NEAR, lambda node, _: op_of(node) in _MOVES)
    return next((op for op in map(op_of, nodes) if op not in _MOVES), None)


def _extremes_of(values: Tensor) -> Tensor:
    return torch.stack([extreme.float() for extreme in torch.aminmax(values)])


def _activation_before(look: Look, input: Tensor, activation: str, loss: str) -> None:
    if _maker_of(input) == activation:
        look.warn(
            f"a {activation} goes straight into {loss}, which applies its own, so the model learns poorly.",
            f"Give the loss the values from before the {activation}. Apply that only where you need probabilities.",
            facts=[("input", summary(input))],
        )


def _one_class(look: Look, input: Tensor) -> None:
    layer = modules.layer_that_made(input, 1)
    is_one_by_one = input.numel() == 1 and layer is None
    look.warn(
        "cross_entropy has only one class, so the loss is always 0 and nothing is learnt from it.",
        "For yes or no from one output, use binary_cross_entropy_with_logits. Otherwise dimension 1 needs an output "
        "for each class." + (" A contrastive loss needs a batch of at least two." if is_one_by_one else ""),
        facts=[("logits", summary(input) + (f", from {layer}" if layer else ""))],
    )


def _range_of_targets(look: Look, target: Tensor, weight: Tensor | None) -> None:
    if readable(target) is None or (weight is not None and type(weight) not in PLAIN_TYPES):
        return
    facts = [("target", summary(target))]

    def judge(extremes: list[float]) -> None:
        least, most = extremes
        if least < -0.5 or most > 1.5:
            worst = number(most if most > 1.5 else least)
            look.warn(
                f"binary_cross_entropy_with_logits has a target of {worst}, but takes targets from 0 to 1.",
                f"If {worst} stands for yes or no, convert the targets to 1 and 0. If it marks what to ignore, give "
                "those places a `weight` of 0. If it is the number of a class, use cross_entropy.",
                facts=facts,
            )

    counted = target if weight is None else target.masked_fill(weight == 0, 0)
    look.read([_extremes_of(counted)], judge)


def _values_for_nll_loss(look: Look, loss: Tensor, input: Tensor) -> None:
    """Whoever has just taken a logarithm knows what the loss expects, and may have added a prior or a margin."""
    has_a_log = any(op_of(node).startswith("log") for node in nodes_from([input.grad_fn], _NEAR))
    if readable(input) is not None and not has_a_log:
        TrainedOn(look, loss, input)


class TrainedOn(BackwardWatch):
    """Whether `nll_loss` is a term of the loss, the only one to use its input, and followed by a step.

    Otherwise it may be half of a softmax that is written out, or the score of a saliency map.
    """

    mistake = Mistake.NOT_LOG_PROBABILITIES

    def __init__(self, at_the_loss: Look, loss: Tensor, input: Tensor) -> None:
        self._at_the_loss, self._facts = at_the_loss, [("input", summary(input))]
        self._loss = _key_of(loss.grad_fn)
        self._is_a_softmax = _maker_of(input) == "softmax"
        self._extremes = _extremes_of(input)
        self._backward_line: Site | None = None  # once a pass has gone through it
        super().__init__()

    def before_backward(self, look: Look, roots: list[Any]) -> None:
        if self._backward_line is None and self._is_a_term_of(roots):
            self._backward_line = stack.site()
        elif self._backward_line != stack.site():  # or else it is accumulating
            self.stop()

    def after_step(self, optimizer: Optimizer) -> None:
        if self._backward_line is not None:
            self.look(lambda look: look.read([self._extremes], self._judge))
            self.stop()

    def _is_a_term_of(self, roots: list[Any]) -> bool:
        terms = nodes_from(roots, _MOST_NODES, lambda node, _: _sums_or_scales(node))
        loss = next((node for node in terms if _key_of(node) == self._loss), None)
        nodes = [] if loss is None else nodes_from(roots, _MOST_NODES)
        uses = collections.Counter(used for node in nodes for used in internals.autograd.next_nodes(node))
        inputs = nodes_from([loss], _NEAR, lambda node, _: node is loss or op_of(node) in {*_MOVES, "softmax"})
        return loss is not None and all(uses[node] == 1 for node in inputs if node is not loss)

    def _judge(self, extremes: list[float]) -> None:
        least, most = extremes
        if most > 0.1 or (least >= 0 and most > 0):  # log(p + eps) can be just above 0
            self._at_the_loss.warn(
                f"nll_loss takes log-probabilities, which are at most 0, but is trained on values up to {most:.3g}.",
                "Use log_softmax in place of the softmax that made them."
                if self._is_a_softmax
                else "If they are logits, use cross_entropy. If they are probabilities, take their logarithm.",
                facts=self._facts,
            )


def _sums_or_scales(node: Any) -> bool:
    """1 minus the target's probability is a loss of its own, so adding a constant does not count."""
    adds_a_constant = op_of(node) == "add" and None in internals.autograd.next_nodes(node)
    return op_of(node) in _SUMS_AND_SCALES and not adds_a_constant


def _key_of(node: Any) -> tuple[str, int]:
    """By which it is known again, without keeping its graph alive."""
    return node.name(), internals.autograd.sequence_number(node)
