"""Explaining a lost context from the records, once, wherever the failure first shows."""

from __future__ import annotations

import atexit
import sys
import threading
import time
from typing import Any, Callable

import torch
import wrapt

from ..errors import KernelError
from ..explain import kernel_errors
from ..runtime import abort, device, internals
from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..state import policy
from ..state.faults import attempt, unless_it_fails
from ..state.log import logger
from . import recorder

_SECONDS_TO_FINISH_AT_EXIT = 5  # polled, because a stuck collective must not keep the process from ending

is_armed = False
_has_explained = False
_lock = threading.RLock()


def explanation(error: BaseException) -> str | None:
    """For a CUDA error. None if nothing was recorded, or the context has survived, so that no assert has failed."""
    with _lock, policy.own_work(), internals.modes.unobserved():
        if not is_armed or not any(device.is_dead(torch.device("cuda", index)) for index in _devices()):
            return None
        if _has_explained:
            return kernel_errors.already_explained(error)
        return _from_records(dead=True) or _given(kernel_errors.all_records_valid(error))


def kernel_error(error: BaseException) -> KernelError | None:
    text = attempt(lambda: explanation(error)) if kernel_errors.is_raw(error) else None
    return KernelError(text) if text else None


def earlier_error(op: str, error: BaseException, gpu: torch.device = device.CURRENT) -> KernelError:
    """For an error that the guard met before or during `op`."""
    return kernel_error(error) or kernel_errors.earlier_error(op, error, device.is_dead(gpu))


def annotate(error: BaseException) -> None:
    """Put the explanation in the note of a raw error, which keeps its type."""
    if kernel_errors.is_raw(error):
        kernel_errors.annotate(error, None if _has_explained else attempt(lambda: explanation(error)))


def _devices() -> set[int]:
    return {*recorder.rings, *recorder.kept}


def _from_records(dead: bool) -> str | None:
    """The oldest bad record is the culprit: a later one may hold what the culprit's kernel left unwritten."""
    for entry in recorder.all_entries():
        if finding := recorder.finding_in(entry):
            return _given(kernel_errors.bad_record(finding, dead))
    return None


def _given(text: str) -> str:
    global _has_explained
    _has_explained = True
    logger.info("%s", text)
    return text


def _say(find: Callable[[], str | None]) -> None:
    with _lock:
        text = None if _has_explained else attempt(find)
    if text:
        print(f"torchguard.KernelError: {text}", file=sys.stderr, flush=True)


def _say_if_raw(error: BaseException | None) -> None:
    """A framework may have wrapped the error in one of its own."""
    seen = set()
    while error is not None and id(error) not in seen and not kernel_errors.is_raw(error):
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    if (raw := error) is not None and kernel_errors.is_raw(raw):
        _say(lambda: explanation(raw))


def _after_excepthook(hook: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> None:
    try:
        hook(*args, **kwargs)
    finally:
        _say_if_raw(args[1] if len(args) == 3 else args[0].exc_value)


def _before_abort() -> None:
    """On the aborting thread, where a CUDA call could hang. A bad record that has arrived is evidence enough."""
    with policy.own_work():
        _say(lambda: _from_records(dead=True))


def _at_exit() -> None:
    def finish() -> None:
        deadline = time.monotonic() + _SECONDS_TO_FINISH_AT_EXIT
        for index in _devices():
            while not torch.cuda.current_stream(index).query() and time.monotonic() < deadline:
                time.sleep(0.001)

    try:
        with policy.own_work():
            failure = unless_it_fails(finish)
            _say(lambda: explanation(failure) if failure else _silent_fault())
    finally:
        abort.stop_listening()


def _silent_fault() -> str | None:
    """With the device alive, only an index that a kernel cut to 32 bits can be bad."""
    finding = recorder.first_narrowed(recorder.all_entries())
    return _given(kernel_errors.bad_record(finding, dead=False)) if finding else None


def arm() -> bool:
    """Called before the first record that nothing waits for. It stays armed, since a CUDA graph goes on recording."""
    global is_armed
    with _lock:
        if is_armed or not HAS_DISPATCHER_HOOKS:
            return is_armed
        is_armed = True
        from ..explain import invalid_input  # noqa: F401  an abort is no time to import

        wrapt.wrap_function_wrapper(sys, "excepthook", _after_excepthook)
        wrapt.wrap_function_wrapper(threading, "excepthook", _after_excepthook)
        atexit.register(_at_exit)
        abort.listen(_before_abort)
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell is not None:
            shell.events.register("post_run_cell", lambda result: _say_if_raw(result and result.error_in_exec))
        return True
