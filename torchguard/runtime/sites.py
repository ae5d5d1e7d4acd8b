"""A line of source, as messages show it."""

from __future__ import annotations

import functools
import linecache
import os
from types import FrameType
from typing import NamedTuple

_PACKAGE_FOLDERS = (os.sep + "site-packages" + os.sep, os.sep + "dist-packages" + os.sep)


class Site(NamedTuple):
    file: str
    line: int

    @classmethod
    def of(cls, frame: FrameType) -> Site:
        return cls(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)

    def __str__(self) -> str:
        return f"{_short_path(self.file)}:{self.line}"

    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def with_source(self) -> str:
        source = self.source()
        source = source if len(source) <= 100 else source[:97] + "..."
        return f"{self}, {source}" if source else str(self)


@functools.lru_cache(maxsize=1024)
def _short_path(file: str) -> str:
    for folder in _PACKAGE_FOLDERS:
        if folder in file:
            return file.rpartition(folder)[2]
    try:
        here = os.getcwd() + os.sep
    except OSError:
        return file
    return file[len(here) :] if file.startswith(here) else file


def is_installed(file: str) -> bool:
    return any(folder in file for folder in _PACKAGE_FOLDERS)
