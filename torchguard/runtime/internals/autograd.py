"""The autograd engine and its nodes."""

from __future__ import annotations

import functools
import inspect
import sys
from contextvars import Context
from typing import Any, Callable, Iterator, NamedTuple

import torch

from ...state.internal_errors import unless_it_fails
from .names import lookup, never, private

CustomBackward = private("torch.autograd.function.BackwardCFunction", (1, 5))
next_sequence_number = private("torch._C._autograd._get_sequence_nr", (2, 4))
_current_node = private("torch._C._current_autograd_node", (2, 0))
_builtin_nodes = private("torch._C._functions", (1, 5))
_current_pass = private("torch._C._current_graph_task_id", (2, 0))
_is_in_tls = private("torch._C._is_key_in_tls", (2, 4)) or never
_get_from_tls = private("torch._C._get_obj_in_tls", (2, 4))
_SHOWS_HOOKS = lookup("torch._C._autograd.SavedTensor.unpack_hook") is not None
_RUN_ENGINE = "_engine_run_backward"  # in `torch.autograd`, for both `backward` and `grad`
private(f"torch.autograd.{_RUN_ENGINE}", (2, 4))
BACKWARD = _RUN_ENGINE if hasattr(torch.autograd, _RUN_ENGINE) else "backward"


def arguments_of_backward(args: Any, kwargs: Any) -> tuple[Any, Any, bool]:
    """Of a call of `BACKWARD`: the roots, the inputs if any were named, and whether it adds to their `.grad`."""
    roots = args[0] if args else kwargs.get("tensors", ())
    at = 4 if BACKWARD == _RUN_ENGINE else 5
    inputs = args[at] if len(args) > at else kwargs.get("inputs")
    return [roots] if isinstance(roots, torch.Tensor) else roots, inputs, kwargs.get("accumulate_grad", True)


def is_in_backward() -> bool:
    return _current_pass is not None and _current_pass() != -1


def running_node() -> Any:
    """The node that the engine is running, or None. Where `is_in_backward` will do, use that."""
    node = _current_node()
    if node is not None:
        next_edges(node)
    return node


class Formula(NamedTuple):
    sequence_number: int
    name: str


def running_formula() -> Formula | None:
    node = running_node()
    if node is None:
        return None
    name = type(node).__name__  # which is quicker to get, except for an extension's node
    return Formula(node._sequence_nr(), node.name() if name == "CppFunction" else name)


def is_in_builtin_backward() -> bool:
    """Whether the running node is one of torch's own formulas."""
    return hasattr(_builtin_nodes, type(running_node()).__name__)


def next_edges(node: Any) -> tuple[tuple[Any, int], ...]:
    """For each input of the forward op: a node or None, and the number of its result. Use nothing else for this.

    torch frees a chain of nodes in a loop, but recursively once Python has seen them, and some 50,000 then overflow
    the stack. Python bounds the depth at which it frees its own containers, so each node holds the next ones in one.
    """
    edges: tuple[tuple[Any, int], ...] = node.next_functions
    node.metadata["torchguard"] = edges
    return edges


def next_nodes(node: Any) -> tuple[Any, ...]:
    return tuple(following for following, _ in next_edges(node))


def is_a_leaf(node: Any) -> bool:
    """Whether it adds to the gradient of its `variable`."""
    return type(node).__name__ == "AccumulateGrad"


def saved_value(node: Any, name: str) -> Any:
    """An argument of the forward op that is no tensor, or None."""
    return getattr(node, f"_saved_{name}", None)


def total_weight_of(node: Any) -> torch.Tensor | None:
    """What the node of `nll_loss` has kept to divide by."""
    return None if node is None else dict(saved_tensors(node)).get("total_weight")


