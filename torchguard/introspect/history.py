"""Under `locate`: the line that made each node of a graph, and the last line that wrote to each tensor."""

from __future__ import annotations

import ast
import collections
import dis
import functools
import re
import threading
from types import FrameType
from typing import Any, NamedTuple, Sequence

from torch import Tensor
from torch.nn import Parameter

from ..runtime import internals, stack
from ..runtime.stack import Site
from ..runtime.tensors import PLAIN_TYPES, is_dense
from ..state.internal_errors import unless_it_fails
from . import operands, source
from .model_tree import with_gradients

_MOST_LINES = 100_000
_MOST_WRITES = 20_000
_WRITE_NOTHING = ("requires_grad_", "detach_", "share_memory_")


class Write(NamedTuple):
    site: Site
    version: int  # afterwards
    next_node: int


class LineHistory(threading.local):
    """Each thread numbers its own nodes."""

    def __init__(self) -> None:
        self._lines: collections.deque[tuple[int, Site | None]] = collections.deque(maxlen=_MOST_LINES)
        self._writes: collections.OrderedDict[int, Write] = collections.OrderedDict()  # by the storage's key
        self._operators: dict[Site, int] = {}  # lines such as `x += y`, and the next node when each last ran

    def forget(self) -> None:
        self._operators.clear()
        self._lines.clear()
        self._writes.clear()

    def begin_line(self, site: Site | None) -> None:
        """Or go back to it, from a call. None is for what is not traced."""
        number = internals.autograd.next_sequence_number()
        if self._lines and self._lines[-1][0] == number:
            self._lines.pop()
        self._lines.append((number, site))
        if site is not None and _written_by(site.source()) is not None:
            self._operators[site] = number

    def end_builtin(self, function: Any) -> None:
        name = function.__name__
        if name.endswith("_") and not name.endswith("__") and name not in _WRITE_NOTHING:
            self._note_write(getattr(function, "__self__", None), stack.site())

    def end_function(self, frame: FrameType) -> None:
        """An optimizer may write through functions that take lists."""
        if (optimizer := internals.training.optimizer_stepping_in(frame)) is not None:
            site = stack.site()
            with internals.modes.unobserved():
                stepped = with_gradients(optimizer)
            for parameter in stepped:
                self._note_write(parameter, site)

    def _note_write(self, tensor: Any, site: Site) -> None:
        with internals.modes.unobserved():
            key = key_of_memory(tensor)
            version = None if key is None else internals.tensors.version_of(tensor)
        if key is not None and version is not None:
            self._writes[key] = Write(site, version, internals.autograd.next_sequence_number())
            self._writes.move_to_end(key)
            if len(self._writes) > _MOST_WRITES:
                self._writes.popitem(last=False)

    def line_that_made(self, node: Any) -> Site | None:
        number = internals.autograd.sequence_number(node)
        return next((site for first, site in reversed(self._lines) if first <= number), None)

    def line_that_wrote(self, tensor: Tensor, saver: Any, frames: Sequence[FrameType]) -> Site | None:
        """The last, after the node had saved it."""
        write, saved_at = self._writes.get(key_of_memory(tensor) or 0), internals.autograd.sequence_number(saver)
        if write is not None and write.next_node > saved_at and write.version == internals.tensors.version_of(tensor):
            return write.site
        # An operator makes no call. Its target is looked up only now: a trace function that reads variables keeps
        # their tensors alive, and writes old values back over another thread's.
        later = (site for site, next_node in self._operators.items() if next_node > saved_at)
        return next((site for site in later if any(_writes_to(tensor, site, frame) for frame in frames)), None)


def _writes_to(tensor: Tensor, site: Site, frame: FrameType) -> bool:
    """Or runs through parameters, in which case its variable holds the last of them."""
    lines = {line for _, line in dis.findlinestarts(frame.f_code)} if frame.f_code.co_filename == site.file else ()
    written = _written_by(site.source()) if site.line in lines else None
    target = None if written is None else operands.value_of(written, frame)
    if type(target) is type(tensor) is Parameter and isinstance(written, ast.Name):
        loops = source.enclosing_statements(source.Place(frame, site.line, -1))
        if any(isinstance(loop, ast.For) and getattr(loop.target, "id", None) == written.id for loop in loops):
            return True
    return key_of_memory(target) is not None and key_of_memory(target) == key_of_memory(tensor)


def key_of_memory(tensor: Any) -> int | None:
    is_plain = any(type(tensor) is kind for kind in PLAIN_TYPES) and is_dense(tensor)
    return internals.tensors.key_of(internals.tensors.storage_of(tensor)) if is_plain else None


@functools.lru_cache(maxsize=4096)
def _written_by(line: str) -> ast.AST | None:
    """`x`, for `x += y` and `x[i] = y`."""
    parsed = unless_it_fails(lambda: ast.parse(line).body[0]) if re.search(r"([-+*/%&|^]|\] *)=", line) else None
    target: Any = parsed.targets[0] if isinstance(parsed, ast.Assign) else getattr(parsed, "target", None)
    if isinstance(target, ast.Subscript):
        return target.value
    return target if isinstance(parsed, ast.AugAssign) else None


history = LineHistory()
