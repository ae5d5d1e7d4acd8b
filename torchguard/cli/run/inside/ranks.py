"""Which rank this process is."""

from __future__ import annotations

import os
import sys

from ....runtime import job
from .. import tasks

_OWNER_VARIABLE = "_TORCHGUARD_RANK"


def own_command() -> list[str]:
    return list(getattr(sys, "orig_argv", sys.argv))


def _claim_the_launchers_rank() -> int | None:
    """A rank's own children inherit RANK, and must not pass for it."""
    rank = os.environ.get("RANK", "")
    if not rank.isdigit() or tasks.starts_ranks(own_command()):  # an agent's RANK is that of its node
        return None
    place = f"{rank} {os.environ.get('LOCAL_RANK', '')}"
    claimed, _, owner = os.environ.get(_OWNER_VARIABLE, "").partition(",")
    if claimed == place and owner != str(os.getpid()):
        return None
    os.environ[_OWNER_VARIABLE] = f"{place},{os.getpid()}"
    return int(rank)


class Rank:
    """It is remembered, since the process group may be gone by the end."""

    def __init__(self, is_forked: bool = False) -> None:
        self._has_its_parents_group = is_forked and job.rank_and_size() is not None
        self._last = None if is_forked else _claim_the_launchers_rank()

    def now(self) -> int | None:
        if self._has_its_parents_group:
            return None
        if ranks := job.rank_and_size():
            self._last = ranks[0]
        elif job.is_a_helper_process():
            return None
        elif self._last is None:  # the program may have set RANK itself
            self._last = _claim_the_launchers_rank()
        return self._last
