"""Losses: labels, probabilities, and more logits than a kernel can index."""

from __future__ import annotations

from typing import Any, Callable, ClassVar, Iterator, Sequence

import torch
from torch import Tensor

from ..checks.conditions import INT_OR_LONG, Condition
from ..checks.handlers import enforce_on
from ..checks.rule import FastPath, Range, value_rule
from ..messages.kinds import Kind
from ..reroute.losses import MEAN, NONE, SUM, loss_by_rows, reduced, total_weight
from ..reroute.rule import reroutes
from ..reroute.sizes import OF_THE_INPUT, Factor, Of, Sizes, UpperBounds, product, sizes
from ..runtime import internals
from ..runtime.tensors import map_tensors
from ..state.policy import own_work

_BEYOND_FLOAT16 = 65520  # the least number that rounds to inf
_TOLERANCES = {torch.float16: 0.01, torch.bfloat16: 0.05}  # several times what rounding explains
_TINY = 1e-6


def _takes_labels(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    shape, dtype = input.shape, target.dtype
    if not shape or not input.dtype.is_floating_point or target.device != input.device:
        return False
    if weight is not None and weight.shape != shape[:2][-1:]:
        return False
    if dtype is not torch.int64 and (dtype is not torch.uint8 or len(shape) > 2):
        return False
    return target.shape in ((), (1,)) if len(shape) == 1 else target.shape == (shape[0], *shape[2:])


def _classes_along(dim: int) -> FastPath:
    return FastPath([Range(Kind.LABEL, "target", "target", size_of="input", dim=dim, ignore_in="ignore_index")])


@value_rule(
    "cross_entropy", "nll_loss_forward nll_loss_forward.output", "target", cpu_checks=True, fast_path=_classes_along(-1)
)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    *_: Any,
    **out: Any,
) -> Iterator[Condition]:
    """`cross_entropy`, `nll_loss`: each class target equals `ignore_index` or lies in [0, classes)."""
    if _takes_labels(input, target, weight):
        classes = input.shape[1] if input.dim() > 1 else input.shape[0]
        yield Condition(
            Kind.LABEL, "target", target, low=0, high=classes - 1, ignore=ignore_index, subject=input, index_error=True
        )


@value_rule(
    "cross_entropy",
    "nll_loss2d_forward nll_loss2d_forward.output",
    "target",
    cpu_checks=True,
    reshaped=True,
    fast_path=_classes_along(1),
)
def spatial_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    **out: Any,
) -> Iterator[Condition]:
    yield from cross_entropy.definition(input, target, weight, reduction, ignore_index)


@reroutes("large_cross_entropy", "nll_loss2d")
class large_cross_entropy(Sizes):
    """`cross_entropy`, `nll_loss`: split by rows, with one exact reduction at the end."""

    upper_bounds = OF_THE_INPUT

    def __init__(
        self, input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN, *_: Any
    ) -> None:
        self.input, self.target, self.weight = input, target, weight
        self.is_spatial, self.is_reduced = input.dim() > 2, reduction != NONE

    def is_valid(self) -> bool:
        holds_probabilities = self.target.is_floating_point() and self.target.shape == self.input.shape
        return self.input.dim() >= 2 and (holds_probabilities or _takes_labels(self.input, self.target, self.weight))

    def split(self, op: Any, fits: Any) -> Any:
        arguments: tuple[Any, ...] = (*self.args, *(None, MEAN, -100)[len(self.args) - 2 :])
        # Once, on the whole, so that a position is the user's and not a piece's.
        enforce_on(spatial_cross_entropy, "torch.ops.aten.nll_loss_nd.default", arguments[:5], {})
        with own_work():
            return loss_by_rows(op, lambda *piece: fits(*piece[:3], NONE), *arguments)


