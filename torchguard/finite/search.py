"""The source of a NaN, as far as what is still there shows it: parameters, buffers, inputs and what autograd saved."""

from __future__ import annotations

import itertools
from types import FrameType
from typing import Any, Iterator, Sequence

from torch import Tensor
from torch.nn import Parameter

from ..frames import variables_of
from ..introspect import objects
from ..introspect.graphs import op_of
from ..introspect.model_tree import ModelTree
from ..introspect.modules import Located
from ..introspect.values import holds_nan, is_bad
from ..messages.text import listing, summary
from ..runtime import internals, stack
from ..runtime.tensors import holds_its_data
from . import ops, weights
from .saved import Given, Region, SavedValues
from .source import DATA_OR_NO_GRADIENT, Phase, Source, kind_of, one_of

_MOST_OPS = 6
_MOST_CALLERS = 4
_HIDE_THEIR_OPS = ("checkpoint_function", "compiled_function")
_NODES_TO_A_LAYER = 4


def source_of(value: Tensor, models: ModelTree, frames: Sequence[FrameType]) -> Source | None:
    if value.grad_fn is not None:
        return _in_region(SavedValues(value).region(), models, frames)
    sources = [weights.of_parameter(parameter, models) for parameter in _first_bad_parameter(models)]
    sources += filter(None, [_in_running_modules(models, frames, has_bad_parameter=bool(sources))])
    return one_of(sources) if sources else None


def source_of_gradients(bad: Sequence[Tensor], models: ModelTree, may_be_clipped: bool) -> Source:
    """`bad` are parameters. A NaN spreads towards the input, so the last layer that has one is nearest to its start."""
    if may_be_clipped:
        what = (
            "the backward pass. Every gradient is all NaN, so no layer stands out. "
            "It began near the loss, or was spread, as clipping does"
        )
        return Source(Phase.BACKWARD, what)
    order = {id(parameter): at for at, (_, _, parameter) in enumerate(models.parameters())}
    name, owner = weights.owner_of(max(bad, key=lambda parameter: order.get(id(parameter), -1)), models)
    if owner is None:
        return Source(Phase.BACKWARD, f"the backward pass. It is in the gradient of a parameter, {name}")
    which = f"the last of {len(bad):,} parameters, in the model's order, whose" if bad[1:] else "the only one whose"
    what = f"the backward pass, in or after {owner}; {name} is {which} gradient has it"
    return Source(Phase.BACKWARD, what, None, owner)


def _first_bad_parameter(models: ModelTree, *, is_frozen: bool = False) -> list[Tensor]:
    bad = (parameter for model in models.models for parameter in weights.bad_parameters(model))
    return list(itertools.islice((each for each in bad if not (is_frozen and each.requires_grad)), 1))


def _in_region(region: Region, models: ModelTree, frames: Sequence[FrameType]) -> Source:
    computing = [node for node in region.nodes if _may_make_it(node, region)]
    has_a_domain = any(ops.family_of_node(node) in ops.WITH_A_DOMAIN for node in computing)
    givens = {id(given.tensor): given for given in region.givens}.values()
    certain = [given for given in givens if is_bad(given.tensor, may_be_a_mask=True)]
    sources = [_of_given(given, models, region) for given in (certain if certain or has_a_domain else givens)]
    if region.has_unseen_input:
        variables = list(_bad_variables(frames))
        alike = [source for source in variables if _is_bad_in_the_same_places(source.tensor, region)]
        if len(alike) == 1 and not (has_a_domain or sources):
            return alike[0]
        sources += [source for source in variables if all(source.tensor is not each.tensor for each in sources)]
    if region.has_unseen_input or not sources:
        sources += [weights.of_parameter(each, models) for each in _first_bad_parameter(models, is_frozen=True)]
    if computing or region.has_unseen_input or not sources:
        sources.insert(0, _of_ops(computing, region, models))
    return one_of(sources)


