"""The one reader of a frame's variables.

Before Python 3.13, `f_locals` copies them into a dict that stays on the frame. A later `del` in that function then
frees nothing, and a dict that the function has had from `locals()` changes under it.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import weakref
from types import CodeType, FrameType
from typing import Any, Callable, TypeVar

T = TypeVar("T")

_LEAVES_A_COPY = sys.version_info < (3, 13)
_REFERENCES_WHEN_UNSHARED = 3  # the frame's, our variable's, and that of the call which counts them


def cached_by_code(function: Callable[..., T]) -> Callable[..., T]:
    """Its first argument is a code object, which the cache does not keep alive."""
    results: dict[Any, T] = {}

    @functools.wraps(function)
    def cached(code: CodeType, *args: Any) -> T:
        key = id(code), args
        if key not in results:
            results[key] = function(code, *args)
            weakref.finalize(code, results.pop, key, None).atexit = False
        return results[key]

    return cached


def variables_of(frame: FrameType) -> dict[str, Any]:
    """For the caller to read, and neither to change nor to keep. The frame is left as it was."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:  # a module or a class body, whose variables are a real namespace
        namespace = frame.f_locals
        return namespace if type(namespace) is dict else {}
    if _LEAVES_A_COPY and _asks_for_its_locals(code):
        return {}
    copy = frame.f_locals
    variables = dict(copy)
    # After each call of a debugger or a profiler in Python, the copy is written back to the variables.
    is_watched = frame.f_trace is not None or callable(sys.getprofile())
    if _LEAVES_A_COPY and not is_watched and sys.getrefcount(copy) <= _REFERENCES_WHEN_UNSHARED:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
    return variables


@cached_by_code
def _asks_for_its_locals(code: CodeType) -> bool:
    """By `locals()` or `vars()`, whose result it may have kept."""
    names = ("locals", "vars")
    steps = [step for step in dis.Bytecode(code) if step.opname != "PUSH_NULL"] if {*names} & {*code.co_names} else []
    loads = (at for at, step in enumerate(steps) if step.opname == "LOAD_GLOBAL" and step.argval in names)
    return any("CALL" in steps[at + 1].opname for at in loads)


def argument_of(frame: FrameType, name: str = "self") -> Any:
    """Quicker, for one of torch's own calls: it ends with the op, and holds its arguments until then anyway."""
    return frame.f_locals.get(name)


def hide_from_pytest(frame: FrameType) -> None:
    """For one of torch's own calls, which an error is about to end."""
    frame.f_locals["__tracebackhide__"] = True
