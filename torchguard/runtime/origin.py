"""Where a call came from, in a form that outlasts it: no frame, and so no tensor, is held."""

from __future__ import annotations

import dis
import sys
import weakref
from types import CodeType, FrameType
from typing import Any, NamedTuple, Sequence

from torch.nn import Module

from . import internals, stack
from .stack import Role, Site

_FRAMES_FROM_A_LINE_TO_ITS_MODULE = range(4)
_OWN, _LIBRARY, _USER = Role.OWN, Role.LIBRARY, Role.USER  # an enum's attributes are slow to look up
_new = tuple.__new__


class Traced(NamedTuple):
    """What a compiled graph remembers of a call that is no longer on the stack."""

    function: str  # as the program spelled it
    lines: Sequence[tuple[str, int]]  # innermost first
    module_path: str
    module_class: str


class Origin(NamedTuple):
    calls: Sequence[tuple[CodeType, int]]  # with the offset of the running instruction; innermost first
    modules: Sequence[weakref.ref[Module]]  # that were running; innermost first
    is_whole: bool = False  # or else `calls` and `modules` hold only the nearest few
    traced: Traced | None = None

    def sites(self) -> list[Site]:
        """The lines outside torch, torchguard and the standard library, innermost first."""
        traced = [Site(*line) for line in self.traced.lines] if self.traced else []
        found = [*traced, *(Site(code.co_filename, line_at(code, offset)) for code, offset in self.calls)]
        return [site for site in found if not stack.is_plumbing(site.file)]


def line_at(code: CodeType, offset: int) -> int:
    return [code.co_firstlineno, *(line for start, line in dis.findlinestarts(code) if start <= offset and line)][-1]


def capture(traced: Traced | None = None, own_frames: int = 1) -> Origin:
    """For every call: torch's entry point, the nearest lines of a library and of the user, and the nearest module.

    Python makes an object for each frame that is looked at, so it pays to say how many are known to be ours.
    """
    roles, module_call = stack.roles, internals.modules.CALL_CODE
    calls: tuple[tuple[CodeType, int], ...] = ()
    module, has_line = None, False
    try:
        frame: Any = sys._getframe(own_frames)
    except ValueError:  # a thread that C++ started
        frame = None
    while frame is not None:
        code = frame.f_code
        role = roles[code.co_filename]
        if role is _USER:
            calls += ((code, frame.f_lasti),)
            break
        if code is module_call:
            module = module or weakref.ref(frame.f_locals["self"])
        elif not has_line and role is not _OWN:
            calls += ((code, frame.f_lasti),)
            has_line = role is _LIBRARY
        frame = frame.f_back
    if frame is not None and module is None:
        for _ in _FRAMES_FROM_A_LINE_TO_ITS_MODULE:
            if (frame := frame.f_back) is None:
                break
            if frame.f_code is module_call:
                module = weakref.ref(frame.f_locals["self"])
                break
    return _new(Origin, (calls, (module,) if module else (), False, traced))


def capture_whole(traced: Traced | None = None) -> Origin:
    """For a call that has failed, where time no longer matters."""
    calls = [(frame.f_code, frame.f_lasti) for frame in stack.frames()]
    return Origin(calls, [weakref.ref(module) for module, _ in running_modules()], True, traced)


def running_modules() -> list[tuple[Module, FrameType]]:
    """The modules with a method on the stack, innermost first."""
    methods = (frame for frame in stack.frames() if frame.f_code.co_varnames[:1] == ("self",))
    owners = ((frame.f_locals.get("self"), frame) for frame in methods)
    return [(owner, frame) for owner, frame in owners if is_module(owner)]  # type: ignore[misc]


def is_module(value: object) -> bool:
    return issubclass(type(value), Module)  # isinstance would wake lazy proxies