def _may_make_it(node: Any, region: Region) -> bool:
    family = ops.family_of_node(node)
    if family in ("to_copy", "masked_fill"):  # by a narrower type, and by its value
        return family == "to_copy" or not holds_nan(region.bad_value) or not region.givens
    return family not in ops.MOVES and family not in ops.TAME


def _of_ops(nodes: Sequence[Any], region: Region, models: ModelTree) -> Source:
    names = list(dict.fromkeys(map(op_of, nodes)))
    likeliest = sorted(names, key=lambda name: name not in ops.WITH_A_DOMAIN)[:_MOST_OPS]
    shown = [name for name in names if name in likeliest]
    shown += [f"one of {len(names) - len(shown)} other ops"] if len(names) > len(shown) else []
    shown += ["an input of theirs that needs no gradient" if shown else "an input that needs no gradient"] * (
        region.has_unseen_input
    )
    where, layer = _place_of(nodes or region.nodes, models)
    where = where or _place_of_a_checkpoint(region.nodes, models)
    what = f"the forward pass{where}" + (f": values stop being finite at {listing(shown, 'or')}" if shown else "")
    is_certain = len(names) == len(shown) == 1 and names[0] not in _HIDE_THEIR_OPS
    return Source(Phase.FORWARD, what, names[0] if is_certain else None, layer)


def _place_of(nodes: Sequence[Any], models: ModelTree) -> tuple[str, Located | None]:
    """In words, and as one layer if they lie in or just after one."""
    layers = weights.Layers(models)
    first, last = layers.near(nodes[0]), layers.near(nodes[-1])
    if last is None or any(op_of(node) == "checkpoint_function" for node in nodes):
        return f", somewhere after {first}" if first else "", None
    if first != last:
        return f", from {first or 'its start'} to just after {last}", None
    return f", in or just after {first}", first


def _place_of_a_checkpoint(nodes: Sequence[Any], models: ModelTree) -> str:
    """Its frozen layers cannot be told, so one that is trained has to stand for it."""
    if len(set(filter(None, map(internals.autograd.checkpoint_of, nodes)))) != 1:
        return ""
    leaves = (
        each for node in nodes for each in internals.autograd.next_nodes(node) if internals.autograd.is_a_leaf(each)
    )
    layers = (weights.owner_of(leaf.variable, models)[1] for leaf in leaves)
    return next(
        (f", somewhere in or next to the checkpointed call that runs {each.name}" for each in layers if each), ""
    )


def _of_given(given: Given, models: ModelTree, region: Region) -> Source:
    tensor, op = given.tensor, op_of(given.user)
    if isinstance(tensor, Parameter):
        return weights.of_parameter(tensor, models)
    if not internals.tensors.is_a_wrapper(tensor) and (held := weights.of_memory([tensor], models)):
        return held
    is_a_layer = ops.family_of_node(given.user) in ops.LAYERS
    layer = weights.Layers(models).near(given.user, _NODES_TO_A_LAYER) if is_a_layer else None
    role = "the target" if "loss" in op or "entropy" in op else "an input"
    what = f"{role} of {layer or op}, {summary(tensor)}, already holds {kind_of(internals.tensors.local_part(tensor))}"
    return _of_data(what, tensor, layer, region.is_all_guilty)


def _of_data(what: str, tensor: Tensor, layer: Located | None = None, is_all_guilty: bool = True) -> Source:
    return Source(
        Phase.INPUT, what, None, layer, tensor=tensor, advice=DATA_OR_NO_GRADIENT, is_all_guilty=is_all_guilty
    )


def _bad_variables(frames: Sequence[FrameType]) -> Iterator[Source]:
    """A tensor with no gradient that is added or subtracted, such as a target, leaves no trace in the graph."""
    callers = (frame for frame in frames if not stack.is_plumbing(frame.f_code.co_filename))
    seen = set()
    for frame in itertools.islice(callers, _MOST_CALLERS):
        for found in objects.tensors_within(objects.variables_in(frame)):
            tensor = found.value
            is_new, is_data = id(tensor) not in seen, tensor.dim() and not tensor.requires_grad
            seen.add(id(tensor))
            if is_new and is_data and is_bad(tensor, may_be_a_mask=True):
                what = f"`{objects.variable_name(found)}`, {summary(tensor)}, already holds {kind_of(tensor)}"
                yield _of_data(what, tensor)


