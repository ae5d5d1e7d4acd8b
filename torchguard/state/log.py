"""The `torchguard` logger.

What is also raised or warned is logged as INFO, which Python does not print unless asked to.
"""

from __future__ import annotations

import logging

logger = logging.getLogger("torchguard")
_told: set[str] = set()


def tell_once(message: str, error: BaseException | None = None, *, subject: str = "") -> None:
    """Once for each subject, or else for each message."""
    if (subject or message) not in _told:
        _told.add(subject or message)
        logger.warning("%s", message, exc_info=error)


def forget_what_was_told() -> None:
    _told.clear()
