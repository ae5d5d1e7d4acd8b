"""What a program's values are at one moment, in a form that holds none of its tensors."""

import ctypes
import dataclasses
import weakref

import numpy
import torch
from torch.multiprocessing.reductions import StorageWeakRef

_COMPARED_AS_THEY_ARE = (type(None), bool, int, str, bytes, torch.dtype, torch.device)


@dataclasses.dataclass
class TensorSnapshot:
    metadata: dict
    weak_references: int
    attributes: set
    values: list  # a copy on the CPU of each dense part


def leaves(value, path):
    """Yield the path and value of each tensor and plain value in a container, a module or an optimizer."""
    if isinstance(value, torch.Tensor):
        yield path, value
        if value.is_leaf and value.grad is not None:
            yield f"{path}.grad", value.grad
    elif isinstance(value, torch.nn.Module):
        for name, tensor in (*value.named_parameters(), *value.named_buffers()):
            yield from leaves(tensor, f"{path}.{name}")
    elif isinstance(value, torch.optim.Optimizer):
        yield from leaves(list(value.state.values()), f"{path}.state")
    elif isinstance(value, (dict, list, tuple)):
        yield f"type of {path}", type(value).__name__
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, (numpy.ndarray, numpy.generic)):
        yield path, (value.dtype, value.shape, value.tobytes())
    elif isinstance(value, (float, complex)):
        yield path, repr(value)  # so that NaN equals NaN
    elif isinstance(value, _COMPARED_AS_THEY_ARE):
        yield path, value
    else:
        raise TypeError(f"{path} is a {type(value).__name__}, which cannot be compared")


def dense_parts(tensor):
    """The ordinary tensors that hold its values."""
    if tensor.device.type == "meta" or type(tensor).__name__ == "FakeTensor":
        return []
    if getattr(tensor, "is_nested", False):
        return list(tensor.detach().unbind())
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for item in inner if isinstance(item, torch.Tensor) for part in dense_parts(item)]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if str(tensor.layout) in ("torch.sparse_csr", "torch.sparse_bsr"):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if str(tensor.layout) in ("torch.sparse_csc", "torch.sparse_bsc"):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    return [tensor.int_repr() if tensor.is_quantized else tensor]


def storage_references(tensor):
    """Weak in C++: a weak reference to the tensor itself would break `swap_tensors`, and miss its views."""
    storages = [getattr(part, "untyped_storage", part.storage)() for part in dense_parts(tensor)]
    return [StorageWeakRef(storage) for storage in storages]


def snapshot(tensor, with_values=True):
    weak_references = weakref.getweakrefcount(tensor)
    metadata = {
        "type": type(tensor).__name__,
        "dtype": tensor.dtype,
        "device": tensor.device,
        "layout": tensor.layout,
        "requires_grad": tensor.requires_grad,
        "is_leaf": tensor.is_leaf,
    }
    parts = dense_parts(tensor)
    metadata["shape"] = [tuple(part.shape) for part in parts or [tensor]]
    metadata["strides"] = [part.stride() for part in parts or [tensor]]
    return TensorSnapshot(metadata, weak_references, set(vars(tensor)), [_copy(part) for part in parts if with_values])


def _copy(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def bits(copy):
    return ctypes.string_at(copy.data_ptr(), copy.numel() * copy.element_size())
