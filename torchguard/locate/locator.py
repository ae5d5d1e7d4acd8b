"""Probes the GPU at every call, return and line, and blames whatever ran since the last clean probe.

The profile function sees extension functions, which no dispatch mode does. The trace function adds the line for
launches that make no visible call, as through ctypes.
"""

from __future__ import annotations

import contextlib
import dis
import linecache
import sys
import traceback
from types import FrameType
from typing import Any, Callable

import torch

from ..errors import KernelError
from ..introspect.history import history
from ..messages import kernel_errors
from ..runtime import device, internals, stack
from ..runtime.installed import HAS_DISPATCHER_HOOKS
from ..state import policy
from ..state.internal_errors import attempt

_NOTING = "noting which line writes to a tensor"


def pending_error() -> RuntimeError | None:
    if not _may_have_launched() or device.is_capturing():
        return None
    return device.take_pending_error(wait=True)


def _may_have_launched() -> bool:
    compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)()  # launches nothing of the user's
    return torch.cuda.is_initialized() and not compiling


def _launcher_name(frame: FrameType) -> str | None:
    kernel = internals.frames.triton_kernel_launched_by(caller for caller, _ in traceback.walk_stack(frame))
    return f"the Triton kernel {kernel}" if kernel else internals.frames.op_called_by(frame)


def _python_name(frame: FrameType) -> str:
    code = frame.f_code
    name = getattr(code, "co_qualname", code.co_name)
    return _launcher_name(frame) or ("code at the top level" if name == "<module>" else f"{name}()")


def _builtin_name(frame: FrameType, function: Any) -> str:
    name = f"{function.__module__}.{function.__name__}" if function.__module__ else function.__qualname__
    return _launcher_name(frame) or f"{name}()"


def _sites(frame: FrameType, line: int | None = None) -> list[stack.Site]:
    found = [stack.Site.of(caller) for caller, _ in traceback.walk_stack(frame)]
    found[0] = found[0]._replace(line=line or found[0].line)
    return [site for site in found if not stack.is_plumbing(site.file)]


def _enters_or_exits(frame: FrameType, builtin: Any) -> bool:
    """An error raised inside a context manager's own methods would leave a lock held or a mode on."""
    names = [getattr(builtin, "__name__", ""), *(caller.f_code.co_name for caller, _ in traceback.walk_stack(frame))]
    return not {"__enter__", "__exit__", "__aenter__", "__aexit__"}.isdisjoint(names)


def _may_be_cleaning_up(frame: FrameType) -> bool:
    """Python compiles the end of a `with` and the body of a `finally` twice. Raising there would skip them."""
    if linecache.getline(frame.f_code.co_filename, frame.f_lineno - 1).strip() == "finally:":
        return True  # the two copies of a one-line body are adjacent, and count as one
    return [line for _, line in dis.findlinestarts(frame.f_code)].count(frame.f_lineno) > 1


def _note_return(frame: FrameType, builtin: Any) -> None:
    """For the notes on autograd's errors, as is `_note_line`."""
    if HAS_DISPATCHER_HOOKS:
        attempt(lambda: history.end_function(frame) if builtin is None else history.end_builtin(builtin), _NOTING)


def _note_line(frame: FrameType, is_returning: bool) -> None:
    if HAS_DISPATCHER_HOOKS:
        callers = (stack.Site.of(caller) for caller, _ in traceback.walk_stack(frame) if caller is not frame)
        caller = (site for site in callers if not stack.is_plumbing(site.file))
        history.begin_line(next(caller, None) if is_returning else stack.Site.of(frame))


