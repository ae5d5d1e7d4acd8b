"""Steps of Python inside a CUDA graph. The runtime calls them at each replay, between the graph's copies."""

import ctypes
import itertools
import traceback

import torch

import torchguard

from .controls import current_stream

_runtime = ctypes.CDLL(None)
_steps = {}
_numbers = itertools.count()


def is_capturing(device):
    stream, status = current_stream(device), ctypes.c_int()
    # The default stream never captures, and its handle would mean the current device's.
    return bool(stream) and _runtime.cudaStreamIsCapturing(stream, ctypes.byref(status)) == 0 and status.value != 0


def add_step(device, step):
    """Have each replay of the graph that is being captured call `step(device, stream)`."""
    number = next(_numbers)
    _steps[number] = step
    _runtime.drygpu_capture_step(current_stream(device), number)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
def _run_step(number, device, stream):
    try:
        # A replay passes through no dispatcher, so nothing may see the step's ops.
        with torchguard.paused(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            with torch.inference_mode(), torch.autocast("cpu", enabled=False):
                _steps[number](device, ctypes.c_void_p(stream))
    except BaseException:
        traceback.print_exc()  # it cannot pass through C, so the replay fails with "unknown error"
        return False
    return True


ctypes.c_void_p.in_dll(_runtime, "drygpu_run_step").value = ctypes.cast(_run_step, ctypes.c_void_p).value
