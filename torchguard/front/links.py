"""All that the front's C++ looks up in the package, which is why some of the imports seem unused."""
# ruff: noqa: F401

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence, TypeVar

from ..checks import handlers
from ..checks.postmortem import postmortem
from ..checks.recorder import recorder
from ..checks.records import SMALL, Packing, Record
from ..checks.ring import STAMP, Slot
from ..messages import invocation
from ..messages.finding import Requirement
from ..runtime import calls, device, internals, stack
from ..runtime.call_sites import MOST_FRAMES_TO_A_MODULE, CallSite
from ..runtime.device import captures
from ..runtime.internals.modules import CALL_CODE
from ..runtime.stack import LIBRARY, OWN, USER, roles
from ..state import policy
from ..state.policy import blocks

T = TypeVar("T")


def callback(function: Callable[..., T]) -> Callable[..., T]:
    """C++ may call it in the middle of a compiled function."""
    return internals.dynamo.never_compiled(lambda *args: function(*args))


def _answer_for(gpu: int, first_words: Sequence[int], error: Exception) -> None:
    handlers.answer_for([slot for slot in recorder.rings[gpu].slots() if slot.first in first_words], error)


def _site_text(file: str, line: int | None) -> str:
    return str(stack.Site(file, line or 0))


# Only Python records a capture, or keeps torch from reporting a sync. These are all written in C, and so are quick.
UNUSUAL_ON_A_GPU: tuple[Callable[[], Any], ...] = (
    captures.underway.__len__,
    internals.cuda.stream_is_capturing,
    internals.cuda.sync_debug_mode,
    functools.partial(getattr, device.SyncDebugMute, "users"),
)
UNKNOWN_SITE = str(stack.UNKNOWN_SITE)

rings = recorder.rings

answer_for = callback(_answer_for)
current_policy = callback(calls.current_policy)
is_called_by_the_engine = callback(stack.is_called_by_the_engine)
shape_as_passed = callback(functools.partial(invocation.shape_as_passed, may_search_the_caller=False))
site_text = functools.lru_cache(maxsize=4096)(callback(_site_text))
