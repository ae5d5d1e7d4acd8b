"""Which file a process writes its report to, and writing it whole."""

from __future__ import annotations

import json
import os
import sys

from ..runtime import job

_OWNER_VARIABLE = "_TORCHGUARD_RANK"


def _claim_the_launchers_rank() -> int | None:
    """A rank's own children inherit RANK, and must not overwrite its file."""
    rank = os.environ.get("RANK", "")
    if not rank.isdigit():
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


def path_for(given: str, rank: int | None, is_first: bool) -> str:
    label = f".rank{rank}" if rank is not None else "" if is_first else f".process{os.getpid()}"
    stem, extension = os.path.splitext(given)
    return f"{stem}{label}{extension}"


def write(path: str, content: dict[str, object]) -> None:
    partial = f"{path}.{os.getpid()}.partial"
    try:
        with open(partial, "w", encoding="utf-8") as file:
            json.dump(content, file, indent=2, default=repr)  # a dataset's keys may be of any type
        os.replace(partial, path)
    except OSError as error:
        print(f"torchguard: cannot write the report to {path}: {error.strerror}", file=sys.stderr)
        if os.path.exists(partial):
            os.remove(partial)
