"""Fused losses and lookups, which never call `cross_entropy` or `embedding`."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

from ..checks.conditions import Condition
from ..checks.rule import LibraryFunction, explicit_rule, value_rule
from ..messages.invocation import Invocation
from ..messages.kinds import Kind
from ..runtime.tensors import holds_integers
from . import embeddings
from .assertions import as_check_indices


@explicit_rule(
    "cross_entropy", "Tensor hidden, Tensor weight, Tensor target, str name, SymInt ignore, SymInt shift", "target"
)
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, name: str, ignore: int = -100, shift: int = 0
) -> Iterator[Condition]:
    """The same for `linear_cross_entropy`, and for the [fused losses](bad-data.md#fused-losses) of libraries."""
    if weight.dim() != 2 or hidden.shape != (*target.shape, weight.shape[1]) or not holds_integers(target):
        return
    if shift > 0 and target.dim():  # no position predicts the first tokens
        target = target.to(torch.int64, copy=True)
        target[..., :shift] = ignore
    yield _labels(Kind.FUSED_LABEL, name, target, weight.shape[0], ignore)._replace(subject=weight)


@explicit_rule("cross_entropy", "Tensor hidden, Tensor weight, Tensor target, str name, Tensor? mask", "target mask")
def linear_log_softmax(
    hidden: Tensor, weight: Tensor, target: Tensor, name: str, mask: Tensor | None = None
) -> Iterator[Condition]:
    if weight.dim() == 2 and hidden.shape == (*target.shape, weight.shape[1]):
        for read in _unmasked(target, mask):
            yield _labels(Kind.FUSED_LABEL, name, read, weight.shape[0], None)._replace(subject=weight)


@explicit_rule("cross_entropy", "Tensor logits, Tensor target, str name, Tensor? mask", "target mask")
def selective_log_softmax(logits: Tensor, target: Tensor, name: str, mask: Tensor | None = None) -> Iterator[Condition]:
    shape = tuple(logits.shape)
    has_one_more_position = len(shape) == 3 and target.shape == (shape[0], shape[1] - 1)  # as Liger's GRPO takes them
    if shape and (target.shape == shape[:-1] or has_one_more_position):
        for read in _unmasked(target, mask):
            yield _labels(Kind.LABEL, name, read, shape[-1], None)._replace(subject=logits, dim=len(shape) - 1)


@explicit_rule("cross_entropy", "Tensor logits, Tensor target, str name, SymInt ignore", "target")
def fused_cross_entropy(logits: Tensor, target: Tensor, name: str, ignore: int = -100) -> Iterator[Condition]:
    if logits.dim() == 2 and target.shape == logits.shape[:1] and holds_integers(target):
        yield _labels(Kind.LABEL, name, target, logits.shape[1], ignore)._replace(subject=logits, dim=1)


def _unmasked(target: Tensor, mask: Tensor | None) -> Iterator[Tensor]:
    """With 0 where the kernel reads none. Nothing for arguments that do not fit each other."""
    if holds_integers(target) and (mask is None or (mask.shape, mask.device) == (target.shape, target.device)):
        yield target if mask is None else target.masked_fill(mask == 0, 0)


def _labels(kind: Kind, name: str, target: Tensor, classes: int, ignore: int | None) -> Condition:
    call = as_check_indices(target, classes, ignore, name)
    return Condition(kind, name, target, low=0, high=classes - 1, ignore=ignore, index_error=True, shown_by=call)


_OF_GRPO = """ctx advantages temperature beta loss_type max_completion_length importance_sampling_level delta
sapo_temperature_pos sapo_temperature_neg vllm_is_ratio use_bias_correction_kl num_items_in_batch"""

LIBRARIES = (
    LibraryFunction(
        linear_cross_entropy,
        "trl.kernels.chunked_logprob:ChunkedLogProbFunction.forward",
        passes={"hidden": "hidden", "weight": "weight", "target": "targets"},
        others="ctx bias temperature chunk_size final_logit_softcapping logit_scale outputs support_ids score_ids",
    ),
    LibraryFunction(  # where it lived up to trl 1.12
        linear_cross_entropy,
        "trl.trainer.utils:_ChunkedLogProbFunction.forward",
        passes={"hidden": "last_hidden", "weight": "weight", "target": "targets"},
        others="ctx temperature chunk_size final_logit_softcapping logit_scale",
        is_optional=True,
    ),
    LibraryFunction(  # without Triton, trl next replaces every negative label with 0
        linear_cross_entropy,
        "trl.trainer.utils:_use_triton",
        passes={"hidden": "hidden_states", "weight": "weight", "target": "labels"},
        others="",
        is_optional=True,
        if_false_in="_fused_forward",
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
        others="""bias softcap reduction return_lse filter_eps use_kahan accum_e_fp32 accum_c_fp32 filter_e_grad
        filter_c_grad""",
        imported_by="cut_cross_entropy.linear_cross_entropy",
        split_by="vocab_parallel_options",
    ),
    LibraryFunction(  # the kernel itself, since programs import the function that launches it by its name
        selective_log_softmax,
        "liger_kernel.ops.grpo_loss:_selective_log_softmax_kernel",
        passes={"logits": "LOGITS", "target": "INPUT_IDS", "mask": "MASK"},
        others="LOG_P TEMPERATURE stride_input_ids_b stride_input_ids_l stride_mask_b stride_mask_l L N BLOCK_N",
    ),
    LibraryFunction(
        selective_log_softmax,
        "liger_kernel.ops.grpo_loss:GrpoLossFunction.forward",
        passes={"logits": "logits", "target": "completion_ids", "mask": "completion_mask"},
        others=f"{_OF_GRPO} old_logp ref_logp eps_low eps_high inplace reduce phi_seq",
    ),
    LibraryFunction(
        linear_log_softmax,
        "liger_kernel.chunked_loss.fused_linear_ppo:LigerFusedLinearPPOBase.forward",
        passes={"hidden": "_input", "weight": "weight", "target": "selected_token_ids", "mask": "attention_mask"},
        others=f"""{_OF_GRPO} cls bias ref_per_token_logps old_per_token_logps ref_input ref_weight ref_bias epsilon_low
        epsilon_high compiled use_ref_model chunk_size vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg""",
    ),
    LibraryFunction(
        embeddings.fused_embedding,
        "liger_kernel.ops.experimental.embedding:LigerEmbeddingFunction.forward",
        passes={"weight": "embeddings", "target": "indices"},
        others="ctx",
    ),
    LibraryFunction(
        fused_cross_entropy,
        "flash_attn.ops.triton.cross_entropy:CrossEntropyLoss.forward",
        passes={"logits": "logits", "target": "labels", "ignore": "ignore_index"},
        others="ctx precomputed_lse smoothing logit_scale lse_square_scale inplace_backward",
        split_by="process_group",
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
