"""Telling a broken solver from every other failure, so that a rerun on the CPU hides nothing."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..checks.postmortem import postmortem
from ..errors import GuardError
from ..messages.invocation import Invocation
from ..messages.text import first_line
from ..runtime import device
from ..runtime.tensors import map_tensors, tensors_in
from ..state.internal_errors import is_interruption

_failed: dict[str, str] = {}  # configuration -> the error that it met


class SolverFailed(Exception):
    """The GPU's routine failed on a valid input, and the device still works. Holds the original error's text."""


def run_solver(
    invocation: Callable[[], Invocation], op_path: str, args: Any, kwargs: dict[str, Any], attempt: Callable[[], Any]
) -> Any:
    if device.is_capturing():  # no rerun could be captured
        return attempt()
    gpu = args[0].device
    earlier = device.take_pending_error(gpu)
    if earlier is not None:
        raise postmortem.earlier_error(invocation().op_name(), earlier, gpu) from earlier
    if _failed and (known := _failed.get(_configuration(op_path, args, kwargs))):
        raise SolverFailed(known)

    failure = None
    try:
        result = attempt()
    except GuardError:
        raise
    except RuntimeError as error:
        # After a launch that MAGMA did not check, torch may call a fine matrix singular.
        if is_interruption(error):
            raise
        failure = error if device.is_kernel_failure(error) else device.take_pending_error(gpu)
        if failure is None:
            raise
    failure = failure or device.take_pending_error(gpu)
    if failure is None:
        return result

    if device.is_dead(gpu):
        raise postmortem.earlier_error(invocation().op_name(), failure, gpu) from failure
    if not _all_finite(args):  # cuSOLVER reports NaN in its input as a failure of its own
        raise failure
    _failed[_configuration(op_path, args, kwargs)] = first_line(failure)
    raise SolverFailed(first_line(failure))


def _configuration(op_path: str, args: Any, kwargs: dict[str, Any]) -> str:
    def metadata(tensor: torch.Tensor) -> tuple[object, ...]:
        return tensor.shape, tensor.dtype, tensor.device

    return repr((op_path, map_tensors(metadata, [*args, *map(list, kwargs.items())])))


def _all_finite(args: Any) -> bool:
    with device.waits_allowed():
        return all(bool(torch.isfinite(tensor.detach().cpu()).all()) for tensor in tensors_in(args))


def forget_failures() -> None:
    _failed.clear()
