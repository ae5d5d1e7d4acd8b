"""Losses that compute the logits a piece at a time, and so never call `cross_entropy`."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

from ..checks.conditions import Condition
from ..checks.rule import LibraryFunction, explicit_rule, value_rule
from ..messages.invocation import Invocation
from ..messages.kinds import Kind
from ..runtime.tensors import holds_integers
from .assertions import as_check_indices


@explicit_rule(
    "cross_entropy", "Tensor hidden, Tensor weight, Tensor target, str name, SymInt ignore, bool shift", "target"
)
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, name: str, ignore: int = -100, shift: bool = False
) -> Iterator[Condition]:
    """The same for `linear_cross_entropy`, and for the [fused losses](bad-data.md#fused-losses) of libraries."""
    if weight.dim() != 2 or hidden.shape != (*target.shape, weight.shape[1]) or not holds_integers(target):
        return
    if shift and target.dim():  # no position predicts the first token
        target = target.to(torch.int64, copy=True)
        target[..., :1] = ignore
    yield _labels(Kind.FUSED_LABEL, name, target, weight.shape[0], ignore)._replace(subject=weight)


@explicit_rule("cross_entropy", "Tensor logits, Tensor target, str name, Tensor? mask", "target mask")
def selective_log_softmax(logits: Tensor, target: Tensor, name: str, mask: Tensor | None = None) -> Iterator[Condition]:
    if not logits.dim() or logits.shape[:-1] != target.shape or not holds_integers(target):
        return
    if mask is not None:
        if (mask.shape, mask.device) != (target.shape, target.device):
            return
        target = target.masked_fill(mask == 0, 0)
    yield _labels(Kind.LABEL, name, target, logits.shape[-1], None)._replace(subject=logits, dim=logits.dim() - 1)


def _labels(kind: Kind, name: str, target: Tensor, classes: int, ignore: int | None) -> Condition:
    call = as_check_indices(target, classes, ignore, name)
    return Condition(kind, name, target, low=0, high=classes - 1, ignore=ignore, index_error=True, shown_by=call)


LIBRARIES = (
    LibraryFunction(
        linear_cross_entropy,
        "trl.kernels.chunked_logprob:ChunkedLogProbFunction.forward",
        passes={"hidden": "hidden", "weight": "weight", "target": "targets"},
        others="ctx bias temperature chunk_size final_logit_softcapping logit_scale outputs support_ids score_ids",
    ),
    LibraryFunction(
        selective_log_softmax,
        "trl.kernels.logprob_entropy:_LogProbEntropyFunction.forward",
        passes={"logits": "logits", "target": "index", "mask": "row_mask"},
        others="ctx temperature",
    ),
    LibraryFunction(
        linear_cross_entropy,
        """liger_kernel.ops.fused_linear_cross_entropy:LigerFusedLinearCrossEntropyFunction.forward
        liger_kernel.ops.cutile.ops.fused_linear_cross_entropy:LigerFusedLinearCrossEntropyFunction.forward
        liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy:LigerFusedLinearCrossEntropyFunction.forward""",
        passes={"hidden": "_input", "weight": "weight", "target": "target", "ignore": "ignore_index"},
        others="""ctx bias ce_weight lse_square_scale label_smoothing reduction softcap return_z_loss accum_dtype
        use_token_scaling return_token_accuracy return_predicted_tokens ce_impl ce_mode chunk_mem_const""",
    ),
    LibraryFunction(
        linear_cross_entropy,
        """cut_cross_entropy.cce:cce_linear_cross_entropy
        cut_cross_entropy.torch_compile:torch_compile_linear_cross_entropy""",
        passes={"hidden": "e", "weight": "c", "target": "targets", "ignore": "ignore_index", "shift": "shift"},
        others="softcap reduction filter_eps",
        imported_by="cut_cross_entropy.linear_cross_entropy",
    ),
)


_IN_CHUNKS = {"calls": "gather index_select index_add", "waits_for_import": "torch.nn.modules.linear_cross_entropy"}


@value_rule("cross_entropy", "torch_nn::_linear_cross_entropy_batch_chunked", "target", reshaped=True, **_IN_CHUNKS)
def in_chunks(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Any, weight: Any, reduction: Any, ignore: int, *_: Any
) -> Iterator[Condition]:
    call = Invocation(
        "torch.nn.functional.linear_cross_entropy",
        ("input", "linear_weight", "target"),
        (input, linear_weight, target),
        {"ignore_index": ignore},
    )
    for labels in linear_cross_entropy.definition(input, linear_weight, target, "target", ignore):
        yield labels._replace(shown_by=call, index_error=False)


@value_rule(
    "cross_entropy", "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction", "target", reshaped=True, **_IN_CHUNKS
)
def in_chunks_unreduced(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Any, weight: Any, ignore: int, *_: Any
) -> Iterator[Condition]:
    yield from in_chunks.definition(input, linear_weight, target, bias, weight, "none", ignore)
