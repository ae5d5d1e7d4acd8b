"""Knowing a tensor again after a failure without holding it, even weakly: a weak reference breaks `swap_tensors`.

A tag is an attribute of the tensor's storage, and goes when the storage does.
"""

from __future__ import annotations

from typing import Any, Iterator

import torch

from .heap import instances_of
from .installed import BUILD
from .tensors import PLAIN_TYPES, is_dense

CAN_TAG = BUILD.release >= (2, 4)  # earlier, each call makes a new Python object for the storage


def tagged_tensors(name: str) -> Iterator[tuple[Any, torch.Tensor]]:
    """Every tensor that Python still knows and whose storage has this tag, after the tag's value. It is slow."""
    for value in instances_of(torch.Tensor) if CAN_TAG else ():
        if type(value) in PLAIN_TYPES and is_dense(value):
            tag = getattr(value.untyped_storage(), name, None)
            if tag is not None:
                yield tag, value
