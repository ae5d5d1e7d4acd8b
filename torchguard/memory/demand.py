"""Causes in which the step itself asks for too much: one huge request, or a batch that is too large."""

from __future__ import annotations

from torch import Tensor
from torch.nn import Parameter

from ..frames import variables_of
from ..introspect import operands
from ..introspect.failed_call import op_at
from ..messages.text import listing
from ..runtime import stack
from . import evaluation
from .allocator import amount
from .breakdown import OomContext

_HUGE = 0.25  # of the memory
_BLOWN_UP = 8  # times the largest operand
_NOTABLE = 0.15  # of the memory
_SHORTEST_SIDE_OF_SCORES = 256
_MOST_LAYERS = 3
_ATTENTION = "scaled_dot_product_attention"
_PRODUCTS = ("matmul", "bmm", "baddbmm", "mm", "the operator @")


def of_one_huge_request(oom: OomContext) -> str | None:
    size, call = oom.shortage.asked_for or 0, oom.call
    if oom.share(size) < _HUGE or oom.stepping is not None:
        return None
    fact = f"One request is {amount(size)}, of the {amount(oom.shortage.capacity)} that torch could have."
    place = call.innermost_line
    if call.is_in_a_backward_formula:
        is_blown_up = size >= _BLOWN_UP * oom.breakdown.of_the_step and size > oom.breakdown.of_the_models
        return f"{fact} It is far more than the forward pass kept. Compute that op in pieces." if is_blown_up else None
    given = [operand.tensor for operand in operands.of_operation(place)]
    is_generated = stack.is_plumbing(place.site.file) and not stack.is_torchs(place.site.file)
    if is_generated or any(issubclass(type(tensor), Parameter) for tensor in given):
        return None  # a layer's result grows with the batch, and no faster
    op, largest = op_at(place), max(given, key=_bytes_of, default=None)
    if op == _ATTENTION and largest is not None and size >= 2 * _bytes_of(largest):
        return (
            f"{fact} Attention has run on the math kernel, which stores a score for each query and key. The fused "
            "kernels do not: give it four dimensions, float16 or bfloat16, and a head size that is a multiple of 8."
        )
    if largest is not None and (
        _is_square(largest, oom) or (size >= _BLOWN_UP * _bytes_of(largest) and op in _PRODUCTS)
    ):
        return (
            f"{fact} It holds a value for each pair of rows. Compute it in pieces, or with a smaller batch. If it is "
            f"attention, torch.nn.functional.{_ATTENTION} needs no such tensor."
        )
    if largest is None or not largest.is_cuda:
        return f"{fact} Check that size, or keep the tensor on the CPU and move a part of it at a time."
    if size >= _BLOWN_UP * _bytes_of(largest):
        return (
            f"{fact} The result is {size // max(1, _bytes_of(largest)):,} times as large as any operand, as from a "
            "broadcast. Check that the shapes are as you meant them, or compute it in pieces."
        )
    return None


def _bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _is_square(tensor: Tensor, oom: OomContext) -> bool:
    """As the scores of attention are. So is an image, but its frame has no far smaller tensors of that length."""
    if tensor.is_nested or tensor.dim() < 2 or not tensor.size(-1) == tensor.size(-2) >= _SHORTEST_SIDE_OF_SCORES:
        return False
    variables = (value for place in oom.call.places[:3] for value in list(variables_of(place.frame).values()))
    others = (value for value in variables if type(value) is Tensor and not value.is_nested and value.dim() >= 2)
    return any(other.size(-2) == tensor.size(-1) >= _BLOWN_UP * other.size(-1) for other in others)


def of_the_batch(oom: OomContext) -> str | None:
    breakdown = oom.breakdown
    size = breakdown.of_the_step + (oom.shortage.asked_for or 0)
    if oom.share(size) < _NOTABLE or oom.stepping is not None or not (oom.models or breakdown.of_activations):
        return None
    fact = f"The batch is too large: before it failed, the step had asked for {amount(size)} on top of the model."
    advice = "Use fewer or smaller samples in a batch"
    if not oom.is_training:
        return f"{fact} {advice}."
    advice += ", and accumulate the gradients of several batches"
    layers = [f"{name} ({amount(held)})" for name, held in breakdown.largest_layers()[:_MOST_LAYERS]]
    if layers and not breakdown.is_checkpointed:
        advice += f". Or use torch.utils.checkpoint: the most activations are in {listing(layers)}"
    return f"{fact} {advice}.{evaluation.reminder(oom)}"
