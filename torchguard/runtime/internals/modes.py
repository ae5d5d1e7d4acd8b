"""Modes, subclasses and function transforms: who else sees an op."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from .names import never, private


def _as_context_manager(switch: Any) -> Any:
    """On older releases a switch is missing, or acts for as long as the object lives."""
    if switch is None or hasattr(switch, "__enter__"):
        return switch or contextlib.nullcontext

    @contextlib.contextmanager
    def held() -> Iterator[None]:
        instance = switch()
        try:
            yield
        finally:
            del instance

    return held


no_torch_function = _as_context_manager(private("torch._C.DisableTorchFunction", (1, 7)))
no_torch_dispatch = _as_context_manager(private("torch._C._DisableTorchDispatch", (2, 0)))
_no_functorch = _as_context_manager(private("torch._C._DisableFuncTorch", (2, 0)))

is_jit_tracing = private("torch._C._get_tracing_state", (1, 5))
transforms_are_active = private("torch._C._are_functorch_transforms_active", (2, 0)) or never
dispatch_mode_count = private("torch._C._len_torch_dispatch_stack", (2, 0)) or never
innermost_dispatch_mode = private("torch.utils._python_dispatch._get_current_dispatch_mode", (2, 4))
pop_dispatch_mode = private("torch.utils._python_dispatch._pop_mode", (2, 4))
push_dispatch_mode = private("torch.utils._python_dispatch._push_mode", (2, 4))
dispatch_modes = private("torch.utils._python_dispatch._get_current_dispatch_mode_stack", (2, 4))
_infra_mode = private("torch._C._get_dispatch_mode", (2, 4))
_INFRA_MODE_KEYS = tuple(getattr(private("torch._C._TorchDispatchModeKey", (2, 4)), "__members__", {}).values())
_TorchDispatchMode: Any = private("torch.utils._python_dispatch.TorchDispatchMode", (2, 4)) or object


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run ops without subclasses, modes or function transforms seeing them."""
    with no_torch_function(), no_torch_dispatch(), _no_functorch():
        yield


def is_tracing() -> bool:
    """Whether ops are being recorded or pretended, by one of the modes that export and the compilers are built on."""
    return bool(is_jit_tracing()) or any(_infra_mode(key) is not None for key in _INFRA_MODE_KEYS)


def is_traced_or_transformed() -> bool:
    """Our own modes only look on."""
    has_a_mode = dispatch_mode_count() and not all(isinstance(mode, DispatchMode) for mode in _modes_if_known())
    return bool(is_jit_tracing() or transforms_are_active() or has_a_mode)


def _modes_if_known() -> list[Any]:
    return [None] if dispatch_modes is None else list(dispatch_modes())


def lets_composite_ops_be_checked() -> bool:
    """A mode sees only the parts of such an op, and those of a checked op run with the guard paused."""
    return bool(dispatch_mode_count()) and all(getattr(mode, "needs_no_policy", False) for mode in _modes_if_known())


class DispatchMode(_TorchDispatchMode):  # type: ignore[misc]
    """For a mode whose handler is `never_compiled`, which costs less than the wrapper that torch would add."""

    needs_no_policy = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