class _HalfPrecisionLoss(Sizes):
    """torch sums both the losses and the targets' weights in half precision.

    In float16 those sums overflow. The CPU adds in stages, and an ignored target can keep a stage from being carried
    over, until that is too large to take in any more.
    """

    upper_bounds: ClassVar[UpperBounds] = {"half_targets": [product(sizes("target"), Factor(Of.IS_HALF, "input"))]}
    makes_the_sum = True

    def __init__(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        reduction: int = MEAN,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> None:
        self.input, self.target, self.weight = input, target, weight
        self.reduction, self.ignore_index, self.smoothing = reduction, ignore_index, label_smoothing

    @property
    def half_targets(self) -> int:
        """0 unless it reduces them in half precision. On a GPU, autocast widens the loss further down."""
        input = self.input
        if input.dtype not in _TOLERANCES or self.reduction == NONE or input.dim() < 2 or not self.makes_the_sum:
            return 0
        is_safe = input.is_cuda and (not self._is_a_float16_mean or torch.is_autocast_enabled())
        return 0 if is_safe else input.numel() // (input.size(1) or 1)

    @property
    def _is_a_float16_mean(self) -> bool:
        return self.input.dtype is torch.float16 and self.reduction == MEAN

    @property
    def is_likely_wrong(self) -> bool:  # type: ignore[override]
        return self._is_a_float16_mean and self.half_targets >= _BEYOND_FLOAT16

    def _is_far_from(self, precise: Tensor, plain: Tensor, scale: Tensor) -> Tensor:
        """A loss that is truly not finite, or too large for its dtype, is left so."""
        is_near = (plain.float() - precise.float()).abs() <= _TOLERANCES[self.input.dtype] * scale.abs() + _TINY
        return precise.isfinite() & ~is_near


_AS_A_LOSS = {"is_counted": False, "escapes_in_graphs": True}


@reroutes("half_precision_loss", "nll_loss_nd", **_AS_A_LOSS)
class half_precision_loss(_HalfPrecisionLoss):
    """`cross_entropy`, `nll_loss`: reduced in float32, if the reduction in half precision has gone wrong."""

    def went_wrong(self, result: Any, op: Callable[..., Any]) -> bool:
        losses = self._unreduced(op)
        precise = self._reduced(losses)
        is_wrong = self._is_far_from(precise, result, self._reduced(losses.abs()).float())
        kept = self._divisor(result, op) if self.reduction == MEAN and result.requires_grad else None
        if kept is not None:  # the gradient is divided by it
            weights = total_weight(self.target, self.weight, self.ignore_index, torch.float32)
            is_wrong |= precise.isfinite() & self._is_far_from(weights, kept, weights)
        return bool(is_wrong)

    def _divisor(self, result: Tensor, op: Callable[..., Any]) -> Any:
        """A checkpoint hides the one that was saved. The sum of a loss of 1 for each target is made in the same way."""
        saved = internals.autograd.total_weight_of(result.grad_fn)
        if saved is None and self.weight is not None:
            return op(
                self.input.new_full((), -1).expand_as(self.input), self.target, self.weight, SUM, self.ignore_index
            )
        return saved

    def rearranged(self, op: Callable[..., Any]) -> Any:
        return self._reduced(self._unreduced(op))

    def _unreduced(self, op: Callable[..., Any]) -> Any:
        return op(self.input, self.target, self.weight, NONE, self.ignore_index)

    def _reduced(self, losses: Tensor) -> Tensor:
        return reduced(losses, self.target, self.weight, self.reduction, self.ignore_index)


@reroutes("half_precision_loss", "cross_entropy_loss", **_AS_A_LOSS)
class soft_half_precision_loss(_HalfPrecisionLoss):
    @property
    def makes_the_sum(self) -> bool:  # type: ignore[override]
        """Otherwise it leaves that to `nll_loss`."""
        return self.smoothing > 0 or self.target.is_floating_point()

    def went_wrong(self, result: Any, op: Callable[..., Any]) -> bool:
        if result.dtype is not self.input.dtype or bool(result.isfinite() & ~self._is_divided_by_inf()):
            return False
        precise = self.rearranged(op)
        return bool(self._is_far_from(precise, result, precise))

    def _is_divided_by_inf(self) -> Tensor:
        """Any other loss of 0 is only rounded."""
        if self.target.is_floating_point() or not self._is_a_float16_mean:
            return self.input.new_zeros((), dtype=torch.bool)
        return total_weight(self.target, self.weight, self.ignore_index, torch.float32) >= _BEYOND_FLOAT16

    def rearranged(self, op: Callable[..., Any]) -> Any:
        """A sum over many classes can overflow too."""
        widened = map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, self.args)
        return op(*widened).to(self.input.dtype)