class Locator:
    """For one thread. It runs from when it is made until `undo` is closed."""

    def __init__(self) -> None:
        self.undo = contextlib.ExitStack()
        self.found: KernelError | None = None
        self.dead = False
        self.last_raised: tuple[list[stack.Site], str] = ([], "")
        self.profiles = self.traces = False
        self._take_over_tracing()
        self._take_over_profiling()

    def _take_over_profiling(self) -> None:
        displaced: Any = sys.getprofile()
        if displaced is None or callable(displaced):
            self.undo.callback(sys.setprofile, displaced)
        elif hasattr(displaced, "enable"):  # cProfile, which is written in C
            displaced.disable()
            self.undo.callback(displaced.enable)
            self.undo.callback(sys.setprofile, None)
        else:
            return  # it could not be put back, so lines alone must do
        self.profiles = True
        self.undo.callback(setattr, self, "profiles", False)
        sys.setprofile(self.on_call)

    def _take_over_tracing(self) -> None:
        if sys.gettrace() is not None:  # a debugger or coverage keeps its place
            return
        self.traces = True
        self.undo.callback(self._stop_tracing)
        self._trace_running_frames()

    def _trace_running_frames(self) -> None:
        for frame in stack.frames():
            frame.f_trace = self.on_frame(frame, "call", None)
        sys.settrace(self.on_frame)

    def _stop_tracing(self) -> None:
        self.traces = False
        sys.settrace(None)
        if HAS_DISPATCHER_HOOKS:
            history.begin_line(None)
        for frame in stack.frames():
            frame.f_trace = None

    def probe(self, frame: FrameType, builtin: Any = None, line: int | None = None) -> bool:
        """Whether this probe found a new error. It stays in `found` until it is raised."""
        if self.found or self.dead or not policy.is_locating():
            return False
        error = pending_error()
        if error is not None:
            self.dead = device.is_dead()
            name = _python_name(frame) if builtin is None else _builtin_name(frame, builtin)
            self.found = kernel_errors.located_error(name, _sites(frame, line), error, self.dead)
            self.found.__cause__ = error
        return error is not None

    def raise_found(self) -> None:
        found, self.found = self.found, None
        if found is not None:
            raise found

    def blame_for(self, error: BaseException) -> KernelError:
        if kernel_errors.LAUNCHED in str(error):  # old torch drops the type of an error raised in a backward pass
            return KernelError(str(error))
        raised_through = list(traceback.walk_tb(error.__traceback__))
        sites = [stack.Site(frame.f_code.co_filename, line) for frame, line in reversed(raised_through)]
        sites = [site for site in sites if not stack.is_plumbing(site.file)]
        raised_at, name = self.last_raised
        if kernel := internals.frames.triton_kernel_launched_by(frame for frame, _ in reversed(raised_through)):
            name = f"the Triton kernel {kernel}"
        elif raised_at[:1] != sites[:1] or not name:
            name = "an op on this line"
        return kernel_errors.located_error(name, sites, error, device.is_dead())

    # Python removes a profile or trace function that raises, so each of the two puts the other back.

    @internals.dynamo.never_compiled
    def on_call(self, frame: FrameType, event: str, arg: Any) -> None:
        if self.traces and sys.gettrace() is None:
            self._trace_running_frames()
        running = (frame.f_back or frame) if event == "call" else frame
        file = running.f_code.co_filename
        if stack.is_own(file) or stack.is_standard(file):
            return
        if event == "c_exception":
            self.last_raised = _sites(frame), _builtin_name(frame, arg)
        elif event.endswith("return"):
            builtin = arg if event == "c_return" else None
            _note_return(frame, builtin)
            just_failed = self.probe(frame, builtin)
            if just_failed and not _enters_or_exits(frame, builtin):
                self.raise_found()
        elif not stack.is_plumbing(file):
            self.probe(running)
            if self.found and not _may_be_cleaning_up(running) and not _enters_or_exits(frame, arg):
                self.raise_found()

    @internals.dynamo.never_compiled
    def on_frame(self, frame: FrameType, event: str, arg: Any) -> Callable[..., Any] | None:
        if stack.is_plumbing(frame.f_code.co_filename):
            return None
        previous = frame.f_lineno

        @internals.dynamo.never_compiled
        def on_line(frame: FrameType, event: str, arg: Any) -> Callable[..., Any] | None:
            nonlocal previous
            if self.profiles and sys.getprofile() is None:
                sys.setprofile(self.on_call)
            if self.traces and event in ("line", "return"):
                finished, previous = previous, frame.f_lineno
                _note_line(frame, is_returning=event == "return")
                self.probe(frame, line=finished)
                if self.found and not _may_be_cleaning_up(frame) and not _enters_or_exits(frame, None):
                    self.raise_found()
            return on_line if self.traces else None

        return on_line
