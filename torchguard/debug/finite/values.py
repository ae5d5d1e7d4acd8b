"""Whether a tensor of any kind holds NaN or inf. These wait for the device, so they are for use after a failure."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...runtime import internals
from ...runtime.installed import HAS_DISPATCHER_HOOKS
from ...runtime.tensors import holds_its_data, is_dense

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
    if not HAS_DISPATCHER_HOOKS:  # older reductions may lose a NaN, or lack float16
        return not (values < math.inf if may_be_a_mask else torch.isfinite(values)).all()
    least, most = torch.aminmax(values)
    return not most.item() < math.inf or not (may_be_a_mask or least.item() > -math.inf)


def holds_nan(tensor: Any) -> bool:
    return is_bad(tensor) and bool(torch.isnan(internals.tensors.local_part(tensor)).any())
