"""Looks for the source of a NaN in what is still there: parameters, buffers, inputs, and what autograd saved."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from ...explain import modules
from ...explain.modules import Located
from ...explain.non_finite import TO_FIND_THE_OP, Phase, Source, kind_of
from ...explain.text import listing, summary
from ...runtime import internals, origin, stack
from ...runtime.batches import contents_of, spelled
from ...runtime.installed import HAS_DISPATCHER_HOOKS
from ...runtime.tensors import holds_its_data, is_dense

_MOST_NODES = 50_000
_ONLY_MOVE_VALUES = re.compile(
    r"view|reshape|^t$|transpose|permute|squeeze|expand|select|slice|clone|alias|split|unbind"
)
_NOT_MADE_YET = getattr(torch.nn.parameter, "UninitializedTensorMixin", ())  # of a lazy module
CHECK_THE_DATA = "Find it in the data, or in the code that prepares it, such as a division by a spread of 0."


def is_readable(value: Any) -> bool:
    if not issubclass(type(value), Tensor) or issubclass(type(value), _NOT_MADE_YET):
        return False
    if not is_dense(internals.tensors.local_part(value)):
        return False
    return bool(value.is_floating_point() and value.element_size() > 1)


def is_bad(tensor: Any, *, may_be_a_mask: bool = False) -> bool:
    """A mask holds -inf on purpose."""
    if not is_readable(tensor) or not holds_its_data(values := internals.tensors.local_part(tensor).detach()):
        return False
    if not HAS_DISPATCHER_HOOKS:  # older reductions may lose a NaN, or lack float16
        return not (values < math.inf if may_be_a_mask else torch.isfinite(values)).all()
    least, most = torch.aminmax(values)
    return not most.item() < math.inf or not (may_be_a_mask or least.item() > -math.inf)


def holds_nan(tensor: Any) -> bool:
    return is_bad(tensor) and bool(torch.isnan(internals.tensors.local_part(tensor)).any())


def bad_parameters(model: Module) -> Iterator[tuple[str, Tensor]]:
    return ((name, parameter) for name, parameter in model.named_parameters() if is_bad(parameter))


def bad_buffers(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Observers and masks start out with inf, so only a norm's statistics count for that."""
    for name, buffer in model.named_buffers():
        if is_bad(buffer) if "running_" in name else holds_nan(buffer):
            yield name, buffer


def parameters_behind(value: Tensor) -> set[int]:
    """Their ids."""
    return {id(node.variable) for node in _nodes(value.grad_fn) if hasattr(node, "variable")}


def nodes_behind(value: Tensor) -> list[Any]:
    return _nodes(value.grad_fn)


def models_behind(value: Tensor) -> list[Module]:
    """Those that own a parameter in its graph or, where it has none, the outermost one that is running."""
    ids = parameters_behind(value)
    found: list[Module] = []
    for model in itertools.chain(modules.models_in_reach(), modules.all_models()) if ids else ():
        if owned := ids.intersection(map(id, model.parameters())):
            found.append(model)
            ids -= owned
        if not ids:
            break
    return found or [model for model, _ in origin.running_modules()[::-1] if any(True for _ in model.parameters())][:1]


def source_of(value: Tensor, models: Sequence[Module]) -> Source | None:
    for model in models:
        for _, parameter in bad_parameters(model):
            return of_parameter(parameter, models)
    return _in_graph(value, models) or _in_running_modules(models)


def of_parameter(parameter: Tensor, models: Sequence[Module]) -> Source:
    name, owner = owner_of(parameter, models)
    what = f"the parameter {name} already holds {kind_of(internals.tensors.local_part(parameter))}"
    advice = (
        'It was loaded that way, or an earlier step spoilt it. Rerun with finite="step", or finite="op" for the op.'
    )
    return Source(Phase.PARAMETER, what, module=owner, tensor=parameter, advice=advice)


def owner_of(parameter: Tensor, models: Sequence[Module]) -> tuple[str, Located | None]:
    for model in models:
        for path, module in model.named_modules():
            for name, own in module.named_parameters(recurse=False):
                if own is parameter:
                    return ".".join(filter(None, (path, name))), Located.of(model, path, module)
    return summary(parameter), None


def source_of_gradients(bad: Sequence[Tensor], every: Sequence[Tensor], models: Sequence[Module]) -> Source:
    """A NaN spreads towards the input, so the last layer that has one is nearest to where it began."""
    order = {id(parameter): at for model in models for at, parameter in enumerate(model.parameters())}
    name, owner = owner_of(max(bad, key=lambda parameter: order.get(id(parameter), -1)), models)
    if len(bad) == len(every):
        what = f"the backward pass, after {owner or name}: every gradient has it (unless clipping spread it)"
    else:
        what = f"the backward pass, in or just after {owner or name}; {name} is the last of {len(bad)} that have it"
    return Source(Phase.BACKWARD, what, None, owner)


def _nodes(root: Any) -> list[Any]:
    """Nearest first."""
    found = [root] if root is not None else []
    seen = set(found)
    for node in found:
        following = set(internals.autograd.next_nodes(node)) - {None} - seen
        seen |= following
        found += sorted(following, key=internals.autograd.sequence_number, reverse=True)
        if len(found) > _MOST_NODES:
            break
    return found


