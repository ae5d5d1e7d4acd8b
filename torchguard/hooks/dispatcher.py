"""torch 2.4 and later: a Python kernel for each guarded op. Other ops never leave C++.

BackendSelect lies below autograd, autocast, vmap and tensor subclasses, so a kernel there sees real data from every
thread, from TorchScript and from C++. Rules whose fallbacks must be differentiated get a kernel above autograd too.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable

import torch

from .. import internals, policy, rules
from ..calls import Call, make_call, tensors_in
from ..rules.rule import Rule

Key = internals.DispatchKey
_BELOW = internals.keys_after(Key.BackendSelect)
_BELOW_AUTOGRAD = functools.reduce(
    operator.sub,
    map(internals.key_set, (Key.ADInplaceOrView, Key.BackendSelect)),
    internals.keys_after(Key.AutogradOther),
)

_libraries: list[torch.library.Library] = []


def find_op(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def active_rules() -> list[Rule]:
    return [rule for rule in rules.RULES if rule.ops and rules.is_needed(rule)]


def install() -> None:
    library = torch.library.Library("aten", "IMPL")
    for name, rule in rules.by_op(active_rules()).items():
        op = find_op(name)
        if op is None:  # ops come and go between releases
            continue
        library.impl(name, _below_autograd(op, rule), "BackendSelect", with_keyset=True)
        if rule.above_autograd:
            kernel = _above_autograd(op, rule)
            for key in ("AutogradCUDA", "AutogradCPU") if rule.checks_values else ("AutogradCUDA",):
                library.impl(name, kernel, key, with_keyset=True)
    _libraries.append(library)


def remove() -> None:
    internals.unregister(_libraries.pop())


def _concerns(rule: Rule, backend: Any) -> bool:
    """Only dense tensors with real data have these as their highest key; meta, sparse and nested ones do not."""
    return bool(backend == Key.CUDA or (rule.checks_values and backend in (Key.CPU, Key.XPU, Key.MPS)))


def _as_call(op: Any, backend: Any, reach: Callable[[Any], functools.partial[Any]]) -> Call:
    """`reach(op)` runs an op from the hook's position in the dispatcher."""
    source, on_cpu, writes = f"torch.ops.{op}", backend == Key.CPU, internals.writes_to_arguments(op)
    functional = getattr(op.overloadpacket, "default", op)
    without_out = _as_call(functional, backend, reach) if writes and functional is not op else None
    step = reach(op)
    return make_call(step.func, *step.args, source=source, on_cpu=on_cpu, writes=writes, functional=without_out)


def _policy_for_gpu_call() -> policy.Policy | None:
    """A GPU's backward pass runs on a thread of its own, which the caller's context does not reach."""
    context = internals.context_of_backward_caller()
    return policy.current() if context is None else policy.current_in(context)


def _redispatch_by_arguments(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For fallbacks, which may have moved the arguments to the CPU."""
    keys = functools.reduce(operator.or_, map(internals.keys_of, tensors_in(args)))
    return internals.redispatcher(op)(keys & _BELOW, *args, **kwargs)


def _below_autograd(op: Any, rule: Rule) -> Callable[..., Any]:
    redispatch, run, as_int = internals.redispatcher(op), rule.run, internals.key_set_as_int
    routes: dict[object, tuple[Any, Call | None, Callable[[], policy.Policy | None]]] = {}

    def route(keys: Any) -> tuple[Any, Call | None, Callable[[], policy.Policy | None]]:
        below = keys & _BELOW
        backend = below.highestPriorityTypeId()
        if not _concerns(rule, backend):
            return below, None, policy.current

        def reach(op: Any) -> functools.partial[Any]:
            if rule.checks_values:
                return functools.partial(internals.redispatcher(op), below)
            return functools.partial(_redispatch_by_arguments, op)

        return below, _as_call(op, backend, reach), policy.current if backend == Key.CPU else _policy_for_gpu_call

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        identity = as_int(keys) if as_int else (keys & _BELOW).highestPriorityTypeId()
        try:
            below, call, find_policy = routes[identity]
        except KeyError:
            below, call, find_policy = routes[identity] = route(keys)
        if call is None:
            return redispatch(keys & _BELOW, *args, **kwargs)
        active = find_policy()
        if active is None:
            return redispatch(below, *args, **kwargs)
        return run(call, active, *args, **kwargs)

    return internals.never_compiled(kernel)


def _above_autograd(op: Any, rule: Rule) -> Callable[..., Any]:
    original = internals.autograd_kernel(op)
    calls: dict[Any, Call] = {}

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Fake tensors, subclasses, modes and function transforms all put a key above the backend's.
        backend = (keys & _BELOW_AUTOGRAD).highestPriorityTypeId()
        active = _policy_for_gpu_call() if _concerns(rule, backend) else None
        if active is None:
            return original(*args, **kwargs)
        if backend not in calls:
            calls[backend] = _as_call(op, backend, lambda op: functools.partial(internals.autograd_kernel(op)))
        with internals.no_torch_function():
            return rule.run(calls[backend], active, *args, **kwargs)

    return internals.never_compiled(kernel)
