"""The numbers in a sample or a batch of any class. This runs the program's code, so it is for after a failure."""

from __future__ import annotations

import collections
import copy
import itertools
from types import ModuleType
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from ..introspect.objects import Attribute, Found, Path, Walk, attributes_of, items_of
from ..runtime import internals
from ..state.internal_errors import unless_it_fails
from .batches import NAME_KEYS, Field, can_be_read
from .indices import is_an_array

_MOST_VISITS = 100_000
_DEEPEST = 8


class Part(NamedTuple):
    path: Path
    original: Any  # a tensor, an array, a number, or a list of numbers
    values: Tensor


def parts_of(whole: Any) -> Iterator[Part]:
    for found in Walk([Found((), whole)], _has_parts, _MOST_VISITS, _MOST_VISITS, with_plain_values=True):
        if found.is_named and (values := _as_tensor(found.value)) is not None:
            yield Part(found.path, found.value, values)


def _has_parts(found: Found) -> bool:
    value = found.value
    if type(value) in (list, tuple):
        kinds = set(map(type, value))
        return found.depth < _DEEPEST and kinds != {str} and not (type(value) is list and kinds <= {int, float})
    is_code = (callable(value) and items_of(value) is None) or isinstance(value, ModuleType)
    return found.depth < _DEEPEST and found.is_named and not (is_code or is_an_array(value))


def fields_of(batch: Any) -> list[Field]:
    """In plain tensors of their own, which can be sent from a worker."""
    copies = (
        (path, torch.empty(values.shape, dtype=values.dtype).copy_(values)) for path, _, values in parts_of(batch)
    )
    return [Field(path, values.shape, values.dtype, values) for path, values in copies]


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        own = internals.tensors.local_part(value)
        if own.dtype.is_complex or not can_be_read(own):
            return None
        return own.detach() if own.requires_grad else own
    if type(value) is dict:
        return None
    if type(value).__module__.startswith("numpy") and hasattr(value, "dtype"):
        if value.dtype.kind not in "iufb":
            return None
        return torch.as_tensor(value.astype("float64" if value.dtype.kind == "f" else "int64"))
    kinds = set(map(type, value)) if type(value) is list else {type(value)}  # a tuple is a record of several fields
    if not kinds or not kinds <= {int, float}:
        return None
    tensor = unless_it_fails(lambda: torch.tensor(value, dtype=torch.float64 if float in kinds else torch.int64))
    return None if isinstance(tensor, Exception) else tensor  # an int may have more than 64 bits


def copy_of(value: Any, depth: int = 0) -> Any:
    """For a collate function, which may change what it is given. Other objects than these are shared."""
    if isinstance(value, Tensor):
        return value.clone()
    if depth < _DEEPEST and isinstance(value, (dict, collections.UserDict, list, tuple)):
        return _with(value, {key: copy_of(item, depth + 1) for key, item in items_of(value) or ()})
    return value.copy() if type(value).__name__ == "ndarray" else value


def replaced(whole: Any, path: Path, new: Any) -> Any:
    """A copy that has `new` at that path."""
    if not path:
        return new
    key = path[0]
    inner = getattr(whole, key) if isinstance(key, Attribute) else whole[key]
    return _with(whole, {key: replaced(inner, path[1:], new)})


def _with(container: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        items = [changes.get(at, item) for at, item in enumerate(container)]
        return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)
    changed = copy.copy(container)
    for key, item in changes.items():
        if isinstance(key, Attribute):
            vars(changed)[str(key)] = item
        else:
            changed[key] = item
    return changed


def overwritten(part: Part, where: Tensor, number: float) -> Any:
    """A copy of the part's original, of the same type."""
    original = part.original
    if isinstance(original, Tensor):
        return original.clone().masked_fill_(where.to(original.device), number)
    if type(original).__name__ in ("ndarray", "memmap"):
        array = original.copy()
        array[where.numpy()] = number
        return array
    if isinstance(original, list):
        return [type(old)(number) if is_hit else old for old, is_hit in zip(original, where.tolist())]
    return type(original)(number)


def own_name(sample: Any) -> tuple[str, Any] | None:
    """The key and the value by which a sample, or a part at its top such as a detector's target, names itself."""
    for holder in (sample, *(sample[:4] if isinstance(sample, (list, tuple)) else ())):
        items = (
            {}
            if isinstance(holder, Tensor)
            else dict(itertools.islice(items_of(holder) or attributes_of(holder).items(), 100))
        )
        for key in (key for key in NAME_KEYS if items.get(key) is not None):
            number = _as_tensor(items[key])
            return key, number.item() if number is not None and number.numel() == 1 else str(items[key])
    return None
