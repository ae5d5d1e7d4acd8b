"""Which file a process writes its report to, and writing it whole without harm to what is there."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import stat
import sys
from typing import Any, Iterator, TextIO

from ...state.report import Report
from . import tasks

_RANK_OR_PROCESS = r"(\.(rank|process)\d+)"
_TASK = r"(\.(task\d+|node\d+|node-[\w-]+-\d+))"
_LONGEST_REPORT = 1 << 26  # bytes
_BARE_OUTCOMES = [{"outcome": name} for name in ("running", "finished", "failed", "terminated")]


def path_for(given: str, task: dict[str, str] | None, rank: int | None, is_first: bool) -> str:
    labels = [task["name"]] if task else []
    if rank is not None:
        is_own_job = os.environ.get("GROUP_WORLD_SIZE") == "1"  # then each task's torchrun counts from 0
        labels = [*(name for name in labels if is_own_job and not name.startswith("rank")), f"rank{rank}"]
    elif not is_first:
        labels = [*(name for name in labels if not name.startswith("rank")), f"process{os.getpid()}"]
    stem, extension = os.path.splitext(given)
    return ".".join([stem, *labels]) + extension


def prepare(given: str, task: dict[str, str] | None) -> None:
    """Clear away earlier reports, which would pass for this run's. An OSError says why it cannot have any."""
    own = path_for(given, task, None, is_first=True)
    found = {path: _report_in(path) for path in (given, own)}
    folder, name = os.path.split(given)
    stem, extension = map(re.escape, os.path.splitext(name))
    with _unfinished(own, None) as file:
        usual_mode = _mode_of(file.name)
    for other in _names_in(folder):
        if other != name and (match := re.fullmatch(f"{stem}{_TASK}?{_RANK_OR_PROCESS}?{extension}", other)):
            path = os.path.join(folder, other)
            try:
                found[path] = _report_in(path)
            except OSError as error:
                if match[3]:  # `results.task1.json` may well be the user's own
                    raise OSError(0, f"{other} is in the way, and {error.strerror}") from None
    if task and task["name"].startswith("rank"):
        del found[given]  # it may be the launcher's
    inherited_mode = _mode_of(given) or usual_mode
    for path, report in found.items():
        if report and not tasks.are_siblings(task, report.get("task")):
            _forget(path, usual_mode if path == given else inherited_mode)


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except PermissionError:  # a folder may be writable and not readable
        return []


def _forget(path: str, mode_if_new: int | None) -> None:
    mode = _mode_of(path)
    if mode in (None, mode_if_new):
        with contextlib.suppress(FileNotFoundError):  # a sibling was faster
            os.remove(os.path.realpath(path))
    else:
        _replace(path, "", mode)  # the empty file keeps the mode for the next report


def _report_in(path: str) -> dict[str, Any] | None:
    """None if there is no file, or an empty one. An OSError if it is something that must not be replaced."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "it is a folder" if stat.S_ISDIR(status.st_mode) else "it is a pipe, a socket or a device")
        if _is_own_output(status):
            raise OSError(0, "it is where the program's output goes")
        with open(path, "rb") as file:
            text = file.read(1)
            text += file.read(_LONGEST_REPORT) if text == b"{" else b""
    except FileNotFoundError:
        return None
    if not text:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        content = json.loads(text)
        if isinstance(content, dict) and (_has_a_reports_keys(content) or content in _BARE_OUTCOMES):
            return content
    raise OSError(0, "it holds something other than a torchguard report")


def read(path: str) -> dict[str, Any] | None:
    with contextlib.suppress(OSError):
        return _report_in(path)
    return None


def _has_a_reports_keys(content: dict[str, Any]) -> bool:
    return content.get("version") == 1 and content.keys() >= {"checks", "errors", "fallbacks"}


def _is_own_output(status: os.stat_result) -> bool:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return False


def _mode_of(path: str) -> int | None:
    try:
        return stat.S_IMODE(os.stat(path).st_mode)
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def _unfinished(path: str, mode: int | None) -> Iterator[TextIO]:
    """A new file beside the one that the path leads to."""
    name = f"{os.path.realpath(path)}.{os.urandom(4).hex()}.partial"
    create = functools.partial(os.open, mode=mode or 0o666)  # so that a private report is never readable
    try:
        with open(name, "x", encoding="utf-8", opener=create) as file:
            if mode and mode != _mode_of(name):  # the umask took some of it
                os.chmod(name, mode)
            yield file
    finally:
        with contextlib.suppress(OSError):
            os.remove(name)


def _replace(path: str, text: str, mode: int | None) -> None:
    with _unfinished(path, mode) as file:
        file.write(text)
        file.close()
        os.replace(file.name, os.path.realpath(path))


def content_for(report: Report, rank: int | None, task: dict[str, str] | None) -> dict[str, Any]:
    """By the task, its siblings know to leave the file alone."""
    unknown = dict.fromkeys(("failure", "exit_status", "verdict", "progress"))
    return {**report.as_dict(), "rank": rank, "outcome": "running", **unknown, **({"task": task} if task else {})}


def write(path: str, given: str, content: dict[str, object], may_complain: bool = True) -> None:
    text = json.dumps(content, indent=2, default=repr)  # a dataset's keys may be of any type
    try:
        _report_in(path)  # the program may have put something there since
        _replace(path, text, _mode_of(path) or _mode_of(given))
    except OSError as error:
        if may_complain:
            print(f"torchguard: cannot write the report to {path}: {error.strerror}", file=sys.stderr)
