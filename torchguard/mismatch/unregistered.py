"""Tensors and layers that a module holds without having registered them, so that `to` leaves them behind."""

from __future__ import annotations

import collections
import dis
import types
from typing import Iterator, NamedTuple, Sequence

from torch import Tensor
from torch.nn import Module, Parameter

from ..introspect.model_tree import ModelTree, buffers_of, parameters_of
from ..introspect.objects import Found, Path, Walk, is_a, literal, spelled
from ..introspect.operands import Operand
from ..runtime import internals
from .kinds import Mismatch

_DEEPEST = 3
_MOST_ITEMS = 1000
_MOST_VISITS = 10_000
_CONTAINERS = (list, tuple, dict, collections.OrderedDict)


class Unregistered(NamedTuple):
    owner: Module
    path: Path  # from the owner
    value: Tensor | Module
    container: type | None

    def name(self, tree: ModelTree) -> str:
        return tree.name_of(self.owner) + spelled(self.path)

    def tensors(self) -> list[Tensor]:
        return registered_in(self.value) if isinstance(self.value, Module) else [self.value]

    def holds(self, tensor: Tensor) -> bool:
        base = internals.tensors.view_base(tensor)
        return any(own is tensor or own is base for own in self.tensors())


def unregistered_in(tree: ModelTree) -> list[Unregistered]:
    """A model may list layers that it has registered too, and those do not count."""
    found = [held for member in tree.members.values() for held in _held_by(member.module)]
    members = tree.members.values()
    registered = {id(module) for module, path, _ in members if path[1:]}
    registered |= {id(tensor) for module, _, _ in members for tensor in (*parameters_of(module), *buffers_of(module))}
    return [held for held in found if id(held.value) not in registered and not _is_above(held)]


def _held_by(owner: Module) -> Iterator[Unregistered]:
    def opens(found: Found) -> bool:
        return not found.depth or (type(found.value) in _CONTAINERS and found.depth < _DEEPEST)

    for path, value, holder, depth in Walk([Found((), owner)], opens, _MOST_VISITS, _MOST_ITEMS):
        container = type(holder.value) if holder is not None and depth > 1 else None
        if is_a(value, Tensor) or (container and is_a(value, Module)):
            yield Unregistered(owner, path, value, container)


def _is_above(held: Unregistered) -> bool:
    """A layer keeps its parent in a list so as not to register it."""
    return isinstance(held.value, Module) and id(held.owner) in ModelTree([held.value]).members


def registered_in(model: Module) -> list[Tensor]:
    members = ModelTree([model]).members.values()
    return [tensor for module, _, _ in members for tensor in (*parameters_of(module), *buffers_of(module))]


def left_behind(
    unregistered: Sequence[Unregistered], operands: Sequence[Operand], kinds: set[Mismatch], tree: ModelTree
) -> Iterator[str]:
    """Those that are the odd ones out, beside both the other operands and the model that holds them."""
    for kind in kinds - {Mismatch.SHAPE}:
        relevant = [operand for operand in operands if _trait(operand.tensor, kind) is not None]
        for trait in dict.fromkeys(_trait(operand.tensor, kind) for operand in relevant):
            odd = [each.tensor for each in relevant if each.is_used_as_it_is and _trait(each.tensor, kind) == trait]
            others = {_trait(operand.tensor, kind) for operand in relevant} - {trait}
            holders = [next((held for held in unregistered if held.holds(tensor)), None) for tensor in odd]
            accused = [held for held in holders if held and _has_moved_on(held, trait, others, kind, tree)]
            if len(accused) == len(odd):  # or else the fault may be another tensor's
                yield from (_advice(held, trait, kind, tree) for held in accused)


def _trait(tensor: Tensor, kind: Mismatch) -> str | None:
    """None for a tensor that goes with any other, or that `to` would not convert."""
    if kind is Mismatch.DTYPE:
        return str(tensor.dtype).rpartition(".")[2] if tensor.is_floating_point() and tensor.dim() else None
    return None if tensor.device.type == "cpu" and not tensor.dim() else str(tensor.device)


def _has_moved_on(
    held: Unregistered, trait: str | None, others: set[str | None], kind: Mismatch, tree: ModelTree
) -> bool:
    """Whether the rest of the model is where the other operands are."""
    if _is_set_after_construction(held) or (kind is Mismatch.DTYPE and trait != "float32"):
        return False  # it is data, or has been given its dtype, and registering it would mend nothing
    registered = registered_in(held.owner) or registered_in(tree.model_of(held.owner))
    traits = {_trait(tensor, kind) for tensor in registered} - {None}
    return trait not in traits and bool(traits & others) if traits else trait == "cpu" and bool(others)


def _is_set_after_construction(held: Unregistered) -> bool:
    if isinstance(held.value, (Module, Parameter)):
        return False
    members = (member for kind in type(held.owner).__mro__ for member in vars(kind).values())
    methods = (member for member in members if type(member) is types.FunctionType and member.__name__ != "__init__")
    stores = (step for method in methods if held.path[0] in method.__code__.co_names for step in dis.Bytecode(method))
    return any(step.opname == "STORE_ATTR" and step.argval == held.path[0] for step in stores)


def _advice(held: Unregistered, trait: str | None, kind: Mismatch, tree: ModelTree) -> str:
    stayed = f"so it stayed {'on ' if kind is Mismatch.DEVICE else ''}{trait} when the model was "
    stayed += "moved." if kind is Mismatch.DEVICE else "converted."
    name, attribute = held.name(tree), str(held.path[0])
    if held.container is None:
        advice = f"Use self.register_buffer({literal(attribute)}, ...)"
        if isinstance(held.value, Tensor) and held.value.requires_grad:
            advice = "Make it an nn.Parameter, and call no .to() on that"
        return f"{name} is a plain attribute, {stayed} {advice}."
    fact = f"{name} is in a plain {held.container.__name__}, {stayed}"
    if not isinstance(held.value, (Module, Parameter)):
        return f"{fact} Register each such tensor with register_buffer."
    holder = "Module" if isinstance(held.value, Module) else "Parameter"
    holder += "Dict" if issubclass(held.container, dict) else "List"
    return f"{fact} model.parameters() and state_dict() miss it too. Make self.{attribute} an nn.{holder}."
