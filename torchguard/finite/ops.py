"""What ops do with NaN and inf. The names are those of `family_of`, and serve for aten's ops and autograd's nodes.

An op that is in none of these sets may discard a bad value, and may make one.
"""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor

from ..introspect.graphs import MOST_NODES, leaves_from, nodes_from, op_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names("view unsafe_view reshape reshape_alias t transpose permute squeeze unsqueeze expand alias contiguous")
COPIES = _names("copy to_copy to clone type_as")
# These choose among their inputs' elements, and compute nothing.
SELECTIONS = _names(
    "select slice split split_with_sizes unbind index index_select gather embedding where masked_select masked_fill "
    "as_strided diagonal tril triu"
)
REARRANGEMENTS = _names("cat stack flip roll repeat")

# Pointwise, with an argument at which the result is NaN or inf.
LOGS_AND_ROOTS = _names("log log2 log10 log1p sqrt rsqrt")
BOUNDED_DOMAINS = _names("acos asin atanh acosh logit erfinv")
EXPONENTIALS = _names("exp exp2 expm1 sinh cosh")
OF_ONE_ARGUMENT = LOGS_AND_ROOTS | BOUNDED_DOMAINS | EXPONENTIALS | _names("reciprocal lgamma digamma")
WITH_A_DOMAIN = OF_ONE_ARGUMENT | _names("div pow xlogy remainder fmod")

SUMS = _names("add sub rsub sum mean cumsum")
PRODUCTS = _names("mm addmm bmm baddbmm mv addmv dot matmul linear convolution conv1d conv2d conv3d")
NORMS = _names("layer_norm batch_norm batch_norm_legit group_norm instance_norm rms_norm fused_rms_norm")
LAYERS = PRODUCTS | NORMS  # a NaN that enters one spoils its weight's gradient, even if the result is masked
SOFTMAXES = _names("softmax log_softmax logsumexp")
# Finite for all finite inputs.
TAME = _names(
    "neg abs relu sigmoid tanh gelu silu elu leaky_relu softplus hardtanh sin cos clamp clamp_min clamp_max maximum "
    "minimum amax amin"
)

MOVES = VIEWS | COPIES | SELECTIONS | REARRANGEMENTS
# Any inf in an input leaves NaN or inf in the result.
KEEPS_EVERY_INF = VIEWS | COPIES | REARRANGEMENTS | SUMS | PRODUCTS | _names("mul neg abs mse_loss norm vector_norm")
# Any NaN in an input leaves NaN in the result.
KEEPS_EVERY_NAN = (
    KEEPS_EVERY_INF
    | WITH_A_DOMAIN
    | NORMS
    | SOFTMAXES
    | TAME
    | _names("max_pool2d_with_indices avg_pool2d adaptive_avg_pool2d")
    | _names("var std dropout addcmul addcdiv lerp smooth_l1_loss huber_loss binary_cross_entropy_with_logits")
    | _names("tanh_backward sigmoid_backward gelu_backward silu_backward mse_loss_backward convolution_backward")
    | _names("softmax_backward_data log_softmax_backward_data layer_norm_backward batch_norm_backward")
)


def name_of(aten_name: str) -> str:
    """As a program would call it: "div" for `div_`, and "layer_norm" for `native_layer_norm`."""
    return re.sub(r"^_|^native_|^cudnn_|_$|_forward$|^linalg_", "", aten_name)


def family_of(name: str) -> str:
    return re.sub(r"^(foreach_|native_|linalg_)", "", name)


def nodes_behind(value: Tensor, most: int = MOST_NODES) -> list[Any]:
    return list(nodes_from([value.grad_fn], most))


def behind_only(families: frozenset[str], root: Any, most: int = MOST_NODES) -> list[Any]:
    """The root, and the nodes that reach it through ops of these families alone."""
    return list(nodes_from([root], most, lambda node, _: family_of_node(node) in families))


def parameters_behind(value: Tensor) -> set[int]:
    """Their ids."""
    return set(map(id, leaves_from([value.grad_fn])))


def family_of_node(node: Any) -> str:
    return family_of(op_of(node))
