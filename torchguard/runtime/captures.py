"""Which CUDA graphs are being captured, on any thread. Meanwhile nothing may wait for a device, or pin memory."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable

import torch

from .patching import Patches


class Captures:
    """It sees those that begin in Python."""

    def __init__(self) -> None:
        self.underway: set[weakref.ref[Any]] = set()  # the graphs; one that is freed unfinished leaves by itself
        self._before_capture: Callable[[], None] = lambda: None
        self._patches = Patches()
        self._lock = threading.Lock()

    def watch(self, before_capture: Callable[[], None]) -> None:
        if self._patches:  # every block comes here, and a forked child must not inherit the lock held
            return
        with self._lock:
            if not self._patches and hasattr(torch.cuda, "CUDAGraph"):
                self._before_capture = before_capture
                self._patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin)
                self._patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._end)

    def unwatch(self) -> None:
        with self._lock:
            self._patches.undo()
            self.underway.clear()

    def _begin(self, begin: Callable[..., Any], graph: Any, args: Any, kwargs: Any) -> Any:
        if weakref.ref(graph) in self.underway:
            return begin(*args, **kwargs)  # which torch refuses
        if not self.underway:
            self._before_capture()
        try:
            self.underway.add(weakref.ref(graph, self.underway.discard))
            return begin(*args, **kwargs)
        except BaseException:
            self.underway.discard(weakref.ref(graph))
            raise

    def _end(self, end: Callable[..., Any], graph: Any, args: Any, kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            self.underway.discard(weakref.ref(graph))


captures = Captures()
