"""Where the odd tensor came from, if that can be shown: a view, an optimizer's state, a variable or a whole model."""

from __future__ import annotations

import math
import re
from typing import Sequence

from torch import Tensor

from ..introspect import graphs, modules, objects
from ..introspect.failed_call import FailedCall
from ..introspect.model_tree import ModelTree, trained_by
from ..introspect.operands import Operand
from ..messages.text import first_line, summary
from ..runtime import internals, stack
from .unregistered import registered_in

_WANTS_THE_CPU = re.compile(r"numpy|CPU int64|generator")
_MOST_NODES = 2000


def of_the_optimizers_state(call: FailedCall, tree: ModelTree) -> str | None:
    """`load_state_dict` puts the state where the weights are then, and moving the model leaves it there."""
    optimizer = call.stepping
    state = objects.attributes_of(optimizer).get("state", {})
    for weight in [] if optimizer is None else trained_by(optimizer):
        for key, held in dict(state.get(weight) or {}).items():
            if type(held) is Tensor and held.dim() and (held.device, held.dtype) != (weight.device, weight.dtype):
                names = (f"{member.name}.{name}" for member, name, own in tree.parameters() if own is weight)
                return (
                    f"the state of {type(optimizer).__name__} is not like its weights: {key} is {summary(held)}, and "
                    f"{next(names, 'its weight')} is {summary(weight)}. Move or convert the model first, and then make "
                    "the optimizer and load its state."
                )
    return None


def left_on_the_cpu(error: BaseException, call: FailedCall, involved: Sequence[Operand], tree: ModelTree) -> list[str]:
    tensors = [each.tensor for each in involved if each.is_used_as_it_is and each.tensor.dim()]
    devices = {str(tensor.device) for tensor in tensors} - {"cpu"}
    if len(devices) != 1 or "meta" in devices or _WANTS_THE_CPU.search(first_line(error)):
        return []
    (device,) = devices
    on_the_cpu = (tensor for tensor in tensors if tensor.device.type == "cpu")
    found = (_of_a_model(tensor, device, tree, call) or _of_a_variable(tensor, device, call) for tensor in on_the_cpu)
    return list(dict.fromkeys(filter(None, found)))


def _of_a_model(tensor: Tensor, device: str, tree: ModelTree, call: FailedCall) -> str | None:
    """If only a part of it is there, that may be on purpose."""
    for model in tree.models:
        own = registered_in(model)
        if any(each is tensor for each in own) and all(each.device.type == "cpu" for each in own):
            fact, cure = f"All of {tree.name_of(model)} is on cpu", f'.to("{device}") on it'
            outer = next((each for each in call.modules if tree.model_of(each) is not model), None)
            if outer is None:
                return f"{fact}. Call {cure}."
            return (
                f"{fact}, and it is no part of {type(outer).__name__}. If forward makes it, it starts anew each time "
                f"and is never trained, so make it in __init__. Otherwise call {cure}."
            )
    return None


def _of_a_variable(tensor: Tensor, device: str, call: FailedCall) -> str | None:
    """The outermost, from which it was handed down."""
    for place in reversed(call.programs_places):
        if stack.roles[place.site.file] == stack.USER and place.frame in call.unchanged_frames:
            held = objects.tensors_within(objects.variables_in(place.frame))
            if (found := next((each for each in held if each.value is tensor), None)) is not None:
                name = objects.variable_name(found)
                fact = f"`{name}`, at {place.site}, is on cpu. Make it on {device}"
                if tensor.requires_grad and tensor.is_leaf:
                    return f"{fact} from the start: an optimizer does not update a copy that .to() has made."
                return f'{fact}, or use what .to("{device}") returns.'
    return None


def of_a_view(involved: Sequence[Operand], tree: ModelTree) -> str | None:
    """One that has turned as many rows as another operand has into as many as this one has."""
    rows = [(each.tensor, len(each.tensor)) for each in involved if each.tensor.dim() and _is_plain(each.tensor)]
    for tensor, own in rows:
        others = {count for _, count in rows} - {own}
        for node in graphs.nodes_from([tensor.grad_fn] if others else [], _MOST_NODES):
            before, after = internals.autograd.shapes_around_a_view(node)
            ends = [end for end in range(1, len(before)) if math.prod(before[:end]) in others]
            if len(after) == 2 and after[0] == own and ends and _mixes_samples(before, after):
                weight, width = next(modules.nearest_parameters(node), None), math.prod(before[ends[-1] :])
                layer = next((f" after {user.name}" for user in tree.users.get(id(weight), ())), "")
                unit, cure = (
                    ("sample", "flatten(1)")
                    if before[0] == math.prod(before[: ends[-1]])
                    else ("position", f"reshape(-1, {width})")
                )
                return (
                    f"A view or reshape{layer} has turned {list(before)} into {list(after)}, so a row is no longer a "
                    f"{unit}. Use {cure}, and give the next layer {width} inputs."
                )
    return None


def _mixes_samples(before: Sequence[int], after: Sequence[int]) -> bool:
    """Merging whole dimensions, as for a row for each token, is done on purpose."""
    return all(math.prod(before[:end]) != after[0] for end in range(1, len(before) + 1))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not getattr(tensor, "is_nested", False)
