"""Whether a tensor of any kind holds NaN or inf. These wait for the device, so they are for use after a failure."""

from __future__ import annotations

import math
import re
from typing import Any, Iterator

import torch
from torch import Tensor

from ..runtime import internals
from ..runtime.tensors import extremes, holds_its_data, is_dense
from .model_tree import ModelTree

_STATISTICS = re.compile(r"(^|_)(running|moving|ema|mean|avg|var|variance|std)($|_)")
_NOT_MADE_YET = getattr(torch.nn.parameter, "UninitializedTensorMixin", ())  # of a lazy module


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
    least, most = extremes(values)
    return not most < math.inf or not (may_be_a_mask or least > -math.inf)


def holds_nan(tensor: Any) -> bool:
    return is_bad(tensor) and bool(torch.isnan(internals.tensors.local_part(tensor)).any())


def bad_buffers(models: ModelTree) -> Iterator[tuple[str, Tensor]]:
    """Each after its name. Observers and masks start out with inf, so only running statistics count for that."""
    for member, name, buffer in models.buffers():
        if is_bad(buffer) if _STATISTICS.search(name) else holds_nan(buffer):
            yield f"{member.name}.{name}", buffer
