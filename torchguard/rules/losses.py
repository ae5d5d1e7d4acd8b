"""Losses: labels, probabilities, and more logits than a kernel can index."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from ..calls import Call, needs_grad
from ..conditions import Condition
from ..fallbacks.losses import MEAN, NONE, loss_by_rows
from ..fallbacks.tiles import Shape, product
from ..limits import Limit
from ..policy import Policy, inside, unguarded_inner_calls
from .checking import INT_OR_LONG, check, checks
from .rerouting import Detour, exceeded, reroutes


def _takes_labels(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    if not input.dim() or not input.is_floating_point() or target.device != input.device:
        return False
    if weight is not None and weight.shape != (input.size(min(1, input.dim() - 1)),):
        return False
    if target.dtype != torch.int64 and (target.dtype != torch.uint8 or input.dim() > 2):
        return False
    if input.dim() == 1:
        return target.shape in ((), (1,))
    return target.shape == (input.size(0), *input.shape[2:])


@checks(
    "cross_entropy",
    "nll_loss_forward nll_loss_forward.output nll_loss2d_forward nll_loss2d_forward.output",
    cpu_checks=True,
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
        classes = input.size(min(1, input.dim() - 1))
        yield Condition("label", "target", target, 0, classes - 1, ignore=ignore_index, subject=input, index_error=True)


@reroutes("large_cross_entropy", "cross_entropy_loss nll_loss_nd")
def large_cross_entropy(
    call: Call,
    policy: Policy,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    *smoothing: float,
) -> Detour | None:
    """`cross_entropy`, `nll_loss`: split by rows, with one exact reduction at the end."""

    form = {"spatial": input.dim() > 2, "softmax": "cross_entropy" in call.source, "backward": needs_grad(input)}

    def limit_at(logits: int, reduced: bool) -> Limit | None:
        return exceeded("large_cross_entropy", logits=logits, reduced=reduced, **form)

    limit = limit_at(input.numel(), reduction != NONE)
    if limit is None or input.dim() < 2:
        return None
    if not (_takes_labels(input, target, weight) or (target.is_floating_point() and target.shape == input.shape)):
        return None
    arguments: tuple[Any, ...] = (input, target, weight, reduction, ignore_index, *smoothing)
    if cross_entropy.name not in policy.skip and not inside.checked:
        with unguarded_inner_calls():  # once, on the whole, so that a position is the user's and not a piece's
            check(cross_entropy, call, policy, arguments, {})

    def fits(piece: Shape) -> bool:
        return limit_at(product(piece) * input.size(1), reduced=False) is None

    return Detour(limit, lambda: loss_by_rows(call, fits, *arguments))


@checks("binary_cross_entropy", "binary_cross_entropy binary_cross_entropy.out", cpu_checks=True)
def binary_cross_entropy(input: Tensor, target: Tensor, *_: Any, **out: Any) -> Iterator[Condition]:
    """`binary_cross_entropy`: input and target lie in [0, 1]. NaN does not."""
    same = (input.shape, input.dtype, input.device) == (target.shape, target.dtype, target.device)
    if same and input.is_floating_point():
        yield Condition("prediction", "input", input, 0, 1)
        yield Condition("probability", "target", target, 0, 1)


@checks("multi_margin_loss", "multi_margin_loss multi_margin_loss.out", cpu_checks=True)
def multi_margin_loss(input: Tensor, target: Tensor, *_: Any, **out: Any) -> Iterator[Condition]:
    """`multi_margin_loss`: each target lies in [0, classes). There is no ignored value."""
    rows, classes = (1, 1, *input.shape)[-2:]
    if input.dim() <= 2 and target.dim() <= 1 and target.numel() == rows and target.dtype == torch.int64 and classes:
        yield Condition("label", "target", target, 0, classes - 1, subject=input)


@checks(
    "multilabel_margin_loss", "multilabel_margin_loss_forward multilabel_margin_loss_forward.output", cpu_checks=True
)
def multilabel_margin_loss(input: Tensor, target: Tensor, *_: Any, **out: Any) -> Iterator[Condition]:
    """`multilabel_margin_loss`: in each row, the targets before the first negative one are below the class count.
    The CPU also rejects any entry outside [-1, classes)."""
    if input.dim() <= 2 and target.shape == input.shape and target.dtype == torch.int64:
        classes = input.size(-1) if input.dim() else 1
        read = None if target.device.type == "cpu" else (target >= classes) & ((target < 0).cumsum(-1) == 0)
        yield Condition("label", "target", target, -1, classes - 1, marked=read, subject=input)


@checks("ctc_loss", "_ctc_loss _cudnn_ctc_loss _cudnn_ctc_loss.Tensor")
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
    labels = Condition("ctc_label", "targets", targets, 0, log_probs.size(2) - 1, subject=log_probs)
    yield labels._replace(
        marked=labels.is_bad(targets) & (torch.arange(targets.size(-1), device=targets.device) < ends)
    )
