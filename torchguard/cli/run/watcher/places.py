"""From a stack to the line that a verdict shows."""

from __future__ import annotations

import linecache
import os
import re
from typing import NamedTuple, Sequence, Tuple

from ....runtime.sites import Site, is_installed
from . import system

Frames = Sequence[Tuple[str, int, str]]  # file, line and function, innermost first

_CRASHES = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}


class Location(NamedTuple):
    words: str
    is_in_backward: bool = False
    is_in_distributed: bool = False


def place_of(frames: Frames, plumbing: dict[str, str], started: float) -> Location | None:
    """The program's innermost line, and the library's if the call came through one."""

    def is_plumbing(file: str) -> bool:
        is_standard = file.startswith(("<frozen", plumbing["standard"])) and not is_installed(file)
        return is_standard or file.startswith((plumbing["own"], plumbing["torch"], plumbing["wrapt"]))

    def words_for(site: Site) -> str:
        try:
            is_as_it_ran = os.path.getmtime(site.file) <= started
        except OSError:
            is_as_it_ran = False
        words = site.with_source() if is_as_it_ran else str(site)
        linecache.clearcache()
        return words

    if not frames:
        return None
    sites = [Site(file, line) for file, line, _ in frames if not is_plumbing(file)] or [Site(*frames[0][:2])]
    users = next((site for site in sites if not is_installed(site.file)), sites[0])
    words = words_for(users) + (f", inside {words_for(sites[0])}" if users != sites[0] else "")
    torchs = [(file[len(plumbing["torch"]) :], name) for file, _, name in frames if file.startswith(plumbing["torch"])]
    is_in_distributed = any(file.startswith(("distributed", os.path.join("nn", "parallel"))) for file, _ in torchs)
    return Location(words, any(name == "backward" for _, name in torchs), is_in_distributed)


class Dump(NamedTuple):
    frames: Frames
    crash: int | None = None  # the signal


def parse_dump(text: str) -> Dump:
    """faulthandler's. It gives the thread that crashed, or else the main one, which comes last."""
    _, is_fatal, after = text.rpartition("Fatal Python error: ")
    crash = next((min(system.numbers_of(name)) for words, name in _CRASHES.items() if after.startswith(words)), None)
    stacks = re.findall(r"^(\w+).*\(most recent call first\):\n((?:  .*\n)*)", after, re.M)
    crashed = [lines for kind, lines in stacks if is_fatal and kind == "Current" and "File" in lines]
    lines = (crashed or [lines for _, lines in stacks] or [""])[-1]
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', lines)
    frames = [(_unescaped(file), int(line), name) for file, line, name in found]
    return Dump(frames, crash if is_fatal else None)


def _unescaped(file: str) -> str:
    return re.sub(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8}))", lambda code: chr(int(code[0][2:], 16)), file)
