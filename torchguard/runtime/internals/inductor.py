"""Inductor. Its modules are named, not imported: the hooks wait until the program imports them."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Iterable

import torch

from ...frames import argument_of

MODULE = "torch._inductor.compile_fx"
COMPILERS = (MODULE, "torch._dynamo.backends.debugging")  # the second has aot_eager
GRAPH_PASSES = (MODULE, "_recursive_post_grad_passes")
JOINT_PASSES = (MODULE, "_recursive_joint_graph_passes")
CACHE_KEY = ("torch._inductor.codecache", "FxGraphHashDetails.__init__")
DECOMPOSITION = ("torch.fx.experimental.proxy_tensor", "maybe_handle_decomp")


def is_compiling_for_elsewhere(callers: Iterable[FrameType]) -> bool:
    """Whether the code is to be saved, or built in another process."""
    modules = sys.modules
    mode = getattr(modules[MODULE], "fx_compile_mode", None)
    return (
        modules["torch._inductor.virtualized"].V.aot_compilation is True  # unset, it is a truthy placeholder
        or getattr(modules["torch._functorch.config"], "bundled_autograd_cache", False)
        or getattr(modules["torch._dynamo.config"], "caching_precompile", False)
        or getattr(mode, "name", "") == "SUBPROCESS"
        or any(frame.f_globals.get("__name__") == "torch._inductor.standalone_compile" for frame in callers)
    )


def enclosing_higher_order_ops(callers: Iterable[FrameType]) -> list[str] | None:
    """The higher-order ops around a call that is being traced for Inductor. None if it is traced for anything else."""
    names, is_in_aot_autograd = [], False
    for frame in callers:
        module = frame.f_globals.get("__name__", "")
        if module == "torch._ops" and isinstance(op := argument_of(frame), torch._ops.HigherOrderOperator):
            names.append(op.name())
        elif module.startswith("torch._inductor."):  # its own passes trace their patterns
            return names if module == MODULE and is_in_aot_autograd else None
        is_in_aot_autograd |= module == "torch._functorch.aot_autograd"
    return None


def is_left_to_torchs_kernel(op: Any) -> bool:
    """Whether Inductor calls the op through the dispatcher."""
    lowering = sys.modules["torch._inductor.lowering"].lowerings.get(op)
    return lowering is None or lowering.__qualname__.startswith("fallback_handler")


def fuses_into_products() -> bool:
    """Whether a matrix product may become one kernel with the ops that follow it."""
    config = sys.modules["torch._inductor.config"]
    return bool(config.max_autotune or config.max_autotune_gemm)


def lower_as_dependency(op: Any) -> None:
    """Make `op(token, x)` give x, in a way that only Inductor's scheduler takes for a read of the token.

    Until then Inductor counts the reads of each value, and stores, and so rounds, one that has too many.
    """
    virtual = sys.modules["torch._inductor.virtualized"]

    def lower(token: Any, x: Any) -> Any:
        load_token, load = token.make_loader(), x.make_loader()

        def element(index: Any) -> Any:
            value = load(index)
            return value if virtual.V.graph.scheduler is None else virtual.ops.where(load_token([]), value, value)

        create = sys.modules["torch._inductor.ir"].Pointwise.create
        return create(device=x.get_device(), dtype=x.get_dtype(), inner_fn=element, ranges=list(x.get_size()))

    sys.modules["torch._inductor.lowering"].lowerings[op] = lower


def formula_of(size: Any) -> Any:
    """A symbolic size as a sympy expression."""
    return size.node.expr


def value_in_this_call(size: Any) -> int | None:
    """Of a size that may be symbolic, without adding a guard to the graph. None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint
