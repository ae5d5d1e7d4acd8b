"""Real values on the stand-in device, from the CPU kernels."""

import collections
import contextlib
import linecache
import os
import threading
import warnings

import torch

from . import cpu_kernels, graphs
from .controls import fail_assert

LARGEST_COMPUTED = 1 << 26  # elements; larger tensors are launched for, but hold no values
CAN_COMPUTE = hasattr(getattr(torch, "library", None), "get_kernel")

# Ops that allocate, move or read memory already work: the runtime really copies bytes.
_NEEDS_NO_VALUES = (
    "empty",
    "resize",
    "_resize",
    "set_",
    "_local_scalar",
    "record_stream",
    "is_",
    "_pin",
    "_efficientzero",
)
_KERNELS_FILE = os.path.join(torch.__path__[0], "drygpu.py")
linecache.cache[_KERNELS_FILE] = (0, None, [], _KERNELS_FILE)  # a kernel has no source to show
_thread = threading.local()
_library = None
_computing = False
uncomputed = collections.Counter()  # ops that compute() launched but could give no values


def compute(on=True):
    """Give small CUDA tensors real values (torch 2.9 or later), or stop doing so.

    Each op still runs PyTorch's CUDA host code, and its result is then filled in by the CPU
    kernel. Where the CPU kernel rejects the values, a failed assert is queued on the op's stream;
    call `heal()` to go on.
    """
    global _library, _computing
    _computing = on
    torch.backends.cuda.enable_flash_sdp(not on)  # fused attention has no CPU kernel to give it values
    torch.backends.cuda.enable_mem_efficient_sdp(not on)
    torch.backends.cuda.enable_cudnn_sdp(False)
    if _library or not on:
        return
    _library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # overriding a kernel warns
        for qualified in torch._C._dispatch_get_all_op_names():
            space, _, name = qualified.partition("::")
            if space != "aten" or name.startswith(_NEEDS_NO_VALUES):
                continue
            if name != "copy_" and not torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
                continue
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view:
                _library.impl(name, _with_values(op, torch.library.get_kernel(op, "CUDA")), "CUDA", with_keyset=True)


@contextlib.contextmanager
def solver_checks():
    """Where `compute` is not available, give values to the two ops with which torch reads a solver's status."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in ("any", "nonzero"):
            library.impl(name, lambda tensor, name=name: getattr(tensor.cpu(), name)().to(tensor.device), "CUDA")
    try:
        yield
    finally:
        library._destroy()


def _on_host(value):
    """The same memory, seen as a CPU tensor."""
    if isinstance(value, (list, tuple)):
        return [_on_host(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(
        alias, value.storage_offset(), value.shape, value.stride()
    )


def _tensors(value):
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _copied(value):
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value


def _as_tensor(value, args):
    """Undo the dispatcher's unwrapping of the 1 in `x + 1`."""
    if isinstance(value, (int, float, complex)):
        return torch.tensor(value, dtype=torch.result_type(_tensors(args)[0], value), device="cpu")
    return value


def _small(value):
    return all(tensor.numel() <= LARGEST_COMPUTED for tensor in _tensors(value))


def _as_launched(value):
    """What a graph keeps of an argument: the address of device or pinned memory, and the value of anything else."""
    if isinstance(value, (list, tuple)):
        return [_as_launched(item) for item in value]
    if isinstance(value, torch.Tensor) and not value.is_cuda and not value.is_pinned():
        return value.clone()
    return _on_host(value)


def _device_of(arguments):
    """The index of the device that an op runs on."""
    for tensor in _tensors(list(arguments.values())):
        if tensor.is_cuda:
            return tensor.get_device()
    index = getattr(arguments.get("device"), "index", None)
    return torch.cuda.current_device() if index is None else index


class _Computation:
    """The values of one call. It holds only aliases of device memory, so a graph keeps no tensor alive."""

    def __init__(self, op, arguments, written, is_outermost):
        self.op, self.arguments, self.written, self.is_outermost = op, arguments, written, is_outermost
        self.inputs, self.outputs = None, []

    def take_inputs(self, *_):
        """Before the CUDA host code can change them."""
        self.inputs = {**self.arguments, **{name: _copied(self.arguments[name]) for name in self.written}}

    def fill_outputs(self, device, stream=None):
        """Return the CPU kernel's result, or None if it has none."""
        inputs, self.inputs = self.inputs, None
        try:
            if not _small(self.outputs):
                raise cpu_kernels.NoCpuKernel
            result = cpu_kernels.run(self.op, inputs)
        except cpu_kernels.NoCpuKernel:
            uncomputed[self.op.name()] += 1
            return None
        except cpu_kernels.FailedAssert:
            if self.is_outermost:  # inner ops may be handed scratch tensors that hold no values
                fail_assert(device, stream)
            return None
        for output, value in zip(self.outputs, _tensors([*(inputs[name] for name in self.written), result])):
            if output.shape == value.shape:
                output.copy_(value)
        return result


def _with_values(op, real):
    names = [argument.name for argument in op._schema.arguments]
    writable = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    takes_tensor = [str(argument.type) == "Tensor" for argument in op._schema.arguments]
    sized_by_values = torch.Tag.dynamic_output_shape in op.tags and op._opname != "index" and not writable
    is_copy = op is torch.ops.aten.copy_.default

    def kernel(keyset, *args, **kwargs):
        args = [_as_tensor(value, args) if wanted else value for value, wanted in zip(args, takes_tensor)]
        if not _computing or (is_copy and not args[0].is_cuda):  # the runtime performs a download, and delays it
            return real.call_boxed(keyset, *args, **kwargs)
        if not _small([*args, *kwargs.values()]):
            uncomputed[op.name()] += 1
            return real.call_boxed(keyset, *args, **kwargs)

        given = {**dict(zip(names, args)), **kwargs}
        device, depth = _device_of(given), getattr(_thread, "depth", 0)
        is_captured = graphs.is_capturing(device)
        on_host = {name: (_as_launched if is_captured else _on_host)(value) for name, value in given.items()}
        if sized_by_values and kwargs.get("output_size") is None:
            # Its CUDA code would read a count that no kernel wrote. The upload waits, as that read does.
            result = cpu_kernels.call_cpu_kernel(op, on_host)
            return torch.utils._pytree.tree_map(lambda tensor: tensor.cuda(device), result)

        written = [name for name in writable if name in given]
        computation = _Computation(op, on_host, written, is_outermost=not depth)
        if is_captured:
            graphs.add_step(device, computation.take_inputs)
        else:
            computation.take_inputs()
        _thread.depth = depth + 1
        try:
            result = real.call_boxed(keyset, *args, **kwargs)
        finally:
            _thread.depth = depth
        computation.outputs = _on_host(_tensors([*(given[name] for name in written), result]))
        if is_captured:
            graphs.add_step(device, computation.fill_outputs)
            return result
        expected = computation.fill_outputs(device)
        return expected if isinstance(result, bool) and expected is not None else result  # a bool, as from `equal`

    # The kernel is part of the device, not of the program, so its frame says that it is torch's.
    kernel.__code__ = kernel.__code__.replace(co_filename=_KERNELS_FILE)
    return kernel
