"""The compiled front: C++ kernels that pass the ordinary calls of hot ops without entering Python.

`torchguard build` compiles `source/`. The front only lets calls pass, and every other call goes to the hook in Python.
"""

from __future__ import annotations

import importlib.util
import weakref
from pathlib import Path
from typing import Any, Callable

import torch

from ..runtime import internals
from ..runtime.calls import Rule
from ..state import flags
from ..state.internal_errors import attempt
from ..state.log import tell_once
from . import binary


class Front:
    def __init__(self) -> None:
        self._module: Any = None  # once loaded, it stays
        self.is_paused: Callable[[], bool] = internals.names.never  # as the guard is within an op that it has passed
        self.is_in_use = False
        self._python_ops: torch.library.Library | None = None
        self._python_op_names: set[str] = set()
        self._registrations: list[Any] = []

    def start(self) -> None:
        """Before the first hook is installed."""
        is_wanted = flags.wants_the_front()
        if is_wanted and self._module is None:
            attempt(self._load_if_built, "loading the compiled front")
        self.is_in_use = is_wanted and self._module is not None

    def _load_if_built(self) -> None:
        if isinstance(failure := self.load_any(), ImportError):
            tell_once(
                f"torchguard failed while loading the compiled front, and works without it: {failure}. "
                "Run `torchguard build` on this machine."
            )

    def load_any(self) -> Path | ImportError | None:
        """The first that loads, or else why the last did not. None if none is built."""
        failure = None
        for path in binary.candidates():
            try:
                self.load(path)
            except ImportError as error:
                failure = error.with_traceback(None)
            else:
                return path
        return failure

    def load(self, path: Path) -> None:
        from . import links

        spec: Any = importlib.util.spec_from_file_location(binary.MODULE, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.link(links)
        self._module, self.is_paused = module, module.is_paused

    def stand_before(self, kernel: Callable[..., Any], op: Any, rule: Rule, key: str) -> bool:
        """Register a fast path for the op, with the kernel behind it. False if it has none, and nothing was done."""
        if not self.is_in_use:
            return False
        from . import descriptions

        hook = descriptions.describe(op, rule, key)
        if hook is None:
            return False
        if self._python_ops is None:
            self._python_ops = torch.library.Library(descriptions.PYTHON_OPS, "FRAGMENT")
            # At exit, just before torch removes those ops.
            weakref.finalize(self._python_ops, self._registrations.clear)
        if hook.python_op_name not in self._python_op_names:
            self._python_op_names.add(hook.python_op_name)
            self._python_ops.define(hook.python_op_name + internals.dispatch.signature_of(op))
        self._python_ops.impl(hook.python_op_name, kernel, key, with_keyset=True)
        register = self._module.add_value_kernel if rule.checks_values else self._module.add_size_kernel
        self._registrations.append(register(hook))
        return True

    def remove(self) -> None:
        self._registrations.clear()
        self.is_in_use = False
        if self._python_ops is not None:
            internals.dispatch.unregister(self._python_ops)
        self._python_ops, self._registrations, self._python_op_names = None, [], set()


front = Front()
