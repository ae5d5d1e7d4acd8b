"""Parameters and buffers that hold a bad value, and the models and layers that they belong to."""

from __future__ import annotations

import itertools
from types import FrameType
from typing import Iterable, Iterator, Sequence

from torch import Tensor
from torch.nn import Module

from ...explain import modules
from ...explain.modules import Located
from ...explain.non_finite import Phase, Source, kind_of
from ...explain.text import summary
from ...runtime import internals, origin
from . import graph
from .values import holds_nan, is_bad, is_readable

_SPOILT_EARLIER = "It was loaded that way, or an earlier step spoilt it."


def bad_parameters(model: Module) -> Iterator[Tensor]:
    """One that holds only -inf may do so on purpose, as a mask does."""
    return (parameter for parameter in model.parameters() if is_bad(parameter, may_be_a_mask=True))


def bad_buffers(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Observers and masks start out with inf, so only a norm's statistics count for that."""
    for name, buffer in model.named_buffers():
        if is_bad(buffer) if "running_" in name else holds_nan(buffer):
            yield name, buffer


def models_behind(value: Tensor, frames: Sequence[FrameType]) -> list[Module]:
    """Those that own a parameter in its graph or, where it has none, the outermost one that is running."""
    ids = graph.parameters_behind(value)
    found: list[Module] = []
    running = [model for model, _ in origin.running_modules(frames)[::-1]]
    for model in itertools.chain(running, modules.models_in(frames), modules.all_models()) if ids else ():
        if owned := ids.intersection(map(id, model.parameters())):
            found.append(model)
            ids -= owned
        if not ids:
            break
    return found or [model for model in running if any(True for _ in model.parameters())][:1]


def of_parameter(parameter: Tensor, models: Sequence[Module]) -> Source:
    name, owner = owner_of(parameter, models)
    what = f"the parameter {name} already holds {kind_of(internals.tensors.local_part(parameter))}"
    return Source(Phase.PARAMETER, what, module=owner, tensor=parameter, advice=_SPOILT_EARLIER)


def of_memory(tensors: Sequence[Tensor]) -> Source | None:
    """For views of one storage, if that is a parameter's or a buffer's."""
    addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors}

    def among(candidates: Iterable[Tensor]) -> Iterator[Tensor]:
        readable = (each for each in candidates if is_readable(each) and not internals.tensors.is_a_wrapper(each))
        return (each for each in readable if each.untyped_storage().data_ptr() in addresses and is_bad(each))

    models = modules.all_models() if tensors else []
    owned = (parameter for model in models for parameter in model.parameters())
    loose = (tensor for tensor in tensors if tensor.is_leaf and type(tensor) is not Tensor)
    for parameter in among(itertools.chain(owned, loose)):
        return of_parameter(parameter, models)
    for buffer in among(buffer for model in models for buffer in model.buffers()):
        name, owner = owner_of(buffer, models)
        what = f"the buffer {name} already holds {kind_of(buffer)}"
        return Source(Phase.PARAMETER, what, module=owner, advice=_SPOILT_EARLIER)
    return None


def owner_of(tensor: Tensor, models: Sequence[Module]) -> tuple[str, Located | None]:
    for model in models:
        for path, module in model.named_modules():
            for name, own in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if own is tensor:
                    return ".".join(filter(None, (path, name))), Located.of(model, path, module)
    return summary(tensor), None