def _in_graph(value: Tensor, models: Sequence[Module]) -> Source | None:
    nodes = sorted(_nodes(value.grad_fn), key=internals.autograd.sequence_number)
    if not nodes:
        return None
    for may_be_a_mask in (True, False):
        for node in nodes:
            saved = internals.autograd.saved_tensors(node)
            bad = [
                (name, tensor)
                for name, tensor in saved
                if not re.search("mask|bias", name) and is_bad(tensor, may_be_a_mask=may_be_a_mask)
            ]
            for name, tensor in bad:
                if _is_a_result(name) or name.startswith("running"):
                    continue
                if tensor.grad_fn is None and isinstance(node, internals.autograd.CustomBackward):
                    return _made_by(node, models)  # it may have saved a value of its own, as compiled code does
                if tensor.grad_fn is None:
                    return _of_input(tensor, node, models)
                return _made_by(tensor.grad_fn, models)
            if any(_is_a_result(name) for name, _ in bad):
                return _made_by(node, models)
    return _made_by(value.grad_fn, models)


def _is_a_result(name: str) -> bool:
    return name.startswith(("result", "output"))


def op_of(node: Any) -> str:
    return op_named(node.name())


def op_named(node: str) -> str:
    """The forward op of a node such as PowBackward0."""
    name = re.sub(r"Backward\d*$|^Native|^Cudnn", "", node.rpartition("::")[2])
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _of_input(tensor: Tensor, user: Any, models: Sequence[Module]) -> Source:
    layer = _layer_near(user, models, depth=4)
    is_target = "loss" in op_of(user) or "entropy" in op_of(user)
    what = f"{'the target' if is_target else 'an input'} of {op_of(user) if is_target else layer or op_of(user)}"
    what += f", {summary(tensor)}, already holds {kind_of(tensor)}"
    return Source(Phase.INPUT, what, None, None if is_target else layer, tensor=tensor, advice=CHECK_THE_DATA)


def _made_by(start: Any, models: Sequence[Module]) -> Source:
    """All that autograd saved earlier is finite. So the suspects reach back to the ops that saved their inputs."""
    suspects, has_unseen_input = [start], False
    for node in suspects:
        saved = [name for name, tensor in internals.autograd.saved_tensors(node) if is_readable(tensor)]
        if not any(not _is_a_result(name) for name in saved) and len(suspects) < 20:
            inputs = internals.autograd.next_nodes(node)
            has_unseen_input |= None in inputs
            for earlier in filter(None, inputs):
                if earlier not in suspects and not hasattr(earlier, "variable") and not _saved_its_result(earlier):
                    suspects.append(earlier)
    if (has_unseen_input or isinstance(start, internals.autograd.CustomBackward)) and (found := _among_variables()):
        return found
    names = list(dict.fromkeys(name for name in map(op_of, suspects[::-1]) if not _ONLY_MOVE_VALUES.search(name)))
    layer = _layer_near(start, models, depth=200)
    what = "the forward pass" + (f", in or just after {layer}" if layer else "")
    what += f": values stop being finite at {listing(names[:6]).replace(' and ', ' or ')}" if names else ""
    return Source(Phase.FORWARD, what, names[0] if len(names) == 1 and not has_unseen_input else None, layer)


def _saved_its_result(node: Any) -> bool:
    return any(name == "result" for name, _ in internals.autograd.saved_tensors(node))


def _layer_near(node: Any, models: Sequence[Module], depth: int) -> Located | None:
    parameter = next(modules.nearest_parameters(node, depth), None)
    return None if parameter is None else owner_of(parameter, models)[1]


def _among_variables() -> Source | None:
    """A tensor with no gradient, such as a target, leaves no trace in the graph."""
    callers = (frame for frame in stack.frames() if not stack.is_plumbing(frame.f_code.co_filename))
    for frame in itertools.islice(callers, 4):
        for name, value in list(frame.f_locals.items()):
            for path, tensor in () if name.startswith("__") else contents_of(value).tensors:
                if tensor.dim() and not tensor.requires_grad and is_bad(tensor, may_be_a_mask=True):
                    what = f"probably `{name}{spelled(path)}`, {summary(tensor)}, which holds {kind_of(tensor)}"
                    return Source(Phase.INPUT, what, tensor=tensor, advice=f"{CHECK_THE_DATA} {TO_FIND_THE_OP}")
    return None


def _in_running_modules(models: Sequence[Module]) -> Source | None:
    """With no graph, as in inference, only the arguments of the modules that are still running can tell."""
    calls = [frame.f_locals for frame in stack.frames() if frame.f_code is internals.modules.CALL_CODE][::-1]
    outer = None
    for call in calls:
        here = modules.locate(call["self"], models)
        for _, tensor in contents_of([*call.get("args", ()), call.get("kwargs", {})]).tensors:
            if not is_bad(tensor, may_be_a_mask=True):
                continue
            if outer is not None:
                return Source(
                    Phase.FORWARD, f"the forward pass, inside {outer} and before {here or 'this call'}", None, outer
                )
            if call["self"] in models:
                what = f"an input of {type(call['self']).__name__}, {summary(tensor)}, already holds {kind_of(tensor)}"
                return Source(Phase.INPUT, what, tensor=tensor, advice=CHECK_THE_DATA)
        outer = here or (Located.of(call["self"], "", call["self"]) if call["self"] in models else outer)
    if outer is not None:
        return Source(
            Phase.FORWARD, f"the forward pass, inside {outer}, whose inputs and parameters are finite", None, outer
        )
    return None
