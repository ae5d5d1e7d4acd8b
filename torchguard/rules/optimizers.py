"""Fused optimizers."""

from __future__ import annotations

import platform
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from ..messages.text import summary
from ..reroute import layout
from ..reroute.rule import reroutes
from ..reroute.sizes import Sizes

_HALVES_IN_A_VECTOR = 8 if platform.machine().lower() in ("arm64", "aarch64") else 16


class _FusedStep(Sizes):
    """It takes a list of weights, one of gradients, and one for each kind of state."""

    writes_out_itself = True

    def __init__(
        self, weights: Sequence[Tensor], gradients: Sequence[Tensor], *state: Sequence[Tensor], **_: Any
    ) -> None:
        self.lists = weights, gradients, *state

    def parts_of(self, at: int) -> dict[int, Tensor]:
        """A weight and all that is of its shape, by their lists."""
        shape = self.lists[0][at].shape
        return {which: each[at] for which, each in enumerate(self.lists) if at < len(each) and each[at].shape == shape}

    def is_misread(self, at: int) -> bool:
        """The kernel goes through their memory side by side, whatever their strides."""
        return self._differ(*self.parts_of(at).values())

    def _differ(self, weight: Tensor, *others: Tensor) -> bool:
        if weight.is_contiguous():
            return not all(other.is_contiguous() for other in others)
        order = layout.order_of(weight, ())
        return not all(part.permute(order).is_contiguous() for part in (weight, *others))

    def needs_float32(self, at: int) -> bool:
        return False

    @property
    def mixes_layouts(self) -> bool:
        are_all_contiguous = all(all(map(Tensor.is_contiguous, each)) for each in self.lists)
        return not are_all_contiguous and any(map(self.is_misread, range(len(self.lists[0]))))

    @property
    def has_half_precision(self) -> bool:
        return any(map(self.needs_float32, range(len(self.lists[0]))))

    def is_valid(self) -> bool:
        every = (self.parts_of(at).values() for at, weight in enumerate(self.lists[0]) if weight.dim())
        return all(len({part.dtype for part in parts}) == 1 for parts in every)

    def facts(self) -> list[tuple[str, str]]:
        first = next(at for at in range(len(self.lists[0])) if self.needs_float32(at) or self.is_misread(at))
        return [
            (("weight", "gradient", "state")[min(which, 2)], f"{summary(part)}, with strides {list(part.stride())}")
            for which, part in self.parts_of(first).items()
        ]

    def rearranged(self, op: Callable[..., Any]) -> Any:
        """The other weights are updated as they are, in the same call."""
        lists, copied = [list(each) for each in self.lists], []
        with torch.no_grad():
            for at in range(len(lists[0])):
                is_widened = self.needs_float32(at)
                for which, part in self.parts_of(at).items() if is_widened or self.is_misread(at) else ():
                    dtype = torch.float32 if is_widened else part.dtype
                    lists[which][at] = part.to(dtype, memory_format=torch.contiguous_format, copy=True)
                    if (
                        which != 1 or self.options.get("grad_scale") is not None
                    ):  # a gradient is written only to unscale it
                        copied.append((part, lists[which][at]))
            op(*lists)
            for part, copy in copied:
                part.data.copy_(copy)  # the kernel leaves the version as it is


_KERNELS = " ".join(f"_fused_{name}_ _fused_{name}_.tensor_lr" for name in ("adam", "adamw"))


@reroutes("fused_optimizer", _KERNELS, only_above_autograd=True, is_counted=False)
class fused_optimizer(_FusedStep):
    """`Adam`, `AdamW`, `Adagrad` and `SGD` with `fused=True`: on contiguous copies, or on float32 ones."""


@reroutes("fused_optimizer", "_fused_adagrad_ _fused_adagrad_.tensor_lr", only_above_autograd=True, is_counted=False)
class fused_adagrad(_FusedStep):
    def is_misread(self, at: int) -> bool:
        """Its state is made with the optimizer, all of one value. So it may rightly be kept in another order."""
        return self._differ(self.lists[0][at], self.lists[1][at])


@reroutes("fused_optimizer", "_fused_sgd_ _fused_sgd_.tensor_lr", only_above_autograd=True, is_counted=False)
class fused_sgd(_FusedStep):
    form = "sgd"

    def needs_float32(self, at: int) -> bool:
        weight = self.lists[0][at]
        is_half = weight.dtype in (torch.float16, torch.bfloat16)
        return is_half and weight.numel() >= _HALVES_IN_A_VECTOR and "has_half_precision" in fused_sgd.thresholds  # type: ignore[attr-defined]
