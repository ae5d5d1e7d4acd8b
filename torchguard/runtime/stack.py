"""Who made the call that a rule is looking at, read from the Python stack."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
from types import FrameType
from typing import Dict, Iterator

import torch
import wrapt

from . import internals
from .sites import Site as Site
from .sites import is_installed as is_installed

_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_WRAPT = os.path.dirname(wrapt.__file__) + os.sep
_OPTIMIZERS = os.path.join(_TORCH, "optim") + os.sep
FUNCTIONAL = os.path.join(_TORCH, "nn", "functional.py")
_BY_PYG = re.compile(r"_(propagate|edge_updater)_\w{8}\.py$")  # PyG writes these for each layer, as temporary files


# The role of a file. They are plain strings because every recorded call compares some twenty of them.
OWN = "own"
PLUMBING = "plumbing"  # torch, the standard library and generated code, whose lines say nothing about the program
LIBRARY = "library"
USER = "user"


class _Roles(Dict[str, str]):
    def __missing__(self, file: str) -> str:
        generated = file.startswith("<eval_with_key>") or f"{os.sep}torchinductor_" in file or _BY_PYG.search(file)
        if file.startswith(_OWN):
            role = OWN
        elif generated or file.startswith((_TORCH, _WRAPT)) or is_standard(file):
            role = PLUMBING
        else:
            role = LIBRARY if is_installed(file) else USER
        self[file] = role
        return role


roles = _Roles()  # by file name
_NOT_THE_PROGRAMS = (OWN, PLUMBING)
UNKNOWN_SITE = Site("<no Python caller>", 0)


@functools.lru_cache(maxsize=None)
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + os.sep


def plumbing_folders() -> dict[str, str]:
    return {"own": _OWN, "torch": _TORCH, "wrapt": _WRAPT, "standard": _standard_library()}


def is_own(file: str) -> bool:
    return file.startswith(_OWN)


def is_standard(file: str) -> bool:
    return file.startswith(("<frozen", _standard_library())) and not is_installed(file)


def is_plumbing(file: str) -> bool:
    return roles[file] in _NOT_THE_PROGRAMS


def frames() -> Iterator[FrameType]:
    """The frames outside torchguard, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_own(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def sites() -> Iterator[Site]:
    """The lines outside torch, torchguard and the standard library, innermost first."""
    return (Site.of(frame) for frame in frames() if not is_plumbing(frame.f_code.co_filename))


def site() -> Site:
    """The first of `sites()`. Every sync is counted by it, so it makes no generator."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and roles[frame.f_code.co_filename] in _NOT_THE_PROGRAMS:
        frame = frame.f_back
    return Site.of(frame) if frame else UNKNOWN_SITE


def functional_frame() -> FrameType | None:
    """The frame of the `torch.nn.functional` function through which the call came, if it came through one."""
    outermost = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if file == FUNCTIONAL:
            outermost = frame
        elif not file.startswith(_OWN):
            break
        frame = frame.f_back
    return outermost


def functional_name() -> str | None:
    frame = functional_frame()
    return frame.f_code.co_name.lstrip("_") if frame else None


def is_called_by_the_engine() -> bool:
    """In a backward pass: whether a formula in C++ made the call, and no hook, custom function or checkpoint."""
    caller = _caller_of_a_mode()
    return caller is None or internals.frames.is_autograd_engine(caller)


def is_in_the_programs_backward_code() -> bool:
    """Whether a hook or a custom function made the call, and not a mode or a subclass on behalf of a formula."""
    frame, is_the_programs = _caller_of_a_mode(), False
    while frame is not None and not internals.frames.is_autograd_engine(frame):
        is_the_programs = frame.f_code.co_name != "__torch_dispatch__" and (
            is_the_programs or not is_plumbing(frame.f_code.co_filename)
        )
        frame = frame.f_back
    return is_the_programs


def is_on_a_thread_of_the_engine() -> bool:
    """Any other thread starts in the program or in `threading`, and not in a custom function of torch's."""
    *_, outermost = None, *frames()
    return outermost is None or is_torchs(outermost.f_code.co_filename)


def is_called_by_an_optimizer() -> bool:
    """By one of torch's own."""
    caller = _caller_of_a_mode()
    return caller is not None and caller.f_code.co_filename.startswith(_OPTIMIZERS)


def _caller_of_a_mode() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and (roles[frame.f_code.co_filename] == OWN or internals.frames.is_dispatch_plumbing(frame)):
        frame = frame.f_back
    return frame


def is_torchs(file: str) -> bool:
    return file.startswith(_TORCH)
