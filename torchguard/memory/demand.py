"""Causes in which the step itself asks for too much: one huge request, or a batch that is too large."""

from __future__ import annotations

import re

from torch import Tensor, float64
from torch.nn import Module, Parameter

from ..introspect import objects, operands, source
from ..introspect.failed_call import FailedCall, op_at
from ..messages.amounts import amount
from ..messages.text import listing
from ..runtime import stack
from . import needs
from .breakdown import OomContext

_HUGE = 0.25  # of the memory
_BLOWN_UP = 8  # times the largest operand
_LEAST_STEP = 0.25  # of the memory, for the batch to be what fills it
_LEAST_ROOM = 0.1  # of the memory, for a smaller batch to fit
_MOST_LAYERS = 3
_TRAINS = re.compile(r"backward|autograd|\bgrad\(|\.step\(|train_?(ing_)?step")
_ATTENTION = "scaled_dot_product_attention"


def of_one_huge_request(oom: OomContext) -> str | None:
    size, call = oom.shortage.asked_for or 0, oom.call
    if oom.share(size) < _HUGE or oom.stepping is not None:
        return None
    fact = f"One request is {amount(size)}, of the {amount(oom.shortage.capacity)} that torch could have."
    place = call.innermost_line
    if call.is_in_a_backward_formula:
        kept = oom.breakdown.of_the_step
        is_blown_up = size >= _BLOWN_UP * kept and size > sum(oom.breakdown.parameters.values())
        return f"{fact} It is far more than the forward pass kept. Compute that op in pieces." if is_blown_up else None
    given = [operand.tensor for operand in operands.of_operation(place)]
    is_generated = stack.is_plumbing(place.site.file) and not stack.is_torchs(place.site.file)
    if is_generated or any(issubclass(type(tensor), Parameter) for tensor in given):
        return None  # a layer's result grows with the batch, and no faster
    largest = max((tensor for tensor in given if tensor.is_cuda), key=_bytes_of, default=None)
    if largest is None:
        return None if call.forward_frames or size <= oom.shortage.capacity else fact
    if op_at(place) == _ATTENTION and _holds_the_scores(size, given):
        return f"{fact} That is a score for each query and key, which the fused kernels do not store.{_unmet(given)}"
    if size < _BLOWN_UP * _bytes_of(largest):
        return None
    return (
        f"{fact} That is {size // max(1, _bytes_of(largest)):,} times the largest operand. If the result should be "
        "smaller, look for an unintended broadcast. If not, compute it in pieces."
    )


def _bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _holds_the_scores(size: int, given: list[Tensor]) -> bool:
    """The math kernel may work in float32."""
    query, key = given[0], given[min(1, len(given) - 1)]
    if query.is_nested or min(query.dim(), key.dim()) < 2:
        return False
    scores = query.shape[:-1].numel() * key.size(-2)
    return any(abs(scores * width - size) < size / 50 for width in (query.element_size(), 4))


def _unmet(given: list[Tensor]) -> str:
    """Of what those kernels require."""
    query = given[0]
    unmet = ["four dimensions"] * (query.dim() != 4) + ["a narrower dtype"] * (query.dtype == float64)
    unmet += ["a head size that is a multiple of 8"] * bool(query.size(-1) % 8)
    return f" They need {listing(unmet)}." if unmet else ""


def of_checkpointing_that_is_idle(oom: OomContext) -> str | None:
    """As the layers of transformers have it."""
    members = oom.owners.tree.members.values()
    enabled = (each for each in members if objects.attribute(each.module, "gradient_checkpointing") is True)
    idle = next((each.path for each in enabled if each.path[0] in oom.at_work and not each.module.training), None)
    size = oom.breakdown.of_activations
    if idle is None or oom.breakdown.is_checkpointed or oom.share(size) < _LEAST_STEP:
        return None
    return (
        f"{oom.owners.labels[idle[0]]} keeps {amount(size)} of activations. Its gradient checkpointing is enabled, but "
        "acts only in train mode. If gradients have to pass through it, call train(), which also turns on its dropout."
    )


def fills_the_card(oom: OomContext) -> bool:
    """Whether what shrinks with the batch does."""
    return oom.stepping is None and oom.share(oom.breakdown.of_the_step + (oom.shortage.asked_for or 0)) >= _LEAST_STEP


def of_the_batch(oom: OomContext) -> str | None:
    """Only if a smaller one has room."""
    breakdown, shortage = oom.breakdown, oom.shortage
    size = breakdown.of_the_step + (shortage.asked_for or 0)
    room = shortage.capacity - shortage.allocated + breakdown.of_the_step
    is_a_step = (oom.at_work or breakdown.of_activations) and fills_the_card(oom)
    if not is_a_step or oom.share(room - needs.still_to_allocate(oom)) < _LEAST_ROOM:
        return None
    has_one_sample = _has_one_sample(oom)
    subject = "One sample is too large" if has_one_sample else "The batch is too large"
    text = f"{subject}: before it failed, the step had asked for {amount(size)} on top of the model."
    cures = ["Use smaller samples"] if has_one_sample else ["Use fewer or smaller samples in a batch"]
    if oom.optimizers and not has_one_sample:
        cures[0] += ", and accumulate the gradients of several batches"
    layers = [f"{name} ({amount(held)})" for name, held in breakdown.largest_layers()[:_MOST_LAYERS]]
    if layers and not breakdown.is_checkpointed and 2 * breakdown.of_activations > size:
        cures.append(f"Or use torch.utils.checkpoint: the most activations are in {listing(layers)}")
    text = " ".join([text, *(f"{cure}." for cure in cures)])
    if 2 * breakdown.of_activations > size and (sign := _sign_of_inference(oom)):
        kept = f"gradients are on, so {amount(breakdown.of_activations)} is kept for a backward pass"
        return f"{sign}, but {kept}. If none follows, use torch.no_grad().\nOtherwise: {text}"
    return text


def _has_one_sample(oom: OomContext) -> bool:
    """A table of positions has one row too, but is small."""
    if oom.breakdown.of_single_rows > oom.breakdown.of_activations / 10:
        return True
    given = [tensor for tensor in oom.call.inputs_of_the_model() if tensor.dim() > 1]
    return bool(given) and all(len(tensor) == 1 for tensor in given)


def _sign_of_inference(oom: OomContext) -> str | None:
    """It settles nothing: `from_pretrained` leaves a model in eval mode, and people train it so."""
    if oom.call.backward_frame is not None or _may_train(oom.call):
        return None
    models = [model for model in oom.owners.modules_of(oom.at_work) if next(Module.parameters(model), None) is not None]
    if len(models) == 1 and not models[0].training:
        return f"{oom.owners.labels[oom.owners.tree.name_of(models[0])]} is in eval mode"
    return None if oom.optimizers or any(oom.breakdown.gradients.values()) else "There is no optimizer"


def _may_train(call: FailedCall) -> bool:
    """By the source around the call of the model, out to the innermost loop."""
    for place in (place for place in call.programs_places if place.frame not in call.forward_frames):
        text, is_a_loop = source.of_the_loop_or_function(place)
        if _TRAINS.search(text) or is_a_loop:
            return bool(_TRAINS.search(text))
        if place.frame.f_code.co_name == "<module>":
            break
    return False
