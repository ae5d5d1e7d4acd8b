"""From a tensor of any kind to the allocator's blocks, each of which is given out once."""

from __future__ import annotations

from typing import Iterable, Iterator

import torch
from torch import Tensor

from ...runtime import internals, objects
from ...state.faults import unless_it_fails
from .shortage import Blocks

_SPARSE = ("torch.sparse_coo", "torch.sparse_csr", "torch.sparse_csc", "torch.sparse_bsr", "torch.sparse_bsc")


def plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that hold its memory: a DTensor's shard, a quantized weight's parts, or the tensor itself."""
    if not internals.tensors.is_a_wrapper(tensor):
        yield from internals.tensors.parts_of_sparse(tensor) if str(tensor.layout) in _SPARSE else [tensor]
    elif not internals.tensors.is_fake(tensor):
        inner = [internals.tensors.beneath(tensor), *objects.attributes_of(tensor).values()]
        for part in {id(part): part for part in inner if issubclass(type(part), Tensor)}.values():
            yield from () if part is tensor else plain_parts(part)


def address_of(part: Tensor) -> int:
    """Of its storage, or 0 if it has none."""
    address = unless_it_fails(lambda: part.untyped_storage().data_ptr())
    return 0 if isinstance(address, Exception) else address


def own_bytes(tensor: Tensor, gpu: int) -> int:
    """What its elements take on that card, whatever else their storage holds."""
    parts = (part for part in plain_parts(tensor) if part.device == torch.device("cuda", gpu))
    return sum(part.numel() * part.element_size() for part in parts)


class Unclaimed:
    def __init__(self, blocks: Blocks) -> None:
        self.sizes = dict(blocks.sizes)

    @property
    def total(self) -> int:
        return sum(self.sizes.values())

    def claim(self, tensors: Iterable[Tensor]) -> int:
        """The bytes that nothing has claimed before."""
        return sum(self.sizes.pop(address, 0) for address in _addresses(tensors))

    def size_of(self, tensors: Iterable[Tensor]) -> int:
        """What `claim` would give."""
        return sum(self.sizes.get(address, 0) for address in set(_addresses(tensors)))


def _addresses(tensors: Iterable[Tensor]) -> Iterator[int]:
    return (address_of(part) for tensor in tensors for part in plain_parts(tensor) if part.is_cuda)
