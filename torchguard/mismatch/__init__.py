"""A note on torch's errors about devices, dtypes and shapes. Only `kinds` is imported until one is raised."""

from __future__ import annotations

from ..features import Feature
from ..messages import notes
from .kinds import kinds_of


class Mismatches(Feature):
    reads_live_state = True

    def explain_error(self, error: BaseException) -> str | None:
        failure = next(filter(kinds_of, notes.causes_of(error)), None)
        if failure is None:
            return None
        from . import note

        return note.about(failure, error)


feature = Mismatches()