@value_rule("binary_cross_entropy", "binary_cross_entropy binary_cross_entropy.out", "input target", cpu_checks=True)
def binary_cross_entropy(input: Tensor, target: Tensor, *_: Any, **out: Any) -> Iterator[Condition]:
    """`binary_cross_entropy`: input and target lie in [0, 1]. NaN does not."""
    same = (input.shape, input.dtype, input.device) == (target.shape, target.dtype, target.device)
    if same and input.is_floating_point():
        yield Condition(Kind.PREDICTION, "input", input, low=0, high=1)
        yield Condition(Kind.PROBABILITY, "target", target, low=0, high=1)


@value_rule("multi_margin_loss", "multi_margin_loss multi_margin_loss.out", "target", cpu_checks=True)
def multi_margin_loss(input: Tensor, target: Tensor, *_: Any, **out: Any) -> Iterator[Condition]:
    """`multi_margin_loss`: each target lies in [0, classes). There is no ignored value."""
    rows, classes = (1, 1, *input.shape)[-2:]
    if input.dim() <= 2 and target.dim() <= 1 and target.numel() == rows and target.dtype == torch.int64 and classes:
        yield Condition(Kind.LABEL, "target", target, low=0, high=classes - 1, subject=input)


@value_rule(
    "multilabel_margin_loss",
    "multilabel_margin_loss_forward multilabel_margin_loss_forward.output",
    "target",
    cpu_checks=True,
    always_syncs=True,
)
def multilabel_margin_loss(input: Tensor, target: Tensor, *_: Any, **out: Any) -> Iterator[Condition]:
    """`multilabel_margin_loss`: in each row, the targets before the first negative one are below the class count.
    The CPU also rejects any entry outside [-1, classes)."""
    if input.dim() <= 2 and target.shape == input.shape and target.dtype == torch.int64:
        classes = input.size(-1) if input.dim() else 1
        read = None if target.device.type == "cpu" else (target >= classes) & ((target < 0).cumsum(-1) == 0)
        yield Condition(Kind.LABEL, "target", target, low=-1, high=classes - 1, marked=read, subject=input)


@value_rule("ctc_loss", "_ctc_loss _cudnn_ctc_loss _cudnn_ctc_loss.Tensor", "targets target_lengths", always_syncs=True)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Sequence[int] | Tensor,
    target_lengths: Sequence[int] | Tensor,
    *_: Any,
) -> Iterator[Condition]:
    """`ctc_loss`: each label within its target length lies in [0, classes). Padding beyond it may hold anything."""
    if log_probs.dim() != 3 or targets.dtype not in INT_OR_LONG or len(target_lengths) != log_probs.size(1):
        return
    if targets.dim() != 1 and targets.shape[:-1] != (len(target_lengths),):
        return
    lengths = torch.as_tensor(target_lengths, device=None if isinstance(target_lengths, Tensor) else "cpu")
    lengths = lengths.to(targets.device, non_blocking=targets.is_cuda)
    ends = lengths.sum() if targets.dim() == 1 else lengths[:, None]
    labels = Condition(Kind.CTC_LABEL, "targets", targets, low=0, high=log_probs.size(2) - 1, subject=log_probs)
    yield labels._replace(
        marked=labels.is_bad(targets) & (torch.arange(targets.size(-1), device=targets.device) < ends)
    )
