"""What torch's allocator knows: its figures at the failure, its blocks, and which of them a tensor holds."""

from __future__ import annotations

import re
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from ..introspect import objects
from ..messages.amounts import GIB, MIB
from ..runtime import device, internals
from ..state.internal_errors import unless_it_fails

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": MIB, "GiB": GIB}
_SIZE = r"([\d.]+) (bytes|[KMG]iB)"
_REQUEST = "(?:Tried to allocate|Requested size:) {}"
_ROOM_FOR_A_LIBRARY = 256 * MIB  # with more than this free, cuBLAS has failed for another reason
_LARGEST_SPARE_SEGMENT = 20 * MIB  # which the allocator takes from the driver for a smaller request


class Shortage(NamedTuple):
    """In bytes, for one card."""

    gpu: int
    total: int
    free: int
    allocated: int  # by torch's allocator, with all that is in private pools
    cached: int  # reserved by it, and not allocated
    asked_for: int | None = None  # None if the message does not say
    of_this_process: int | None = None  # with all that is not torch's, where the driver tells
    allowed: int | None = None  # by `set_per_process_memory_fraction`
    idle_in_pools: int = 0  # private ones, as of CUDA graphs
    is_the_allocators: bool = True  # or else CUDA or a library has failed

    @property
    def capacity(self) -> int:
        """What torch could have had."""
        within_reach = self.allocated + self.cached + self.free
        return within_reach if self.allowed is None else min(within_reach, self.allowed)

    @property
    def shortfall(self) -> int:
        """Of the request. One of an unknown size is taken to be as large as a library's may be."""
        asked_for = min(_ROOM_FOR_A_LIBRARY, self.total // 10) if self.asked_for is None else self.asked_for
        return max(0, asked_for - (self.capacity - self.allocated - self.cached))

    @property
    def outside_torch(self) -> int:
        return max(0, self.total - self.free - self.allocated - self.cached)

    @property
    def is_limited(self) -> bool:
        """Whether the card itself had room."""
        return self.asked_for is not None and self.asked_for + _LARGEST_SPARE_SEGMENT < self.free

    @property
    def has_an_unknown_limit(self) -> bool:
        return self.is_limited and self.allowed is None


def shortage_behind(error: BaseException) -> Shortage | None:
    """None unless a card was full, or the allocator has refused a request."""
    text = str(error)
    if not torch.cuda.is_initialized():
        return None
    if (found := _in_the_allocators_words(text)) is not None or device.is_capturing():
        return found
    # Asking a card how much is free makes a context on it, so only those that have one are asked.
    in_use = [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(gpu)]
    cards = sorted(filter(None, map(_as_it_is_now, in_use)), key=lambda card: card.free)
    if not cards:
        return None
    if isinstance(error, torch.cuda.OutOfMemoryError) or "NVML" in text:  # that assert fails as the message is made
        return cards[0]._replace(asked_for=_size_in(text, _REQUEST))
    is_full = cards[0].free <= min(_ROOM_FOR_A_LIBRARY, cards[0].total // 10)
    return cards[0]._replace(is_the_allocators=False) if is_full else None


def has_no_room_to_start(error: BaseException) -> bool:
    """For a context, which is what the question about free memory would make."""
    if "out of memory" not in str(error) or not torch.cuda.is_initialized() or torch.cuda.memory_reserved():
        return False
    sizes = unless_it_fails(torch.cuda.mem_get_info)
    return isinstance(sizes, Exception) and device.is_out_of_memory(sizes)


def _size_in(text: str, pattern: str) -> int | None:
    found = re.search(pattern.format(_SIZE), text)
    return None if found is None else int(float(found[1]) * _UNITS[found[2]])


def _in_the_allocators_words(text: str) -> Shortage | None:
    """Its figures are those of that moment. Unwinding the stack has freed some memory since."""
    gpu = re.search(r"GPU (\d+) has a total", text)
    total, free = _size_in(text, "total capacity of {}"), _size_in(text, "{} is free")
    allocated, cached = _size_in(text, "{} is allocated by PyTorch"), _size_in(text, "{} is reserved by PyTorch")
    if gpu is None or total is None or free is None or allocated is None or cached is None:
        return None
    own = _size_in(text, "this process has {}")
    return Shortage(
        gpu=int(gpu[1]),
        total=total,
        free=free,
        allocated=allocated,
        cached=cached,
        asked_for=_size_in(text, _REQUEST),
        of_this_process=None if own is None or own > total else own,  # WSL2 gives 2^64 - 1 for "not known"
        allowed=_size_in(text, "{} allowed"),
        idle_in_pools=_size_in(text, "{} allocated in private pools") or 0,
    )


def _as_it_is_now(gpu: int) -> Shortage | None:
    sizes, blocks = unless_it_fails(lambda: torch.cuda.mem_get_info(gpu)), blocks_on(gpu)
    if isinstance(sizes, Exception) or blocks is None:  # as when the context is lost
        return None
    (free, total), idle = sizes, blocks.idle_in_private_pools
    allocated = torch.cuda.memory_allocated(gpu) + idle
    return Shortage(gpu, total, free, allocated, torch.cuda.memory_reserved(gpu) - allocated, idle_in_pools=idle)


class Blocks(NamedTuple):
    """What the allocator holds on one card now."""

    sizes: dict[int, int]  # of the blocks in use, by address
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
        idle_in_private_pools=sum(segment["total_size"] - segment["active_size"] for segment in private),
        are_expandable=any(segment["is_expandable"] for segment in segments),
    )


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

    def may_be_held_by(self, tensors: Sequence[Tensor]) -> bool:
        """A tensor on the CPU may have a graph on the GPU."""
        has_a_graph = any(not tensor.is_cuda and tensor.grad_fn is not None for tensor in tensors)
        return has_a_graph or not self.sizes.keys().isdisjoint(_addresses(tensors))

    def claim(self, tensors: Iterable[Tensor]) -> int:
        """The bytes that nothing has claimed before."""
        return sum(self.sizes.pop(address, 0) for address in _addresses(tensors))


def _addresses(tensors: Iterable[Tensor]) -> Iterator[int]:
    return (address_of(part) for tensor in tensors for part in plain_parts(tensor) if part.is_cuda)
