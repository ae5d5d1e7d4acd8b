"""The dispatcher and its ops: keys, kernels, schemas, private ops, and TorchScript's table of built-ins."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from .names import private

DispatchKey = private("torch._C.DispatchKey", (2, 4))
key_set = private("torch._C.DispatchKeySet", (2, 4))
keys_after = private("torch._C._dispatch_keyset_full_after", (2, 4))
keys_of = private("torch._C._dispatch_keys", (2, 4))
key_set_as_int = private("torch._C.DispatchKeySet.raw_repr", (2, 6))
_has_kernel = private("torch._C._dispatch_has_kernel_for_dispatch_key", (2, 4))
_key_is_on = private("torch._C._dispatch_tls_is_dispatch_key_included", (2, 4))


def find_op(name: str) -> Any:
    """The overload with a name such as "gather.out" or "torchvision::roi_align", or None."""
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet, None), overload or "default", None)


def redispatcher(op: Any) -> Callable[..., Any]:
    """`op.redispatch`, without its Python frame."""
    redispatch: Callable[..., Any] = op._handle.redispatch_boxed
    return redispatch


def kernel_at(op: Any, key: Any) -> Callable[..., Any]:
    return functools.partial(op._op_dk, key)


def unregister(library: Any) -> None:
    library._destroy()


def writes_to_arguments(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """Their positions and names."""
    arguments = enumerate(op._schema.arguments)
    return tuple((at, each.name) for at, each in arguments if each.alias_info is not None and each.alias_info.is_write)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def without_a_frame(op: Any) -> Callable[..., Any]:
    """So that a message finds the function that the program called, just above it."""
    call: Callable[..., Any] = op._op
    return call


def is_overload(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_composite(op: Any) -> bool:
    """Whether torch differentiates the op through those that it calls."""
    return bool(_has_kernel(op.name(), "CompositeImplicitAutograd") and not _has_kernel(op.name(), "CUDA"))


def is_traced_by_a_compiler() -> bool:
    return bool(_key_is_on(DispatchKey.PythonDispatcher))


def forget_routes(op: Any) -> None:
    """A compiler remembers which kernel an op led to, and would pass by a new one, or look for one that is gone."""
    op._dispatch_cache.clear()


def signature_of(op: Any) -> str:
    """Its schema, without its name."""
    return "(" + str(op._schema).partition("(")[2]


choose_attention_backend = private("torch._fused_sdp_choice", (2, 0))  # returns a number of SDPBackend
cdist_backward = private("torch.ops.aten._cdist_backward", (1, 5))


def foreach(name: str) -> Any:
    """The op that does this to a list of tensors in a few launches."""
    return getattr(torch, f"_foreach_{name}")


def path_of(name: str) -> str:
    """Where a function lives that is named as in `torch`, or as "_nn.name" for the inner functions of `torch.nn`."""
    return f"torch._C.{name}" if name.startswith("_nn.") else f"torch.{name}"


_find_builtin = private("torch.jit._builtins._find_builtin", (1, 5), (2, 15))
_register_builtin = private("torch.jit._builtins._register_builtin", (1, 5), (2, 15))


def copy_binding(original: object, replacement: object) -> None:
    """Make TorchScript compile a call of `replacement` as it compiles a call of `original`."""
    op = _find_builtin and _find_builtin(original)
    if op is not None:
        _register_builtin(replacement, op)
