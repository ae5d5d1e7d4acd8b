"""Parameters and buffers that hold a bad value, and the models and layers that they belong to."""

from __future__ import annotations

import itertools
from types import FrameType
from typing import Any, Iterable, Iterator, Sequence

from torch import Tensor
from torch.nn import Module, Parameter

from ..introspect.graphs import nodes_from
from ..introspect.model_tree import ModelTree
from ..introspect.modules import Located
from ..introspect.objects import is_a
from ..introspect.values import is_bad, is_readable
from ..messages.text import summary
from ..runtime import call_sites, internals
from . import ops
from .source import Phase, Source, kind_of

_SPOILT_EARLIER = "It was loaded that way, or an earlier step spoilt it."


def bad_parameters(model: Module) -> Iterator[Tensor]:
    """One that holds only -inf may do so on purpose, as a mask does."""
    return (own for _, _, own in ModelTree([model]).parameters() if is_bad(own, may_be_a_mask=True))


def models_behind(value: Tensor, known: ModelTree, frames: Sequence[FrameType]) -> list[Module]:
    """Those that own a parameter in its graph or, where it has none, the outermost one that is running."""
    owners = [user.module for key in ops.parameters_behind(value) for user in known.users.get(key, ())[:1]]
    running = (module for module, _ in call_sites.running_modules(frames)[::-1])
    owners = owners or [module for module in running if any(ModelTree([module]).parameters())][:1]
    wanted = {id(known.model_of(module)) for module in owners}
    return [model for model in known.models if id(model) in wanted]


def of_parameter(parameter: Tensor, known: ModelTree) -> Source:
    name, owner = owner_of(parameter, known)
    what = f"the parameter {name} already holds {kind_of(internals.tensors.local_part(parameter))}"
    return Source(Phase.PARAMETER, what, module=owner, tensor=parameter, advice=_SPOILT_EARLIER)


def of_memory(tensors: Sequence[Tensor], known: ModelTree) -> Source | None:
    """For views of one storage, if that is a parameter's or a buffer's."""
    addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors}

    def among(candidates: Iterable[Tensor]) -> Iterator[Tensor]:
        readable = (each for each in candidates if is_readable(each) and not internals.tensors.is_a_wrapper(each))
        return (each for each in readable if each.untyped_storage().data_ptr() in addresses and is_bad(each))

    loose = (tensor for tensor in tensors if tensor.is_leaf and type(tensor) is not Tensor)
    for parameter in among(itertools.chain((own for _, _, own in known.parameters()), loose)):
        return of_parameter(parameter, known)
    for buffer in among(own for _, _, own in known.buffers()):
        name, owner = owner_of(buffer, known)
        what = f"the buffer {name} already holds {kind_of(buffer)}"
        return Source(Phase.PARAMETER, what, module=owner, advice=_SPOILT_EARLIER)
    return None


def owner_of(tensor: Tensor, known: ModelTree) -> tuple[str, Located | None]:
    for member, name, own in itertools.chain(known.parameters(), known.buffers()):
        if own is tensor:
            return f"{member.name}.{name}", Located.of(member)
    return summary(tensor), None


class Layers:
    """Which layer a node of the graph comes after. A frozen weight is no leaf there, but its layer has saved it."""

    def __init__(self, known: ModelTree) -> None:
        self._known = known
        frozen = (own for _, _, own in known.parameters() if not own.requires_grad and _has_a_storage(own))
        self._frozen = {own.untyped_storage().data_ptr(): own for own in frozen}

    def near(self, start: Any, most_nodes: int = 200) -> Located | None:
        """None also where a nearer layer cannot be named, as when autocast has copied its frozen weight."""
        for node in nodes_from([start], most_nodes):
            if internals.autograd.is_a_leaf(node) and is_a(node.variable, Parameter):
                return owner_of(node.variable, self._known)[1]
            saved = [tensor for _, tensor in internals.autograd.saved_tensors(node)] if self._frozen else []
            constants = [tensor for tensor in saved if not tensor.requires_grad and _has_a_storage(tensor)]
            for tensor in constants:
                if (weight := self._frozen.get(tensor.untyped_storage().data_ptr())) is not None:
                    return owner_of(weight, self._known)[1]
            if ops.family_of_node(node) in ("mm", "addmm") and internals.autograd.next_nodes(node)[-1] is None:
                return None
        return None


def _has_a_storage(tensor: Tensor) -> bool:
    return is_readable(tensor) and not internals.tensors.is_a_wrapper(tensor)
