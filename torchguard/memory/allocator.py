"""What torch's allocator knows: its figures at the failure, its blocks, and which of them a tensor holds."""

from __future__ import annotations

import re
from typing import Any, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor

from ..introspect import objects
from ..runtime import device, internals
from ..state.internal_errors import unless_it_fails

MIB, GIB = 1 << 20, 1 << 30

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": MIB, "GiB": GIB}
_SIZE = r"([\d.]+) (bytes|[KMG]iB)"
_ROOM_FOR_A_LIBRARY = 256 * MIB  # with more than this free, cuBLAS has failed for another reason
_LARGEST_SPARE_SEGMENT = 20 * MIB  # which the allocator takes from the driver for a smaller request


class Shortage(NamedTuple):
    """In bytes, for one card."""

    gpu: int
    total: int
    free: int
    allocated: int  # by torch's allocator
    cached: int  # reserved by it, and not allocated
    asked_for: int | None = None  # None if the request was a library's own
    of_this_process: int | None = None  # with all that is not torch's, where the driver tells
    allowed: int | None = None  # by `set_per_process_memory_fraction`

    @property
    def capacity(self) -> int:
        """What torch could have had."""
        within_reach = self.allocated + self.cached + self.free
        if self.allowed is not None:
            return min(within_reach, self.allowed)
        return self.allocated + self.cached if self.is_limited else within_reach  # older releases do not give the limit

    @property
    def shortfall(self) -> int:
        return max(0, (self.asked_for or 0) - (self.capacity - self.allocated - self.cached))

    @property
    def outside_torch(self) -> int:
        return max(0, self.total - self.free - self.allocated - self.cached)

    @property
    def is_limited(self) -> bool:
        """Whether the card itself had room."""
        return self.asked_for is not None and self.asked_for + _LARGEST_SPARE_SEGMENT < self.free


def shortage_behind(error: BaseException) -> Shortage | None:
    """None unless the card was full."""
    text = str(error)
    if not torch.cuda.is_initialized():
        return None
    return _in_the_allocators_words(text) if "Tried to allocate" in text else _of_a_full_card()


def _in_the_allocators_words(text: str) -> Shortage | None:
    """Its figures are those of that moment. Unwinding the stack has freed some memory since."""

    def size(pattern: str) -> int | None:
        found = re.search(pattern.format(_SIZE), text)
        return None if found is None else int(float(found[1]) * _UNITS[found[2]])

    gpu = re.search(r"GPU (\d+) has a total", text)
    total, free = size("total capacity of {}"), size("{} is free")
    allocated, cached = size("{} is allocated by PyTorch"), size("{} is reserved by PyTorch")
    if gpu is None or total is None or free is None or allocated is None or cached is None:
        return None
    return Shortage(
        gpu=int(gpu[1]),
        total=total,
        free=free,
        allocated=allocated,
        cached=cached,
        asked_for=size("Tried to allocate {}"),
        of_this_process=size("this process has {}"),
        allowed=size("{} allowed"),
    )


def _of_a_full_card() -> Shortage | None:
    if device.is_capturing():
        return None
    sizes = unless_it_fails(torch.cuda.mem_get_info)  # it fails if the context is lost
    if isinstance(sizes, Exception) or sizes[0] > min(_ROOM_FOR_A_LIBRARY, sizes[1] // 10):
        return None
    (free, total), allocated = sizes, torch.cuda.memory_allocated()
    return Shortage(torch.cuda.current_device(), total, free, allocated, torch.cuda.memory_reserved() - allocated)


class Blocks(NamedTuple):
    """What the allocator holds on one card now."""

    sizes: dict[int, int]  # of the blocks in use, by address
    requested: dict[int, int]  # for each, before it was rounded up
    idle_in_private_pools: int  # as those of CUDA graphs are
    are_expandable: bool


def blocks_on(gpu: int) -> Blocks | None:
    """None for an allocator that keeps no such figures."""
    snapshot: Any = unless_it_fails(torch.cuda.memory_snapshot)
    if isinstance(snapshot, Exception):
        return None
    segments = [segment for segment in snapshot if segment["device"] == gpu]
    blocks = [block for segment in segments for block in segment["blocks"]]
    in_use = [block for block in blocks if block["state"] == "active_allocated"]
    private = (segment for segment in segments if any(segment["segment_pool_id"]))
    return Blocks(
        sizes={block["address"]: block["size"] for block in in_use},
        requested={block["address"]: block["requested_size"] for block in in_use},
        idle_in_private_pools=sum(segment["total_size"] - segment["active_size"] for segment in private),
        are_expandable=any(segment["is_expandable"] for segment in segments),
    )


def amount(size: float) -> str:
    if size >= GIB:
        return f"{size / GIB:,.1f} GiB"
    return f"{size / MIB:.0f} MiB" if size >= 10 * MIB else f"{size / MIB:.1f} MiB"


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


def _addresses(tensors: Iterable[Tensor]) -> Iterator[int]:
    return (address_of(part) for tensor in tensors for part in plain_parts(tensor) if part.is_cuda)
