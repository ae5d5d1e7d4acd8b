"""The functions that are guarded only where the program calls them. The dispatcher would show torch's own calls too."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable

import torch

from ..checks.handlers import enforce_on, handler_for
from ..rules import assertions, sparse
from ..runtime import internals, stack
from ..runtime.calls import Args, Options, Rule, make_call
from . import proxies

RULES = (sparse.coo, sparse.compressed, assertions.assert_async)


def install(wanted: Iterable[Rule]) -> None:
    if sparse.coo in wanted:
        for layout in ("coo", "csr", "csc", "bsr", "bsc", "compressed"):
            op_path = f"torch.sparse_{layout}_tensor"
            proxies.replace(op_path, functools.partial(_construct, op_path))
    if assertions.assert_async in wanted:
        proxies.replace(internals.cuda.ASSERT_ASYNC, _assert)


def _is_the_programs_call() -> bool:
    caller = next(stack.frames(), None)
    return caller is not None and not stack.is_plumbing(caller.f_code.co_filename)


def _construct(op_path: str, original: Callable[..., Any], args: Args, kwargs: Options) -> Any:
    """The arguments may be lists, so the check reads what was built. Building does not use the indices."""
    torch_checks = kwargs.get("check_invariants")
    if torch_checks is False or not _is_the_programs_call():
        return original(*args, **kwargs)
    torch_checks = torch_checks or torch.sparse.check_sparse_tensor_invariants.is_enabled()  # with a device-side assert
    built = original(*args, **{**kwargs, "check_invariants": False}) if torch_checks else original(*args, **kwargs)
    if type(built) is torch.Tensor and not internals.modes.is_traced_or_transformed():
        parts = internals.tensors.parts_of_sparse(built.detach())
        if proxies.plain_device_type(parts, {}):
            rule, options = (sparse.coo, {}) if built.is_sparse else (sparse.compressed, {"layout": built.layout})
            enforce_on(rule, op_path, (*parts, list(built.shape)), options)
    return original(*args, **kwargs) if torch_checks else built


def _assert(original: Callable[..., Any], args: Args, kwargs: Options) -> Any:
    kind = proxies.plain_device_type(args, kwargs) if _is_the_programs_call() else None
    if kind is None:
        return original(*args, **kwargs)
    call = make_call(original, op_path=internals.cuda.ASSERT_ASYNC, on_cpu=kind == "cpu", writes=False)
    return handler_for(assertions.assert_async, call)(args, kwargs)
