"""Where the compiled front is kept. Its name says what it was built from and for, and what it holds."""

from __future__ import annotations

import hashlib
import os
import sysconfig
from pathlib import Path
from typing import Iterator

import torch

from ..version import __version__

MODULE = "torchguard_front"
SOURCE = Path(__file__).with_name("source")
NEEDS_THE_GIL = "needs the GIL as its lock, and this Python is free-threaded"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torchguard")


def path_for(content: bytes) -> Path:
    return cache_folder() / _name(_prefix(), content)


def is_free_threaded() -> bool:
    return bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def find() -> Path | None:
    return next(candidates(), None)


def candidates() -> Iterator[Path]:
    """Those that suit this installation, and are whole. One from another machine may still need a newer C library."""
    folder = cache_folder()
    if os.path.isdir(folder) and not is_free_threaded():
        prefix = _prefix()
        readable = (path for path in sorted(folder.glob(f"{prefix}*.so")) if os.access(path, os.R_OK))
        yield from (path for path in readable if path.name == _name(prefix, path.read_bytes()))


def _name(prefix: str, content: bytes) -> str:
    return f"{prefix}{_digest(content)}.so"


def _prefix() -> str:
    """It uses torch's C++ classes and our Python objects, and neither are stable from one release to the next."""
    built_for = (__version__, torch.__version__, torch.version.git_version, torch.version.cuda)
    abi = (torch.compiled_with_cxx11_abi(), sysconfig.get_config_var("SOABI"))
    source = b"".join(path.read_bytes() for path in sorted(SOURCE.iterdir()))
    return f"front-{_digest(repr((built_for, abi)).encode() + source)}-"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
