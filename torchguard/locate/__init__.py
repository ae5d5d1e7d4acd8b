"""`locate=True`: finding the call that launched a failing kernel."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from typing import Any, Callable, ContextManager

import torch

from ..features import Feature
from ..introspect.history import history
from ..messages import kernel_errors
from ..runtime import device, internals, stack
from ..runtime.patching import Patches
from ..state import policy
from ..state.policy import Policy
from .locator import Locator, pending_error


class _LocatorOfThread(threading.local):
    depth = 0
    locator: Locator


class Locate(Feature):
    def __init__(self) -> None:
        self._thread = _LocatorOfThread()
        self._custom_backward = Patches()

    def start(self, settings: Policy) -> None:
        if not settings.locate:
            return
        thread = self._thread
        if not thread.depth:
            earlier = pending_error()
            if earlier is not None:
                raise kernel_errors.earlier_error("guard(locate=True)", earlier, device.is_dead()) from earlier
            thread.locator = Locator()
            thread.locator.undo.enter_context(self._reaching_backward(settings))
        thread.depth += 1

    def stop(self, settings: Policy, error: BaseException | None) -> None:
        """A raw CUDA error on its way out is replaced: all that ran before its call has been cleared."""
        thread = self._thread
        if not (settings.locate and thread.depth):  # a generator may be closed on another thread than it began on
            return
        thread.depth -= 1
        try:
            if error is None and (caller := next(stack.frames(), None)):
                thread.locator.probe(caller)
            thread.locator.raise_found()
            if error is not None and kernel_errors.is_raw(error):
                raise thread.locator.blame_for(error) from error
        finally:
            if not thread.depth:
                thread.locator.undo.close()

    def release(self) -> None:
        history.forget()

    def explain_error(self, error: BaseException) -> str | None:
        """For a process that locates from start to end, and so has no block for a raw error to leave."""
        is_located = self._thread.depth and kernel_errors.is_raw(error)
        return str(self._thread.locator.blame_for(error)) if is_located else None

    def cover_new_threads(self) -> None:
        """For `torchguard run --locate`."""
        settings = Policy(locate=True)

        def on_first_call(*_: Any) -> None:
            sys.setprofile(None)
            self.start(settings)

        threading.setprofile(on_first_call)
        atexit.register(self.stop, settings, SystemExit())  # nothing may probe while Python is taken apart

    def _reaching_backward(self, settings: Policy) -> ContextManager[Any]:
        """A GPU's backward pass has a thread of its own, with its own profile function and its own pending error."""
        if hasattr(torch.autograd, "set_multithreading_enabled"):
            return torch.autograd.set_multithreading_enabled(False)

        def located(apply: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
            with policy.applying(settings):
                self.start(settings)
                try:
                    return apply(*args, **kwargs)
                finally:
                    self.stop(settings, sys.exc_info()[1])

        undo = contextlib.ExitStack()
        if not self._custom_backward:
            self._custom_backward.wrap(internals.autograd.CustomBackward, "apply", located)
            undo.callback(self._custom_backward.undo)
        return undo


feature = Locate()
