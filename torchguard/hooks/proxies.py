"""Wrappers that pass for torch's own functions, for calls that the dispatcher cannot show us."""

from __future__ import annotations

import operator
import sys
import types
from typing import Any, Callable

import torch
import wrapt

from ..runtime import internals
from ..runtime.calls import Args, Options
from ..runtime.patching import Patches
from ..runtime.tensors import tensors_in
from ..state import policy

Serve = Callable[[Callable[..., Any], Args, Options], Any]  # takes the original first

_patches = Patches()
_wrappers: list[Any] = []  # never freed: TorchScript knows them by id


class _Function(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """Same name, documentation, hash and equality as the function that it wraps."""

    def __init__(self, original: Any, serve: Serve) -> None:
        super().__init__(original)
        self._self_serve = serve

    @internals.dynamo.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if policy.current() is None:
            return self.__wrapped__(*args, **kwargs)
        return self._self_serve(self.__wrapped__, args, kwargs)

    def __copy__(self) -> _Function:
        return self

    def __deepcopy__(self, memo: Any) -> _Function:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as the original does, so that loading needs no torchguard."""
        by_name = self.__wrapped__.__reduce_ex__(protocol)
        if isinstance(by_name, str) and getattr(sys.modules[self.__module__], by_name, None) is not self:
            return operator.getitem, ((self.__wrapped__,), 0)
        return by_name


class _Method(_Function):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def original_at(op_path: str) -> Any:
    found = internals.names.lookup(op_path)
    return found.__wrapped__ if type(found) in (_Function, _Method) else found


def replace(op_path: str, serve: Serve) -> None:
    """Again for the same function, it only changes what serves it."""
    path, _, name = op_path.rpartition(".")
    owner, original = internals.names.lookup(path), original_at(op_path)
    if type(getattr(owner, name)) in (_Function, _Method):
        getattr(owner, name)._self_serve = serve
        return
    wrapper = (_Method if owner is torch.Tensor else _Function)(original, serve)
    _wrappers.append(wrapper)
    internals.dispatch.copy_binding(original, wrapper)
    _patches.replace(owner, name, wrapper, original)
    if owner is torch and original.__module__ is None:  # torch.fx would search torch for the original, in vain
        original.__module__ = "torch"
        _patches.on_undo(lambda: setattr(original, "__module__", None))


def switch_for(op_path: str) -> Callable[[bool], None]:
    """After `replace`: a function that puts the wrapper in place or takes it away, unless another has come since."""
    path, _, name = op_path.rpartition(".")
    owner = internals.names.lookup(path)
    wrapper = getattr(owner, name)

    def switch(is_on: bool) -> None:
        if getattr(owner, name) is (wrapper.__wrapped__ if is_on else wrapper):
            setattr(owner, name, wrapper if is_on else wrapper.__wrapped__)

    return switch


def restore() -> None:
    _patches.undo()


def plain_device_type(args: Args, kwargs: Options) -> str | None:
    """ "cpu" or "cuda" if the call is on ordinary dense tensors of one device and nothing is recording it."""
    tensors = list(tensors_in([*args, *kwargs.values()]))
    if not (args and isinstance(args[0], torch.Tensor)) or internals.modes.is_traced_or_transformed():
        return None
    for value in args:
        if hasattr(type(value), "__torch_function__") and type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None  # it calls this function again with plain tensors, or means something else by it
    if any(tensor.layout != torch.strided or getattr(tensor, "is_nested", False) for tensor in tensors):
        return None
    devices = {tensor.device for tensor in tensors}
    return args[0].device.type if len(devices) == 1 and args[0].device.type in ("cpu", "cuda") else None
