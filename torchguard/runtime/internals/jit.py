"""TorchScript."""

from __future__ import annotations

from .names import private

_find_builtin = private("torch.jit._builtins._find_builtin", (1, 5), (2, 15))
_register_builtin = private("torch.jit._builtins._register_builtin", (1, 5), (2, 15))


def copy_binding(original: object, replacement: object) -> None:
    """Make TorchScript compile a call of `replacement` as it compiles a call of `original`."""
    op = _find_builtin and _find_builtin(original)
    if op is not None:
        _register_builtin(replacement, op)