def _is_bad_in_the_same_places(variable: Tensor | None, region: Region) -> bool:
    value = region.bad_value
    if variable is None or value is None or variable.numel() != value.numel() or internals.tensors.is_a_wrapper(value):
        return False
    is_good = variable.isfinite().cpu().reshape(-1)
    may_discard = any(ops.family_of_node(node) not in ops.KEEPS_EVERY_NAN for node in region.nodes)
    return not may_discard and bool(is_good.any()) and is_good.equal(value.isfinite().cpu().reshape(-1))


def _in_running_modules(models: ModelTree, frames: Sequence[FrameType], has_bad_parameter: bool) -> Source | None:
    """With no graph, as in inference, only the arguments of the modules that are still running can tell."""
    calls = [variables_of(frame) for frame in frames if frame.f_code is internals.modules.CALL_CODE][::-1]
    outer, before = None, None
    for call in calls:
        member = models.members.get(id(call["self"]))
        is_a_model = member is not None and not member.attributes
        here = None if member is None or is_a_model else Located.of(member)
        given = objects.tensors_within([objects.Found((), [*call.get("args", ()), call.get("kwargs", {})])])
        tensor = next((tensor for _, tensor, _, _ in given if is_bad(tensor, may_be_a_mask=True)), None)
        if tensor is not None and outer is not None:
            before = here or "this call"
            break
        if tensor is not None and is_a_model:
            what = f"an input of {models.name_of(call['self'])}, {summary(tensor)}, already holds {kind_of(tensor)}"
            return _of_data(what, tensor, is_all_guilty=False)
        outer = outer if member is None else Located.of(member)
    if outer is None:
        return None
    finite = "inputs" if has_bad_parameter else "inputs and parameters"
    where = f"{outer} and before {before}" if before else f"{outer}, whose {finite} are finite"
    return Source(Phase.FORWARD, f"the forward pass, inside {where}", None, outer)


_MEAN = 1  # torch's number for that reduction
_NEAREST_NODES = 64
_SUMS = ops.VIEWS | ops.COPIES | {"sum"}
_ADVICE = (
    "If these samples should have labels, look for the truncation or the mask that removes them all. "
    "If a batch may rightly have none, sum the loss and divide it by a count of at least 1."
)


def all_ignored(loss: Tensor) -> Source | None:
    """Only if no later op can have discarded that NaN."""
    for node in ops.behind_only(ops.KEEPS_EVERY_NAN, loss.grad_fn, _NEAREST_NODES):
        for labels, ignored in filter(None, map(_ignored_labels, _averaged_by(node))):
            what = f"every label in {summary(labels)} is ignore_index ({ignored}), so the mean over them is 0/0"
            return Source(Phase.FORWARD, what, op_of(node), ignored_labels=labels, advice=_ADVICE)
    return None


def _averaged_by(node: Any) -> list[Any]:
    """The node itself, or those whose sum it divides by 0, as trainers do that count the labels themselves."""
    if op_of(node) != "div":
        return [node] if internals.autograd.saved_value(node, "reduction") == _MEAN else []
    saved = (tensor for name, tensor in internals.autograd.saved_tensors(node) if name == "other")
    divisor = next(saved, None)
    is_zero = divisor is not None and holds_its_data(divisor) and not divisor.any()
    return ops.behind_only(_SUMS, internals.autograd.next_nodes(node)[0], _NEAREST_NODES) if is_zero else []


def _ignored_labels(node: Any) -> tuple[Tensor, int] | None:
    if not op_of(node).startswith("nll_loss"):
        return None
    labels = dict(internals.autograd.saved_tensors(node)).get("target")
    ignored = internals.autograd.saved_value(node, "ignore_index")
    ignored -= (ignored >= 2**63) << 64  # some releases give it unsigned
    return (labels, ignored) if labels is not None and holds_its_data(labels) and (labels == ignored).all() else None
