"""The one path of a check: conditions, then a record or a sync, then a finding."""

from __future__ import annotations

import functools
from typing import Sequence

import torch

from ..errors import GuardError
from ..runtime import call_sites, device, internals, stack
from ..runtime.device import captures
from ..runtime.installed import BUILD, HAS_DISPATCHER_HOOKS
from ..runtime.releases import Backend
from ..runtime.tensors import compact, tensors_in
from ..state import internal_errors
from ..state.policy import Policy
from .conditions import Condition
from .guarded_call import Check, GuardedCall
from .postmortem import postmortem
from .recorder import SilentlyPassed, recorder
from .records import SMALL
from .ring import Slot

NO_ROOM = "calls during a CUDA graph capture, because the memory for their records is full or was not made before it"
OLD_CAPTURE = "calls captured in a CUDA graph before torch 2.4, and their replays"
ROCM_CAPTURE = "calls captured in a graph on ROCm, where a kernel may not assert"

# On ROCm, torch defines a kernel's assert as nothing, or in recent releases as an abort of the whole process.
CAN_ASSERT = BUILD.backend is not Backend.ROCM
_CPU = torch.device("cpu")
_LARGEST_TABLE = 2**31  # rows; times the other sizes of the values, it has to fit in 64 bits
_site_text = functools.lru_cache(maxsize=4096)(str)


def enforce(policy: Policy, calls: Sequence[GuardedCall], cpu_error: Exception | None = None) -> list[Slot]:
    """Raise InvalidInputError for the first violated condition, or return the records that nothing waited for.

    The caller has paused the guard. However many the requests, this waits at most once if all is well.
    """
    slots: list[Slot] = []
    to_read: list[Check] = []
    try:
        for call in calls:
            for condition in call.rule.definition(*call.args, **call.kwargs):
                if not condition.values.numel():
                    continue
                check = Check(call, condition)
                if _is_read_now(policy, check):
                    to_read.append(check)
                elif slot := _record(policy, check):
                    slots.append(slot)
        found = _read(policy, to_read) if to_read else None
        if found and (gpu := _gpu_that_may_be_writing(found)) is not None:
            with device.waits_allowed():
                torch.cuda.current_stream(gpu).synchronize()
            found = suspects(found)
    except Exception as error:
        could_not_check(policy, calls[0], error)
        return slots
    if found:
        from .refusing import refuse_the_first

        refuse_the_first(policy, found, cpu_error, slots)
    return slots


def _is_read_now(policy: Policy, check: Check) -> bool:
    if not check.condition.values.is_cuda:
        return True
    if captures.underway or internals.cuda.stream_is_capturing():
        return False
    if policy.wait or not CAN_ASSERT:
        return True
    gets_our_assert = check.call.traced or check.call.rule.is_explicit
    return not (check.kernel_asserts or gets_our_assert)


def _record(policy: Policy, check: Check) -> Slot | None:
    if not HAS_DISPATCHER_HOOKS:
        policy.tell_unchecked(OLD_CAPTURE)
        return None
    if not CAN_ASSERT:
        policy.tell_unchecked(ROCM_CAPTURE)
    postmortem.arm()
    traced = check.call.traced
    slot = recorder.record(check, call_sites.capture(traced), is_captured=internals.cuda.stream_is_capturing())
    if slot is None:
        policy.tell_unchecked(NO_ROOM)
    # Inductor's kernels count negative indices from the end, and check nothing but indices.
    if not check.kernel_asserts or (traced and check.condition.low >= 0):
        _assert_on_device(check.condition)
    return slot


def _read(policy: Policy, checks: list[Check]) -> list[Check]:
    for call, condition in checks:
        if condition.values.is_cuda or condition.values.device != _CPU:
            traced_sites = call.traced.sites() if call.traced else ()
            policy.count_wait(call.rule.name, _site_text(traced_sites[0] if traced_sites else stack.site()))
            if device.waits_are_reported():
                with device.waits_allowed():
                    return suspects(checks)
            break
    return suspects(checks)


