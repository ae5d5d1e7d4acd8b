"""The one path of a check: conditions, then a record or a wait, then a finding."""

from __future__ import annotations

import functools
import math
from typing import Sequence

import torch

from ..errors import GuardError, KernelError
from ..explain import kernel_errors
from ..runtime import device, internals, origin, stack
from ..runtime.origin import Origin, capture
from ..runtime.tensors import compact
from ..state import faults
from ..state.policy import Policy
from . import postmortem, recorder
from .conditions import Condition
from .reading import suspects
from .recorder import record
from .request import Request
from .ring import Entry

NO_SLOTS = "calls in further CUDA graphs, because the memory for their records is full"
OLD_CAPTURE = "calls captured in a CUDA graph before torch 2.4, and their replays"
_CPU = torch.device("cpu")
_site_text = functools.lru_cache(maxsize=4096)(str)


def enforce(policy: Policy, requests: Sequence[Request], cpu_error: Exception | None = None) -> list[Entry]:
    """Raise InvalidInputError for the first violated condition, or return the records that nothing waited for.

    The caller has paused the guard. However many the requests, this waits at most once if all is well.
    It is one long function because every guarded call runs it, and each further call would show in the cost.
    """
    records: list[Entry] = []
    to_read: list[tuple[Request, Condition]] = []
    try:
        for request in requests:
            rule, op_path, args, kwargs, traced, _ = request
            for condition in rule.definition(*args, **kwargs):
                values = condition.values
                shape, on_gpu = values.shape, values.is_cuda
                if 0 in shape:
                    continue
                capturing = on_gpu and internals.cuda.stream_is_capturing()
                is_silent = rule.keeps_its_wait or not condition.has_assert
                if not capturing and (policy.wait or not on_gpu or (is_silent and not traced)):
                    to_read.append((request, condition))
                    continue
                if not (postmortem.is_armed or postmortem.arm()):
                    policy.tell_unchecked(OLD_CAPTURE)
                    continue
                passed_shape = request.passed_shape(condition) if traced or rule.reshaped else None
                if entry := record(op_path, condition, shape, passed_shape, capture(traced), capturing):
                    records.append(entry)
                else:
                    policy.tell_unchecked(NO_SLOTS)
                # Inductor's kernels count negative indices from the end, and check nothing but indices.
                if is_silent or (traced and condition.low >= 0):
                    _assert_on_device(condition)
        found = _read(policy, to_read) if to_read else None
    except Exception as error:
        _could_not_screen(policy, requests[0], error)
        return records
    if found:
        from .refusing import refuse_the_first

        refuse_the_first(policy, found, cpu_error, records)
    return records


def _read(policy: Policy, to_read: list[tuple[Request, Condition]]) -> list[tuple[Request, Condition]]:
    for (rule, _, _, _, traced, _), condition in to_read:
        if condition.values.is_cuda or condition.values.device != _CPU:
            site = next(iter(Origin((), (), traced=traced).sites()), None) if traced else None
            policy.count_wait(rule.name, _site_text(site or stack.site()))
            if device.waits_are_reported():
                with device.waits_allowed():
                    return suspects(to_read)
            break
    return suspects(to_read)


def _assert_on_device(condition: Condition) -> None:
    """For a kernel with no assert of its own, where nothing can wait."""
    values, is_plain_range = compact(condition.values), condition.marked is None and condition.low == 0
    if is_plain_range and values.dtype == torch.int64 and 0 <= condition.high < math.inf and values.dim():
        # gather asserts just this, in one launch.
        table = values.new_empty((), dtype=torch.bool).expand(int(condition.high) + 1, *values.shape[1:])
        table.gather(0, condition.without_ignored(values))
    else:
        internals.cuda.assert_on_device(
            ~(condition.is_bad(values) if condition.marked is None else condition.marked).any()
        )


def _could_not_screen(policy: Policy, request: Request, error: Exception) -> None:
    if isinstance(error, recorder.SilentlyPassed):
        raise KernelError(kernel_errors.bad_record(error.finding, dead=False)) from None
    if isinstance(error, GuardError) or faults.is_interruption(error):
        raise error
    if device.is_kernel_failure(error):
        op = request.invocation().op_name(origin.capture_whole(request.traced))
        raise postmortem.earlier_error(op, error) from error
    if device.is_out_of_memory(error) or isinstance(error, NotImplementedError) or "not implemented for" in str(error):
        # The call itself may be fine, and otherwise torch will say so.
        policy.count_unchecked(f"{request.rule.name} calls whose check could not run ({type(error).__name__})")
    else:
        faults.absorb(error, f"checking {request.rule.name}")
