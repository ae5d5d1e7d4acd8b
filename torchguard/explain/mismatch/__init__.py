"""The tensors behind torch's errors about devices, dtypes and shapes. Only `kinds` is imported until one is raised."""

from __future__ import annotations

from .. import notes
from .kinds import kinds_of


def explain_error(error: BaseException) -> str | None:
    failure = next(filter(kinds_of, notes.causes_of(error)), None)
    if failure is None:
        return None
    from . import note

    return None if notes.has_said(error, note.HEADLINE) else note.about(failure, error)