def _gpu_that_may_be_writing(checks: list[Check]) -> torch.device | None:
    """An index may still be on its way into pinned memory. torch uploads it on the same stream, once it is there."""
    for call, condition in checks:
        gpu = next((tensor.device for tensor in tensors_in(call.args) if tensor.is_cuda), None)
        if gpu is not None and not device.is_capturing() and condition.culprit.is_pinned():
            return gpu
    return None


def _assert_on_device(condition: Condition) -> None:
    """For a kernel with no assert of its own, where nothing can wait."""
    values, is_plain_range = compact(condition.values), condition.marked is None and condition.low == 0
    if is_plain_range and values.dtype == torch.int64 and 0 <= condition.high < _LARGEST_TABLE and values.dim():
        # gather asserts just this, in one launch.
        table = values.new_empty((), dtype=torch.bool).expand(int(condition.high) + 1, *values.shape[1:])
        table.gather(0, condition.without_ignored(values))
    else:
        internals.cuda.assert_on_device(
            ~(condition.is_bad(values) if condition.marked is None else condition.marked).any()
        )


def could_not_check(policy: Policy, call: GuardedCall, error: Exception) -> None:
    if isinstance(error, SilentlyPassed):
        raise postmortem.silent_pass(error.finding) from None
    if isinstance(error, GuardError) or internal_errors.is_interruption(error):
        raise error
    if device.is_kernel_failure(error):
        op = call.invocation().op_name(call_sites.capture_whole(call.traced))
        raise postmortem.earlier_error(op, error) from error
    lacks_a_kernel = isinstance(error, NotImplementedError) or "not implemented for" in str(error)
    if lacks_a_kernel or device.is_out_of_memory(error) or device.is_broken_capture(error):
        # The call itself may be fine, and otherwise torch will say so.
        policy.count_unchecked(f"{call.rule.name} calls whose check could not run ({type(error).__name__})")
    else:
        internal_errors.absorb(error, f"checking {call.rule.name}")


_FEW = 128  # up to here, Python's min and max beat a reduction and two calls of item()
_HAS_AMINMAX = hasattr(torch, "aminmax")


def suspects(checks: list[Check]) -> list[Check]:
    """Those that may be violated, for one sync however many there are. A full count has the last word."""
    excerpts = [_excerpt(check.condition) for check in checks]
    on_gpu = [at for at, excerpt in enumerate(excerpts) if excerpt.is_cuda]
    if len(on_gpu) > 1 and HAS_DISPATCHER_HOOKS:
        for at, copy in zip(on_gpu, recorder.fetch([excerpts[at] for at in on_gpu])):
            excerpts[at] = copy
    return [check for check, excerpt in zip(checks, excerpts) if not _holds(check.condition, excerpt)]


def _excerpt(condition: Condition) -> torch.Tensor:
    """What has to reach the host: a small tensor as it is, and of a large one its extremes."""
    marked = condition.marked
    if marked is not None:
        return marked if marked.numel() <= SMALL else marked.any()
    values = compact(condition.values)
    if values.numel() <= SMALL or values.device == _CPU:
        return values
    if not _HAS_AMINMAX:  # on these releases `min` and `max` may each wait for the device
        return condition.low - condition.is_bad(values).any().long()
    return torch.stack(torch.aminmax(condition.without_ignored(values)))


def _holds(condition: Condition, excerpt: torch.Tensor) -> bool:
    if condition.marked is not None:
        return not excerpt.cpu().any()
    low, high = condition.low, condition.high
    if excerpt.dim() == 1 and excerpt.numel() <= _FEW and not excerpt.is_floating_point():
        distinct = set(excerpt.tolist())
        distinct.discard(condition.ignore)
        return not distinct or (low <= min(distinct) and max(distinct) <= high)
    excerpt = excerpt.cpu()
    return _within(excerpt, low, high) or (
        condition.ignore is not None and _within(condition.without_ignored(excerpt), low, high)
    )


def _within(values: torch.Tensor, low: float, high: float) -> bool:
    least, most = torch.aminmax(values) if _HAS_AMINMAX else (values.min(), values.max())
    return low <= least.item() and most.item() <= high
