"""Why the GPU ran out of memory. None of this runs, or is even imported, until it has.

`shortage` reads torch's figures. `census` gives each allocated block to what holds it, with the help of `reach`,
`graphs` and `garbage`. `table` shows the result, and `note` chooses among the causes in `waste`, `needs`,
`evaluation` and `demand`.
"""

from __future__ import annotations

import re

from ...explain import notes
from ...explain.text import first_line
from ...runtime.installed import BUILD
from ..samples import Samples

_MAY_LACK_MEMORY = re.compile(r"(CUDA|HIP)( error:)? out of memory|_STATUS_(NOT_INITIALIZED|ALLOC_FAILED)")


def explain_error(samples: Samples, error: BaseException) -> str | None:
    # torch.load may quote the failure in an error of its own, which it raises from None.
    quoted = [link for link in notes.chain_of(error) if _may_lack_memory(link) and first_line(link) in str(error)]
    failure = next(filter(_may_lack_memory, [*notes.causes_of(error), *quoted]), None)
    if failure is None or BUILD.release < (2, 4):
        return None
    from . import note

    return None if notes.has_said(error, note.HEADLINE) else note.about(failure, error, samples)


def _may_lack_memory(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError):
        return False
    return bool(_MAY_LACK_MEMORY.search(str(error))) and "in DataLoader worker process" not in str(error)