def shapes_around_a_view(node: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Both are empty for any other node, and on old torch."""
    is_a_view = type(node).__name__ in ("ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0")
    if not is_a_view or not hasattr(node, "_input_metadata"):
        return (), ()
    return tuple(node._saved_self_sym_sizes), tuple(node._input_metadata[0].shape)


def context_of_backward_caller() -> Context | None:
    """In a backward pass on a recent torch, the context from which `backward()` was called."""
    context = _get_from_tls("context") if _is_in_tls("context") else None
    return context if isinstance(context, Context) else None


def sequence_number(node: Any) -> int:
    """Nodes are numbered as the forward pass makes them."""
    return int(node._sequence_nr())


def saved_tensors(node: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """What is at hand. Unpacking a checkpoint's would run the forward pass again, collectives and all."""
    return ((name, saved) for name, saved, _ in _unpacked(node) if isinstance(saved, torch.Tensor))


class Unreadable(NamedTuple):
    name: str  # of the op's argument, or "result"
    reason: str  # torch's error
    tensors: list[torch.Tensor]  # what stands under that name, on recent torch and unless it has been freed


def unreadable_tensors(node: Any) -> Iterator[Unreadable]:
    """Those that it saved, and that have since been changed or freed."""
    for name, failure, raws in _unpacked(node):
        if isinstance(failure, Exception):
            held = (getattr(raw, "data", None) for raw in raws)
            yield Unreadable(name, str(failure), [data for data in held if isinstance(data, torch.Tensor)])


def _unpacked(node: Any) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """A name, a value or the error of reading it, and the raw values under that name."""
    for name in _saved_names(node.__class__):
        raws = _attribute_as_tuple(node, f"_raw_saved_{name}")
        if not any(getattr(raw, "unpack_hook", None) for raw in raws):
            read = getattr if _SHOWS_HOOKS else _getattr_without_hooks
            values = _attribute_as_tuple(node, "saved_tensors" if name == "tensors" else f"_saved_{name}", read)
            yield from ((name, value, raws) for value in values)


def shape_of_result(node: Any, number: int) -> tuple[int, ...] | None:
    return tuple(node._input_metadata[number].shape) if hasattr(node, "_input_metadata") else None


def checkpoint_of(node: Any) -> Any:
    """torch's record of the checkpointed call that made the node, if it is not reentrant and torch is recent."""
    raws = (raw for name in _saved_names(node.__class__) for raw in _attribute_as_tuple(node, f"_raw_saved_{name}"))
    hook = next(filter(None, (getattr(raw, "unpack_hook", None) for raw in raws)), None)
    is_torchs = inspect.isfunction(hook) and hook.__module__ == "torch.utils.checkpoint"
    return inspect.getclosurevars(hook).nonlocals.get("frame") if hook and is_torchs else None


def inputs_of(checkpoint: Any) -> list[torch.Tensor]:
    saved = (each for each in getattr(checkpoint, "saved_args", ()) if type(each).__name__ == "SavedTensor")
    inputs = (unless_it_fails(each.unpack) for each in saved if each.unpack_hook is None)
    return [tensor for tensor in inputs if isinstance(tensor, torch.Tensor)]


def stored_values(node: Any) -> list[Any]:
    """What the node keeps alive for its backward pass: tensors, and what a pack hook has made of them."""
    if not _SHOWS_HOOKS:
        return [tensor for _, tensor in saved_tensors(node)]
    raws = (raw for name in _saved_names(node.__class__) for raw in _attribute_as_tuple(node, f"_raw_saved_{name}"))
    return [data for data in (getattr(raw, "data", None) for raw in raws) if data is not None]


def _getattr_without_hooks(node: Any, name: str) -> Any:
    """Where a saved tensor does not show its unpack hook, a trace function stops the hook before its first line."""

    def refuse(*_: object) -> None:
        raise RuntimeError("a saved tensor was not unpacked")

    tracer = sys.gettrace()
    sys.settrace(refuse)
    try:
        return getattr(node, name)
    finally:
        sys.settrace(tracer)


@functools.lru_cache(maxsize=None)
def _saved_names(kind: type) -> list[str]:
    return [name[len("_raw_saved_") :] for name in dir(kind) if name.startswith("_raw_saved_")]


def _attribute_as_tuple(node: Any, name: str, read: Callable[[Any, str], Any] = getattr) -> tuple[Any, ...]:
    value = unless_it_fails(lambda: read(node, name))  # it fails once the backward pass has freed the tensor
    return value if isinstance(value, tuple) else (value,)
