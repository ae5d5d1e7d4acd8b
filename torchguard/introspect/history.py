"""Under `locate`: the line that made each node of a graph, and the last line that wrote to each tensor."""

from __future__ import annotations

import ast
import collections
import functools
import re
import threading
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..runtime import internals, stack
from ..runtime.stack import Site
from ..runtime.tensors import PLAIN_TYPES, is_dense
from ..state.internal_errors import unless_it_fails
from . import objects, operands
from .model_tree import trained_by

_MOST_LINES = 100_000
_MOST_WRITES = 20_000


class Write(NamedTuple):
    site: Site
    version: int  # afterwards
    next_node: int


class LineHistory(threading.local):
    """Each thread numbers its own nodes."""

    def __init__(self) -> None:
        self._lines: collections.deque[tuple[int, Site | None]] = collections.deque(maxlen=_MOST_LINES)
        self._writes: collections.OrderedDict[int, Write] = collections.OrderedDict()  # by the storage's key

    def forget(self) -> None:
        self._lines.clear()
        self._writes.clear()

    def begin_line(self, site: Site | None) -> None:
        """Or go back to it, from a call. None is for what is not traced."""
        number = internals.autograd.next_sequence_number()
        if self._lines and self._lines[-1][0] == number:
            self._lines.pop()
        self._lines.append((number, site))

    def end_line(self, frame: FrameType, line: int) -> None:
        """An operator makes no call that a profile function could see."""
        site = Site(frame.f_code.co_filename, line)
        if (target := _written_by(site.source())) is not None:
            self._note_write(operands.value_of(target, frame), site)

    def end_builtin(self, function: Any) -> None:
        if function.__name__.endswith("_") and not function.__name__.endswith("__"):
            self._note_write(getattr(function, "__self__", None), stack.site())

    def end_function(self, frame: FrameType) -> None:
        """An optimizer may write through functions that take lists."""
        if frame.f_code.co_name == "step" and objects.is_a(optimizer := objects.named(frame, "self"), Optimizer):
            site = stack.site()
            for parameter in trained_by(optimizer):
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

    def line_that_wrote(self, tensor: Tensor, saver: Any, version: int) -> Site | None:
        """After the node had saved it, and so that it came to have this version."""
        write = self._writes.get(key_of_memory(tensor) or 0)
        is_later = write is not None and write.next_node > internals.autograd.sequence_number(saver)
        return write.site if write is not None and is_later and write.version == version else None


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
