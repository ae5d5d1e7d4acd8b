"""A tensor's memory, apart from the tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef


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
