"""Where a call came from, in a form that outlasts it: no frame, and so no tensor, is held."""

from __future__ import annotations

import dis
import sys
import weakref
from types import CodeType, FrameType
from typing import NamedTuple, Sequence

from torch.nn import Module

from ..frames import argument_of, cached_by_code, variables_of
from . import stack
from .internals.modules import CALL_CODE
from .stack import LIBRARY, OWN, USER, Site

MOST_FRAMES_TO_A_MODULE = 4  # from a line of its `forward`


class Traced(NamedTuple):
    """What a compiled graph remembers of a call that is no longer on the stack."""

    function: str  # as the program spelled it
    lines: Sequence[tuple[str, int]]  # innermost first
    module_path: str
    module_class: str

    def sites(self) -> list[Site]:
        return [Site(file, line) for file, line in self.lines if not stack.is_plumbing(file)]


class CallSite(NamedTuple):
    calls: Sequence[tuple[CodeType, int]]  # with the offset of the running instruction; innermost first
    modules: Sequence[weakref.ref[Module]]  # that were running; innermost first
    traced: Traced | None = None
    is_whole: bool = False  # or else `calls` and `modules` hold only the nearest few

    def sites(self) -> list[Site]:
        """The lines outside torch, torchguard and the standard library, innermost first."""
        called = [Site(code.co_filename, line_at(code, offset)) for code, offset in self.calls]
        traced = self.traced.sites() if self.traced else []
        return [*traced, *(site for site in called if not stack.is_plumbing(site.file))]


@cached_by_code
def line_at(code: CodeType, offset: int) -> int:
    return [code.co_firstlineno, *(line for start, line in dis.findlinestarts(code) if start <= offset and line)][-1]


def capture(traced: Traced | None = None) -> CallSite:
    """For every call: torch's entry point, the nearest lines of a library and of the user, and the nearest module."""
    calls: list[tuple[CodeType, int]] = []
    module_call, has_library_line = None, False
    frame = sys._getframe().f_back
    while frame is not None:
        code = frame.f_code
        role = stack.roles[code.co_filename]
        if role == USER:
            calls.append((code, frame.f_lasti))
            module_call = module_call or _module_call_above(frame)
            break
        if code is CALL_CODE:
            module_call = module_call or frame
        elif not has_library_line and role != OWN:
            calls.append((code, frame.f_lasti))
            has_library_line = role == LIBRARY
        frame = frame.f_back
    modules = () if module_call is None else (weakref.ref(argument_of(module_call)),)
    return CallSite(tuple(calls), modules, traced)


def _module_call_above(line: FrameType) -> FrameType | None:
    frame = line.f_back
    for _ in range(MOST_FRAMES_TO_A_MODULE):
        if frame is None or frame.f_code is CALL_CODE:
            return frame
        frame = frame.f_back
    return None


def capture_whole(traced: Traced | None = None) -> CallSite:
    """For a call that has failed, where time no longer matters."""
    calls = [(frame.f_code, frame.f_lasti) for frame in stack.frames()]
    return CallSite(calls, [weakref.ref(module) for module, _ in running_modules()], is_whole=True, traced=traced)


def running_modules(frames: Sequence[FrameType] | None = None) -> list[tuple[Module, FrameType]]:
    """The modules with a method on the stack, innermost first."""
    methods = (
        frame for frame in (stack.frames() if frames is None else frames) if frame.f_code.co_varnames[:1] == ("self",)
    )
    owners = ((variables_of(frame).get("self"), frame) for frame in methods)
    return [(owner, frame) for owner, frame in owners if is_module(owner)]  # type: ignore[misc]


def is_module(value: object) -> bool:
    return issubclass(type(value), Module)  # isinstance would wake lazy proxies
