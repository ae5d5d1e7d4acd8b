"""`torch.nn.Module`."""

from __future__ import annotations

from typing import Any, Callable

import torch

from .names import private

Registry = Callable[[torch.nn.Module], Any]

CONVERT = "_apply"  # the method behind `to` and `half`
CALL_CODE = (private("torch.nn.Module._call_impl", (1, 6)) or torch.nn.Module.__call__).__code__


def is_initialized(module: torch.nn.Module) -> bool:
    return "_modules" in object.__getattribute__(module, "__dict__")


def buffers_of(module: torch.nn.Module) -> Any:
    """The mapping in which a module keeps its own buffers, some of which may be None."""
    return module._buffers


def parameters_of(module: torch.nn.Module) -> Any:
    """As `buffers_of`."""
    return module._parameters


def children_of(module: torch.nn.Module) -> Any:
    """As `buffers_of`."""
    return module._modules


def registries_of(module: torch.nn.Module) -> list[Any]:
    return [module._parameters, module._buffers, module._modules]


# The names under which torch's wrappers keep the module that they wrap. The program does not know them.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
REGISTRIES = ("_parameters", "_buffers", "_modules")
TABLES = frozenset(vars(torch.nn.Module()))  # what every module has: those, and many tables of hooks
