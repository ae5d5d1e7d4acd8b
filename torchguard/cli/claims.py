"""The task and the rank that a guarded process reports for. Its children inherit the variables that say so."""

from __future__ import annotations

import os
import sys

from ..runtime import job
from ..state.flags import RUN_VARIABLE, RunOptions
from . import tasks

_OWNER_VARIABLE = "_TORCHGUARD_RANK"


def _command() -> list[str]:
    return list(getattr(sys, "orig_argv", sys.argv))


def claim_a_task(options: RunOptions) -> RunOptions:
    """Where `run` stands outside the launcher, the first process of a task to import torch speaks for that task."""
    if options.report_file and options.task is None and (task := tasks.find_unranked(_command())):
        options = options._replace(task=task, first_process=os.getpid())
        os.environ[RUN_VARIABLE] = options.as_variable()
    return options


def _claim_the_launchers_rank() -> int | None:
    """A rank's own children inherit RANK, and must not overwrite its file."""
    rank = os.environ.get("RANK", "")
    if not rank.isdigit() or tasks.starts_ranks(_command()):  # an agent's RANK is that of its node
        return None
    place = f"{rank} {os.environ.get('LOCAL_RANK', '')}"
    claimed, _, owner = os.environ.get(_OWNER_VARIABLE, "").partition(",")
    if claimed == place and owner != str(os.getpid()):
        return None
    os.environ[_OWNER_VARIABLE] = f"{place},{os.getpid()}"
    return int(rank)


class Rank:
    """It is remembered, since the process group may be gone by the end."""

    def __init__(self) -> None:
        self._last = _claim_the_launchers_rank()

    def now(self) -> int | None:
        if ranks := job.rank_and_size():
            self._last = ranks[0]
        elif job.is_a_helper_process():
            return None
        elif self._last is None:  # the program may have set RANK itself
            self._last = _claim_the_launchers_rank()
        return self._last
