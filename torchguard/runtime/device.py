"""Questions to the GPU: a pending error, a dead context, graph capture, free memory, and reading values."""

from __future__ import annotations

import contextlib
import re
import threading
import weakref
from typing import Any, Callable, Iterator

import torch

from ..state.internal_errors import absorb, is_interruption, unless_it_fails
from . import internals
from .patching import Patches

CURRENT = torch.device("cuda")
_DEVICE_ERROR = (
    r"(?i)(CUDA|HIP|cusolver|cuFFT|cuDNN)( driver| Frontend)? error|cu(da|blas) runtime error"
    r"|Triton Error \[(CUDA|HIP)\]|(CU|HIP)(BLAS|SOLVER|SPARSE)_STATUS_|^MAGMA|failed to synchronize"
    r"|: cudaError[A-Z]\w+: "
)
_OUT_OF_MEMORY = r"out of memory|ALLOC(ATION)?_FAILED|cudaErrorMemoryAllocation|NVML_SUCCESS == r INTERNAL ASSERT"


def is_out_of_memory(error: BaseException) -> bool:
    return re.search(_OUT_OF_MEMORY, str(error)) is not None


def _is_a_device_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and re.search(_DEVICE_ERROR, str(error).partition("\n")[0]) is not None


def is_broken_capture(error: BaseException) -> bool:
    """Whether something was done that a CUDA graph cannot capture. That harms only the graph."""
    return _is_a_device_error(error) and "captur" in str(error).partition("\n")[0]


def is_kernel_failure(error: BaseException) -> bool:
    """Whether the GPU runtime or one of its libraries raised this, for a reason other than memory or a capture."""
    if not _is_a_device_error(error):
        return False
    return not (is_out_of_memory(error) or is_broken_capture(error) or is_interruption(error))


def absorb_unless_a_kernel_failed(error: Exception, task: str) -> None:
    """For our own ops. A kernel's failure is the program's, and a lack of memory is nobody's fault."""
    if is_kernel_failure(error):
        raise error
    if not is_out_of_memory(error):
        absorb(error, task)


def take_pending_error(device: torch.device = CURRENT, *, wait: bool = False) -> RuntimeError | None:
    """Return and clear the error that earlier work left behind. The caller must never drop it.

    Synchronizing does not report a refused launch; only the next checked launch does. `wait` adds the
    errors of kernels that are still running.
    """
    try:
        with internals.modes.unobserved():
            torch.empty(1, device=device).fill_(1)
        if wait:
            with waits_allowed():
                torch.cuda.synchronize(device)
    except RuntimeError as error:
        if is_kernel_failure(error):
            return error
        if is_interruption(error) or not (is_out_of_memory(error) or is_broken_capture(error)):
            raise
    return None


def is_dead(device: torch.device = CURRENT) -> bool:
    """After a failure: whether the context is known to be lost. A passing error is cleared by the first probe."""
    return not is_capturing() and all(take_pending_error(device, wait=True) is not None for _ in range(2))


def is_capturing() -> bool:
    """Whether any stream is. A sync for the device, even from another thread, would then break that capture."""
    if not torch.cuda.is_initialized():
        return False
    return bool(captures.underway) or unless_it_fails(internals.cuda.stream_is_capturing) is True  # a lost one fails


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate, counting torch's cache. It does not wait for the device."""
    held = unless_it_fails(lambda: (torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)))
    if isinstance(held, Exception):  # a pluggable allocator keeps no statistics, so only the driver knows
        return torch.cuda.mem_get_info(device)[0]
    allocated, reserved = held
    if not hasattr(torch.cuda, "mem_get_info"):
        return int(torch.cuda.get_device_properties(device).total_memory - allocated)
    free, total = torch.cuda.mem_get_info(device)
    free += reserved - allocated
    if hasattr(torch.cuda, "get_per_process_memory_fraction"):
        free = min(free, int(total * torch.cuda.get_per_process_memory_fraction(device)) - allocated)
    return max(free, 0)


class SyncDebugMute:
    """torch's sync debug mode is process-wide, so the last thread to finish restores it."""

    lock = threading.RLock()
    users = 0
    mode = 0


def waits_are_reported() -> bool:
    return bool(SyncDebugMute.users or internals.cuda.sync_debug_mode())


@contextlib.contextmanager
def waits_allowed() -> Iterator[None]:
    """Keep `torch.cuda.set_sync_debug_mode` from reporting the guard's own waits."""
    mute = SyncDebugMute
    if not waits_are_reported():
        yield
        return
    with mute.lock:
        mute.mode = torch.cuda.get_sync_debug_mode() or mute.mode
        mute.users += 1
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        with mute.lock:
            mute.users -= 1
            if not mute.users:
                torch.cuda.set_sync_debug_mode(mute.mode)


class Captures:
    """The CUDA graphs that any thread has begun to capture in Python. Meanwhile nothing may sync, or pin memory."""

    def __init__(self) -> None:
        self.underway: set[weakref.ref[Any]] = set()  # the graphs; one that is freed unfinished leaves by itself
        self._before_capture: Callable[[], None] = lambda: None
        self._patches = Patches()
        self._lock = threading.Lock()

    def watch(self, before_capture: Callable[[], None]) -> None:
        if self._patches:  # every block comes here, and a forked child must not inherit the lock held
            return
        with self._lock:
            if not self._patches and hasattr(torch.cuda, "CUDAGraph"):
                self._before_capture = before_capture
                self._patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin)
                self._patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._end)

    def unwatch(self) -> None:
        with self._lock:
            self._patches.undo()
            self.underway.clear()

    def _begin(self, begin: Callable[..., Any], graph: Any, args: Any, kwargs: Any) -> Any:
        if weakref.ref(graph) in self.underway:
            return begin(*args, **kwargs)  # which torch refuses
        if not self.underway:
            self._before_capture()
        try:
            self.underway.add(weakref.ref(graph, self.underway.discard))
            return begin(*args, **kwargs)
        except BaseException:
            self.underway.discard(weakref.ref(graph))
            raise

    def _end(self, end: Callable[..., Any], graph: Any, args: Any, kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            self.underway.discard(weakref.ref(graph))


captures = Captures()
