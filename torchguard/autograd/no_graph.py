"""A loss that "does not require grad and does not have a grad_fn"."""

from __future__ import annotations

import ast
import itertools
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from ..introspect import objects, operands, source
from ..introspect.failed_call import FailedCall
from ..introspect.model_tree import ModelTree
from ..introspect.namespace import Namespace
from ..introspect.source import Place
from ..messages.text import compose, listing, summary
from ..runtime import steps
from ..runtime.internals.autograd import sequence_number
from ..runtime.stack import Site

_OFF = ("no_grad", "inference_mode")
_SWITCHES = (*_OFF, "enable_grad", "set_grad_enabled")
_NO_CURE = "Setting requires_grad on the loss would end the error, and train nothing."
_CUTS = "argmax, comparisons, integer dtypes, detach(), .data, .item(), numpy and torch.tensor() all drop the graph."
_THAW = (
    "If it is to be trained, call requires_grad_(True) on the layers to train. "
    "For an input's gradient, call that on the input."
)
_MOST_ENDS = 4


class GradSwitch(NamedTuple):
    is_off: bool  # for certain
    place: Place


def about(text: str, call: FailedCall) -> str | None:
    if call.backward_frame is None or not call.programs_places or call.has_gone_on:
        return None
    return _of_the_mode(call) or _of_the_source(call.programs_places[0]) or _of_the_variables(Namespace(call.frames))


def _of_the_mode(call: FailedCall) -> str | None:
    """By now the error may have left the block that turned gradients off."""
    for switch in filter(None, map(_switch_around, call.programs_places)):
        return _gradients_are_off(switch) if switch.is_off else None
    return None if torch.is_grad_enabled() else _gradients_are_off(None)


def _switch_around(place: Place) -> GradSwitch | None:
    """The innermost `with` or decorator that sets the mode."""
    for statement in reversed(source.enclosing_statements(place)):
        managers = [item.context_expr for item in getattr(statement, "items", ())]
        for each in reversed([*getattr(statement, "decorator_list", ()), *managers]):
            function = getattr(each, "func", each)
            name = getattr(function, "attr", None) or getattr(function, "id", None)
            if name in _SWITCHES:
                given = [*getattr(each, "args", ()), *(keyword.value for keyword in getattr(each, "keywords", ()))]
                mode = operands.value_of(given[0], place.frame) if given else True
                return GradSwitch(mode is (name in _OFF), place._replace(line=each.lineno))
        if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):
            break
    return None


def _gradients_are_off(switch: GradSwitch | None) -> str:
    return compose(
        "gradients are off here.",
        [("off by", switch.place.site.with_source())] if switch else None,
        "To train, run the forward pass and the loss with gradients on. To evaluate, leave out backward().",
        _NO_CURE,
    )


def _of_the_source(place: Place) -> str | None:
    """The guard cannot tell the prediction from the target, so it names every end of a graph that leads to the loss."""
    ends = list(dict.fromkeys(itertools.islice(_ends_before(place), _MOST_ENDS)))
    if not ends:
        return None
    return compose(
        f"on the way to the loss, the graph is missing after {'these lines' if ends[1:] else 'this line'}:",
        *(line for site, reason in ends for line in (site.with_source(), f"  {reason}")),
        "A target or a teacher is right to have no graph, so leave that as it is. Mend the line that makes the "
        "prediction, whether or not it is shown here.",
        _NO_CURE,
    )


def _ends_before(place: Place) -> Iterator[tuple[Site, str]]:
    """Go back through the assignments that led to the loss."""
    wanted, around = _names_in(source.running_at(place).expressions), source.enclosing_statements(place)
    later: dict[str, Site] = {}  # where a name is bound again, so that its value now says nothing of an earlier line
    for earlier, assignment in source.assignments_before(place):
        targets = _names_in(assignment.targets if isinstance(assignment, ast.Assign) else [assignment.target])
        again = next((later[name] for name in targets if name in later), None)
        later.update(dict.fromkeys(targets, earlier.site))
        if not targets & wanted or (not again and any(_has_a_graph(place, name) for name in targets & wanted)):
            continue
        wanted -= targets
        blocks = [each for each in source.enclosing_statements(earlier)[:-1] if each not in around]
        if not all(isinstance(block, ast.With) for block in blocks):  # it may not have run
            continue
        used = _names_in([assignment.value])
        with_graphs = sorted(name for name in used - later.keys() if _has_a_graph(place, name))
        if reason := _why_it_has_no_graph(earlier, assignment, with_graphs, again):
            yield earlier.site, reason
        wanted |= used | (targets if isinstance(assignment, ast.AugAssign) else set())


def _why_it_has_no_graph(place: Place, assignment: Any, with_graphs: list[str], again: Site | None) -> str | None:
    functions = (node.func for node in ast.walk(assignment.value) if isinstance(node, ast.Call))
    called = (operands.value_of(function, place.frame) for function in functions)
    parameters = list(ModelTree(value for value in called if objects.is_a(value, torch.nn.Module)).parameters())
    trainable = [member.path[0] for member, _, own in parameters if own.requires_grad]
    switch, sources = _switch_around(place), [f"`{name}` still has a graph" for name in with_graphs]
    sources += [f"{model} has parameters to train" for model in trainable[:1]]
    if switch is not None and switch.is_off:
        return f"Gradients are off there, by {switch.place.site.with_source()}" if sources or parameters else None
    if sources:
        result = "the result has no graph" if again is None else f"the graph is gone once {again.with_source()} has run"
        return f"{sources[0]}, but {result}. {_CUTS}"
    return f"There, every parameter of {parameters[0][0].path[0]} is frozen. {_THAW}" if parameters else None


def _names_in(nodes: list[Any]) -> set[str]:
    return {node.id for part in nodes for node in ast.walk(part) if isinstance(node, ast.Name)}


def _has_a_graph(place: Place, name: str) -> bool:
    value = objects.named(place.frame, name)
    return objects.is_a(value, Tensor) and value.grad_fn is not None


def _of_the_variables(names: Namespace) -> str | None:
    first = steps.next_node_after_all()
    made = [(sequence_number(tensor.grad_fn), name, tensor) for name, tensor in names.tensors if tensor.grad_fn]
    if recent := [each for each in made if each[0] >= first]:
        _, name, tensor = max(recent, key=lambda each: each[0])
        headline = f"the last variable that still has a graph is `{name}`, {summary(tensor)}."
        return compose(headline, f"If it leads to the prediction, the graph is lost on the way: {_CUTS}", _NO_CURE)
    parameters = list(names.tree.parameters())
    if trainable := next((member.path[0] for member, _, own in parameters if own.requires_grad), None):
        return compose(
            f"{trainable} has parameters to train, but no graph leads from them to the loss.",
            f"Look in the forward pass and in the loss: {_CUTS} So does no_grad(), and a checkpoint with "
            "use_reentrant=True whose inputs need no gradient.",
            _NO_CURE,
        )
    if not parameters:
        return None
    models = list(dict.fromkeys(member.path[0] for member, _, _ in parameters))
    return compose(f"every parameter of {listing(models[:3], total=len(models))} is frozen.", _THAW, _NO_CURE)
