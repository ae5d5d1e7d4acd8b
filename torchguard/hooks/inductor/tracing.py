"""Bookmarks each guarded call in the graph that is being traced for Inductor, before a decomposition takes it apart."""

from __future__ import annotations

import hashlib
import operator
import re
import sys
import traceback
from typing import Any, Callable, Mapping

import torch
import torch.fx.traceback
from torch.fx import GraphModule

from ...runtime import fullgraph, internals, stack
from ...runtime.call_sites import Traced
from ...runtime.calls import Args, Options, Rule
from ...runtime.tensors import tensors_in
from ...state import policy
from ...state.internal_errors import attempt
from .fused_call import TASK, FusedCall, encode, take_apart
from .graph_ops import VALUE_RULES, bookmark, enforce_rules

FOR_ELSEWHERE = "code that is compiled to be saved, since it must load where there is no torchguard"

# Their subgraphs become ordinary code. Those of others, such as flex_attention, become the inside of one kernel.
_TAKE_ANY_OP = {
    "cond",
    "while_loop",
    "while_loop_stack_output",
    "invoke_subgraph",
    "wrap",
    "tag_activation_checkpoint",
    "hints_wrapper",
}
_TAKE_ANY_OP |= {"wrap_with_set_grad_enabled", "wrap_with_autocast", "autograd_function_apply", "map_impl", "scan"}
_SUBSCRIPTS: dict[Any, str] = {operator.getitem: "x[...]", operator.setitem: "x[...] = v"}


def around_decomposition(decompose: Callable[..., Any], args: Args, kwargs: Options) -> Any:
    attempt(lambda: _bookmark_if_guarded(*args, **kwargs), TASK)
    return decompose(*args, **kwargs)


def around_composite(op: Any, rule: Rule, kernel: Callable[..., Any], args: Args, kwargs: Options) -> Any:
    attempt(lambda: bookmark_call(op, rule, args, kwargs), TASK)
    return kernel(*args, **kwargs)


def _bookmark_if_guarded(proxy_mode: Any, op: Any, args: Args, kwargs: Options) -> None:
    rule = VALUE_RULES.get(_name(op))
    if rule is not None and not rule.is_explicit:
        with proxy_mode:
            bookmark_call(op, rule, args, kwargs)


def bookmark_call(op: Any, rule: Any, args: Args, kwargs: Options) -> None:
    meta = torch.fx.traceback.get_current_meta()
    if internals.autograd.is_in_builtin_backward() or fullgraph.is_paused(meta) or _selects_by_masks_alone(rule, args):
        return
    wrappers = around_composite.__code__, around_decomposition.__code__
    depth = sum(frame.f_code in wrappers for frame, _ in traceback.walk_stack(sys._getframe()))
    if depth > 1 and not rule.is_explicit:
        return  # the indices inside a decomposition are torch's own
    enclosing = internals.inductor.enclosing_higher_order_ops(stack.frames())
    if enclosing is None:
        return
    if (
        internals.autograd.is_in_backward() and "invoke_subgraph" not in enclosing
    ):  # whose forward graph is cut from that trace
        return
    if internals.inductor.is_compiling_for_elsewhere(stack.frames()):
        return policy.enclosing().tell_unchecked(FOR_ELSEWHERE)
    if fused := [name for name in enclosing if name not in _TAKE_ANY_OP]:
        return policy.enclosing().tell_unchecked(f"the function inside a compiled {fused[0]}")
    _add_to_graph(bookmark, _name(op), rule, args, kwargs)


def add_explicit_check(rule: Rule, args: Args, can_bookmark: bool) -> None:
    """No hook would see this call when the graph runs, so the graphs of other backends get the check op too."""
    (op_name,) = rule.ops
    if internals.inductor.enclosing_higher_order_ops(stack.frames()) is not None:
        if can_bookmark:
            bookmark_call(internals.dispatch.find_op(op_name), rule, args, {})
    elif not fullgraph.is_paused(torch.fx.traceback.get_current_meta()):
        _add_to_graph(_enforce_in_place, op_name, rule, args, {})


def _enforce_in_place(tensors: list[torch.Tensor], sizes: list[Any], call: str) -> None:
    enforce_rules(tensors, sizes, call, tensors[0].device)


def _add_to_graph(add: Callable[..., Any], op_name: str, rule: Any, args: Args, kwargs: Options) -> None:
    tensors: list[torch.Tensor] = []
    sizes: list[Any] = []
    names = [*rule.argument_names, *[""] * len(args)]
    forms = [take_apart(value, name in rule.reads, tensors, sizes) for name, value in zip(names, args)]
    options = {name: take_apart(value, name in rule.reads, tensors, sizes) for name, value in kwargs.items()}
    if tensors and all(tensor.layout == torch.strided for tensor in tensors_in(args)):
        call_site = _call_site_of(torch.fx.traceback.get_current_meta())
        call = FusedCall(op_name, forms, options, call_site._replace(function="") if rule.is_explicit else call_site)
        with torch.no_grad():
            add(tensors, sizes, encode([call]))


def _name(op: Any) -> str:
    return str(op.name()).replace("aten::", "")


def _selects_by_masks_alone(rule: Any, args: Args) -> bool:
    subscript = dict(zip(rule.argument_names, args)).get("indices")
    return isinstance(subscript, (list, tuple)) and all(index.element_size() == 1 for index in tensors_in(subscript))


def _call_site_of(meta: Mapping[str, Any]) -> Traced:
    lines = [(file, int(line)) for file, line in re.findall(r'File "(.*)", line (\d+)', meta.get("stack_trace") or "")]
    # The source of a module is such as L['self']._modules['wpe'].
    source, kind = [("", ""), *(meta.get("nn_module_stack") or {}).values()][-1]
    path = re.sub(r"getattr|_modules|_orig_mod|^\W*[LG]\['\w+'\]", " ", source.replace("getattr(", ""))
    kind = getattr(kind, "__name__", str(kind).rpartition(".")[2])
    return Traced(_function_name(meta), lines[::-1], ".".join(re.findall(r"\w+", path)), kind)


def _function_name(meta: Mapping[str, Any]) -> str:
    """Empty for a module or a `torch.ops` op, where the op's own name has to do."""
    function = [(None, None), *(meta.get("source_fn_stack") or ())][-1][1]
    if isinstance(function, str):
        return function
    if isinstance(function, type):
        return "cross_entropy" if issubclass(function, torch.nn.CrossEntropyLoss) else ""
    name = _SUBSCRIPTS.get(function) or getattr(function, "__name__", "")
    return "" if "." in name and function not in _SUBSCRIPTS else name.lstrip("_")


def call_sites_digest(module: Any) -> str:
    """Changes whenever anything changes that a check would quote, or that pauses one."""
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)] if module is not None else []
    call_sites = [
        (_call_site_of(node.meta), fullgraph.is_paused(node.meta)) for graph in graphs for node in graph.nodes
    ]
    return hashlib.sha256(repr(call_sites).encode()).hexdigest()
