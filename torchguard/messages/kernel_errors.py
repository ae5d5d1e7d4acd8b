"""What a CUDA error means, and what to do next."""

from __future__ import annotations

import re

from ..errors import GuardError, KernelError
from ..runtime.device import is_kernel_failure
from ..runtime.stack import Site
from ..state.internal_errors import attempt
from . import notes
from .finding import Finding
from .text import compose, first_line, whereabouts

_LAUNCH_LIMITS = (
    "A block may have 1,024 threads in all, and at most (1024, 1024, 64) along (x, y, z). "
    "A grid may have at most (2147483647, 65535, 65535) blocks. No size may be 0."
)
_REFUSED_LAUNCH = r"invalid (configuration )?argument"  # CUDA 13 dropped the middle word
_MEANINGS = (
    (_REFUSED_LAUNCH, "CUDA refused a call, usually a kernel launch whose grid or block is too large or empty."),
    ("device-side assert", "A kernel met a value that it cannot take, usually an index or label out of range."),
    ("illegal memory access|misaligned address", "A kernel read or wrote outside its tensors."),
    ("too many resources", "A launch asked for more registers or shared memory than a block has. Use fewer threads."),
    ("no kernel image|invalid device function", "The binary has no code for this GPU. Run `torchguard doctor`."),
    ("launch timed out", "A kernel ran longer than the display driver's watchdog allows."),
    (
        "cublas|cusolver|cudnn|magma",
        "A GPU library failed, often because of an earlier kernel's fault or an installation that does not suit "
        "the card. Run `torchguard doctor`.",
    ),
)
_HOW_TO_LOCATE = "To find the launch, rerun with `torchguard run --locate`, or inside torchguard.guard(locate=True)."
LAUNCHED = "launched a kernel that failed"


def _meaning(error: BaseException) -> str:
    text = first_line(error)
    fitting = (meaning for pattern, meaning in _MEANINGS if re.search(pattern, text, re.IGNORECASE))
    return next(fitting, "A kernel or a call to the GPU runtime failed.")


def _outlook(dead: bool) -> str:
    if dead:
        return "The GPU context is lost: this process cannot use the GPU again and must be restarted."
    return "The GPU still works and the process can go on, but that kernel's output was never written."


def earlier_error(op: str, error: BaseException, dead: bool) -> KernelError:
    """For an error that the guard met before or during `op`, and that `op` may not have caused."""
    return KernelError(
        compose(
            f"{op}: the GPU reported an error, most likely from earlier code: {first_line(error)}",
            _meaning(error),
            attempt(whereabouts),
            _outlook(dead),
            _HOW_TO_LOCATE,
        )
    )


def located_error(function: str, sites: list[Site], error: BaseException, dead: bool) -> KernelError:
    return KernelError(
        compose(
            f"{function} {LAUNCHED}: {first_line(error)}",
            _meaning(error),
            _LAUNCH_LIMITS if re.search(_REFUSED_LAUNCH, first_line(error)) else None,
            attempt(lambda: whereabouts(sites)),
            _outlook(dead),
        )
    )


def is_raw(error: BaseException) -> bool:
    return is_kernel_failure(error) and not isinstance(error, GuardError)


def general_advice(error: BaseException) -> str | None:
    """For a raw CUDA error that nothing else has explained."""
    if not is_raw(error) or notes.own_notes(error) or notes.PREFIX in str(error):
        return None
    return compose(_meaning(error), "The line shown may be innocent: CUDA reports errors late.", _HOW_TO_LOCATE)


def bad_record(finding: Finding, dead: bool) -> str:
    """For bad data that was recorded, and handed to the kernel without a sync."""
    from .invalid_input import message  # with all the hints, which a correct program need not load

    if dead:
        outcome = f"Nothing waited for this check, so that value failed an assert on the GPU. {_outlook(dead)}"
    else:
        outcome = "The kernel ran with that value and did not notice, so what was computed since then is wrong."
    return compose(message(finding), outcome)


def all_records_valid(error: BaseException) -> str:
    return compose(
        f"the GPU failed, but the values that torchguard recorded were all valid: {first_line(error)}",
        _meaning(error),
        _outlook(dead=True),
        _HOW_TO_LOCATE,
    )
