"""Why the GPU ran out of memory. None of this runs, or is even imported, until it has.

`allocator` reads torch's figures. `attribution` gives each allocated block to what holds it, with the help of `reach`,
`holders` and `graphs`. `table` shows that `breakdown`, and `note` chooses among the causes in `waste`, `needs`
and `demand`.
"""

from __future__ import annotations

import re

from .. import samples
from ..features import Feature
from ..messages import notes
from ..messages.text import first_line
from ..runtime.installed import HAS_DISPATCHER_HOOKS

_MAY_LACK_MEMORY = re.compile(
    r"(CUDA|HIP)\]?:?( driver)?( error:)? out of memory|ALLOC(ATION)?_FAILED|_STATUS_NOT_INITIALIZED|NVML_SUCCESS == r"
)


class OutOfMemory(Feature):
    reads_live_state = True

    def explain_error(self, error: BaseException) -> str | None:
        # torch.load may quote the failure in an error of its own, which it raises from None.
        quoted = [link for link in notes.chain_of(error) if _may_lack_memory(link) and first_line(link) in str(error)]
        failure = next(filter(_may_lack_memory, [*notes.causes_of(error), *quoted]), None)
        if failure is None or not HAS_DISPATCHER_HOOKS:
            return None
        from . import note

        return note.about(failure, error, samples.feature)


def _may_lack_memory(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError):
        return False
    return bool(_MAY_LACK_MEMORY.search(str(error))) and "in DataLoader worker process" not in str(error)


feature = OutOfMemory()
