"""Controls for the stand-in device. Import this only in a process that runs on it."""

import contextlib
import ctypes
import types

import torch

from . import unfinished

COUNTERS = ("launches", "blocks", "refused", "stream_waits", "event_waits")
SWITCHES = ("poisoned", "capturing", "keeps_up")
_IS_TORCH_1 = torch.__version__.startswith("1.")


class State(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in COUNTERS + SWITCHES] + [("last_refused", ctypes.c_char * 1024)]


_runtime = ctypes.CDLL(None)
state = State.in_dll(_runtime, "drygpu_state")


def _synchronize():
    if status := _runtime.cudaDeviceSynchronize():
        _runtime.cudaGetErrorString.restype = ctypes.c_char_p
        raise RuntimeError(f"CUDA error: {_runtime.cudaGetErrorString(status).decode()}")


torch._C._set_cudnn_enabled(False)  # closed source, and it cannot start without a driver
if hasattr(torch._C, "_cuda_isDriverSufficient"):  # torch 1.5 asks a statically linked runtime
    torch._C._cuda_isDriverSufficient = lambda: True
    torch._C._cuda_getDeviceCount = lambda: 1
    torch._C._cuda_getDevice = lambda: 0
    torch._C._cuda_synchronize = _synchronize
    torch.cuda.manual_seed_all = lambda seed: None  # that runtime made no generators


def _free_and_total_bytes(device=None):
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _runtime.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value


if _IS_TORCH_1 and hasattr(torch.cuda, "mem_get_info"):  # statically linked too
    torch.cuda.mem_get_info = _free_and_total_bytes
if not _IS_TORCH_1:
    unfinished.watch_captures()


@contextlib.contextmanager
def measure():
    """Yield an object that, on exit, holds what the block added to each counter, and `peak_bytes`."""
    seen = types.SimpleNamespace()
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    before = {name: getattr(state, name) for name in COUNTERS}
    try:
        yield seen
    finally:
        vars(seen).update({name: getattr(state, name) - count for name, count in before.items()})
        seen.peak_bytes = torch.cuda.max_memory_allocated() - held


def catch_up():
    """Let every stream of every device finish. It counts as no wait, and a failed assert arrives without raising."""
    _runtime.drygpu_catch_up()


@contextlib.contextmanager
def lagging(on=True):
    """The device lags unless told not to. If it keeps up, an error surfaces at the next call and not only at a wait."""
    before, state.keeps_up = state.keeps_up, not on
    try:
        yield
    finally:
        state.keeps_up = before


@contextlib.contextmanager
def capturing():
    """Make every stream say that it is capturing, and every wait an error. A real capture forbids more."""
    state.capturing = 1
    try:
        yield
    finally:
        state.capturing = 0
        catch_up()


def current_stream(device):
    """The runtime's handle of torch's current stream. On torch 1.x there is only the default stream."""
    return ctypes.c_void_p(None if _IS_TORCH_1 else torch._C._cuda_getCurrentRawStream(device))


@contextlib.contextmanager
def occupied(size):
    """Take that many bytes of the current device behind torch's back, as another process would."""
    pointer = ctypes.c_void_p()
    assert _runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0
    try:
        yield
    finally:
        _runtime.cudaFree(pointer)


def fail_assert(device=None, stream=None):
    """Queue a failed assert, by default on the current stream of the current device."""
    device = torch.cuda.current_device() if device is None else device
    _runtime.drygpu_fail_assert(device, current_stream(device) if stream is None else stream)


def heal():
    """Forget failed asserts, pending errors and unfinished captures, which no real device can."""
    _runtime.drygpu_heal()
    unfinished.end_captures()


class Dim3(ctypes.Structure):
    _fields_ = [(axis, ctypes.c_uint) for axis in "xyz"]


launch = _runtime.drygpu_launch  # (kernel, grid, block), unchecked


def launch_bad_kernel():
    """Do what a faulty extension does: launch block (1, 1, 89) and never check the result."""
    launch(None, Dim3(8, 8, 1), Dim3(1, 1, 89))
