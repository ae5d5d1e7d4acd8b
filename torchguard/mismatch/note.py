"""The module, the line, and the tensors that met there."""

from __future__ import annotations

import itertools
import re

from torch.nn import Module

from ..introspect import failed_call, modules, operands, source
from ..introspect.failed_call import FailedCall
from ..introspect.model_tree import ModelTree
from ..introspect.operands import Operand
from ..messages.text import compose, summary, whereabouts
from ..runtime import internals, stack
from ..runtime.call_sites import is_module
from . import origins
from .kinds import Mismatch, kinds_of
from .unregistered import Unregistered, left_behind, unregistered_in

HEADLINE = "these tensors were at that line"

_CONVERTS = re.compile(r"\.(to|cpu|cuda|float|double|half|bfloat16)\(")
_MOST_TENSORS = 12
_MOST_WEIGHTS = 4


def about(failure: BaseException, error: BaseException) -> str | None:
    """`error` is the failure, or an error that a library has raised from it."""
    with failed_call.examining(failure, error) as call:
        if not call.is_raised_by_torch or not call.programs_places or _is_beyond_the_line(call):
            return None
        if any(_CONVERTS.search(source.cleanup_after(place)) for place in call.programs_places):
            return None  # the model is no longer as it was
        place, kinds, tree = call.programs_places[0], kinds_of(failure), modules.models_in(call.frames)
        if (
            call.stepping is not None
            and Mismatch.SHAPE not in kinds
            and (state := origins.of_the_optimizers_state(call, tree))
        ):
            return state
        within_torch = _within_torch(call)
        shown = operands.distinct([*call.as_they_were(operands.on_the_line(place))[:_MOST_TENSORS], *within_torch])
        if not shown or any(internals.tensors.is_fake(operand.tensor) for operand in shown):
            return None
        unregistered = unregistered_in(tree)
        on_the_line = [] if call.layer is not None else call.as_they_were(operands.of_operation(place))
        involved = [*on_the_line, *within_torch]
        causes = list(dict.fromkeys(left_behind(unregistered, involved, kinds, tree)))
        if not causes and Mismatch.DEVICE in kinds:
            causes = origins.left_on_the_cpu(failure, call, involved, tree)
        width = max(len(operand.name) for operand in shown)
        return compose(
            HEADLINE,
            *(f"{operand.name:<{width}}  {summary(operand.tensor)}" for operand in shown),
            *(f"{name:<{width}}  {summary(tensor)}" for name, tensor, _ in _weights_beside(call, shown)),
            [("module", _module_in_words(call.modules, tree, unregistered))] if call.modules else None,
            whereabouts(place.site for place in call.programs_places),
            *causes,
            origins.of_a_view(involved, tree) if Mismatch.SHAPE in kinds else None,
        )


def _is_beyond_the_line(call: FailedCall) -> bool:
    """The line's tensors say nothing about a derivative, or about samples that cannot be collated."""
    innermost = call.frames[0]
    is_a_derivative = innermost is call.backward_frame or internals.frames.is_autograd_engine(innermost)
    return is_a_derivative or internals.loaders.fetch_in(call.torchs_frames) is not None


def _within_torch(call: FailedCall) -> list[Operand]:
    """What torch's layer or function was given, and the layer's weights. Its own variables mean nothing to the user."""
    is_in_a_function = any(frame.f_code.co_filename == stack.FUNCTIONAL for frame in call.torchs_frames)
    if call.layer is None and not is_in_a_function:
        return []
    given = [*call.operands, *([] if call.layer is None else _own_tensors(call.layer))]
    return [operand._replace(name=f"{call.op}'s {operand.name}") for operand in given]


def _own_tensors(module: Module) -> list[Operand]:
    named = itertools.chain(*(registry.items() for registry in internals.modules.registries_of(module)))
    tensors = [Operand(name, value) for name, value in named if value is not None and not is_module(value)]
    return tensors[:_MOST_WEIGHTS]


def _weights_beside(call: FailedCall, shown: list[Operand]) -> list[Operand]:
    """Of a layer that is not torch's, where the line reaches them by another way or not at all."""
    own = _own_tensors(call.modules[0]) if call.modules and call.layer is None else []
    new = (weight for weight in own if not any(weight.tensor is operand.tensor for operand in shown))
    return [weight._replace(name=f"self.{weight.name}") for weight in new]


def _module_in_words(running: list[Module], tree: ModelTree, unregistered: list[Unregistered]) -> str:
    """The innermost that has a name. One that is made on the spot, as a loss often is, has none."""
    for module in running:
        model, path = tree.model_of(module), tree.members[id(module)].path
        holder = next((held.name(tree) for held in unregistered if held.value is model), None)
        if holder or path[1:]:
            return f"{'.'.join([holder or path[0], *path[1:]])} ({modules.kind_of(module)})"
    return modules.kind_of(running[-1])
