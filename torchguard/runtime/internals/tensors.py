"""Private attributes of tensors and of their storages."""

from __future__ import annotations

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .names import never, private

private("torch.Tensor._base", (1, 5))
private("torch.Tensor._version", (1, 5))
_is_functorch_wrapper = private("torch._C._functorch.is_functorch_wrapped_tensor", (2, 0)) or never
_unwrap = private("torch._C._functorch.get_unwrapped", (2, 0))
_apply_pending_writes = private("torch._sync", (2, 0))
_is_functional = private("torch._is_functional_tensor", (2, 0)) or never
_is_zero_tensor = private("torch.Tensor._is_zerotensor", (2, 0)) or never
_PLAIN_DISPATCH = getattr(torch.Tensor, "__torch_dispatch__", None)


def is_a_wrapper(tensor: torch.Tensor) -> bool:
    """Whether something else stands behind it, as for a fake tensor, a DTensor or a tensor under `vmap`."""
    has_own_dispatch = getattr(type(tensor), "__torch_dispatch__", None) is not _PLAIN_DISPATCH
    return has_own_dispatch or _is_functorch_wrapper(tensor) or _is_functional(tensor)


def is_only_zeros(tensor: torch.Tensor) -> bool:
    """Whether it is one of autograd's tensors of zeros, which have no memory."""
    return bool(_is_zero_tensor(tensor))


def is_fake(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, with no collective."""
    return getattr(tensor, "_local_tensor", tensor) if is_a_wrapper(tensor) else tensor


def beneath(wrapper: torch.Tensor) -> torch.Tensor:
    """One level down, with no write applied. It is the wrapper itself for one of an unknown kind."""
    return _unwrap(wrapper) if _is_functorch_wrapper(wrapper) else local_part(wrapper)


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    """What holds the values, beneath function transforms and DTensor. Under `vmap` that is the whole batch."""
    while _is_functorch_wrapper(tensor):
        if _is_functional(tensor):
            _apply_pending_writes(tensor)
        tensor = _unwrap(tensor)
    holds_summands = is_a_wrapper(tensor) and any(part.is_partial() for part in getattr(tensor, "placements", ()))
    return tensor if holds_summands else local_part(tensor)


def version_of(tensor: torch.Tensor) -> int | None:
    """It changes with each write in place."""
    return None if hasattr(tensor, "is_inference") and tensor.is_inference() else tensor._version


def is_flattened_by_fsdp(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def parts_of_sparse(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The index tensors and the values, in the constructor's order, without coalescing."""
    if tensor.is_sparse:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def storage_of(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()


def key_of(storage: Any) -> int:
    """No other storage has it while this one, or a weak reference to it, is alive."""
    return int(storage._cdata)


class WeakView:
    """The elements of a dense tensor, which it does not keep alive.

    A weak reference to the tensor itself would make `torch.utils.swap_tensors` fail.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = storage_of(tensor)
        self._reference, self._kind, self._size = StorageWeakRef(storage), type(storage), storage.size()
        self._dtype, self._device = tensor.dtype, tensor.device
        self._place = tensor.storage_offset(), tensor.shape, tensor.stride()

    @property
    def is_alive(self) -> bool:
        return not self._reference.expired()

    def get(self) -> torch.Tensor | None:
        """A new tensor, with a version of its own. None if the memory has been freed, as FSDP does."""
        storage = self._kind._new_with_weak_ptr(self._reference.cdata)
        if storage is None or storage.size() < self._size:
            return None
        return torch.empty(0, dtype=self._dtype, device=self._device).set_(storage, *self._place)


REBUILD = "_utils._rebuild_tensor"  # in `torch`, for each tensor that is unpickled
private(f"torch.{REBUILD}", (1, 5))
