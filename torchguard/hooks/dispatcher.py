"""torch 2.4 and later: a Python kernel for each guarded op. Other ops never leave C++.

BackendSelect lies below autograd, autocast, vmap and tensor subclasses, so a kernel there sees real data from every
thread, from TorchScript and from C++. Rules whose fallbacks must be differentiated get a kernel above autograd too.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, Sequence

import torch

from .. import rules
from ..checks.rule import ValueRule
from ..front import front
from ..reroute.handlers import watcher_for
from ..rules import handler_for
from ..runtime import internals
from ..runtime.calls import Args, Call, Handler, Options, Rule, make_call
from ..runtime.tensors import PLAIN_TYPES, tensors_in
from ..state import policy
from . import functions, inductor, proxies

Key = internals.dispatch.DispatchKey


def _without(keys: Any, *unwanted: Any) -> Any:
    return functools.reduce(operator.sub, map(internals.dispatch.key_set, unwanted), keys)


_BELOW = internals.dispatch.keys_after(Key.BackendSelect)
_BELOW_AUTOGRAD = _without(internals.dispatch.keys_after(Key.AutogradOther), Key.BackendSelect)
_AUTOGRAD_KEYS = {"AutogradCUDA": False, "AutogradCPU": True}  # and whether each is the CPU's
_SPARSE = (Key.SparseCPU, Key.SparseCUDA)

_libraries: dict[str, torch.library.Library] = {}  # by namespace
_hooked_ops: set[Any] = set()


def active_rules() -> list[Rule]:
    hookable = (rule for rule in rules.RULES if (rule.ops and not rule.is_explicit) or rule in functions.RULES)
    return [rule for rule in hookable if rule.is_needed()]


def install(wanted: Sequence[Rule]) -> None:
    if not _hooked_ops:
        front.start()
    functions.install(wanted)
    for rule in wanted:
        for op in filter(None, map(internals.dispatch.find_op, rule.ops)):  # ops come and go between releases
            if rule.below_autograd:
                _register(_kernel(op, rule, _route_below_autograd), op, rule, "BackendSelect")
            if rule.above_autograd:
                for key in (key for key, on_cpu in _AUTOGRAD_KEYS.items() if rule.concerns(on_cpu)):
                    _register(_kernel(op, rule, _route_above_autograd), op, rule, key)
            _hooked_ops.add(op)
            internals.dispatch.forget_routes(op)


def _register(kernel: Callable[..., Any], op: Any, rule: Rule, key: str) -> None:
    if not front.stand_before(kernel, op, rule, key):
        if op.namespace not in _libraries:
            _libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
        _libraries[op.namespace].impl(op, kernel, key, with_keyset=True)


def remove() -> None:
    proxies.restore()
    front.remove()
    while _libraries:
        internals.dispatch.unregister(_libraries.popitem()[1])
    while _hooked_ops:
        internals.dispatch.forget_routes(_hooked_ops.pop())


def _kernel(op: Any, rule: Rule, route: Callable[[Any, Rule, Any], Handler]) -> Callable[..., Any]:
    """All that depends only on the keys is decided once for each set of them."""
    identity = internals.dispatch.key_set_as_int or str
    handlers: dict[object, Handler] = {}

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler = handlers.get(identity(keys))
        if handler is None:
            handler = handlers[identity(keys)] = route(op, rule, keys)
        if front.is_paused():
            with policy.own_work():
                return handler(args, kwargs)
        return handler(args, kwargs)

    return internals.dynamo.never_compiled(kernel)


def _concerns(rule: Rule, backend: Any) -> bool:
    """Only tensors with real data have these as their highest key; meta and nested ones do not."""
    if not rule.checks_values:
        return backend in (Key.CUDA, Key.CPU) and rule.concerns(on_cpu=backend == Key.CPU)
    return backend in (Key.CUDA, Key.CPU, Key.XPU, Key.MPS) or (rule.takes_sparse and backend in _SPARSE)


def _bind(op: Any, rule: Rule, backend: Any, step: Callable[..., Any], anywhere: Callable[[Any], Any]) -> Handler:
    """`step` runs this call from the hook's position. `anywhere(op)` runs any call, as a fallback needs to."""
    writes = internals.dispatch.writes_to_arguments(op)
    facts: dict[str, Any] = {"op_path": f"torch.ops.{op}", "on_cpu": backend in (Key.CPU, Key.SparseCPU)}
    functional = getattr(op.overloadpacket, "default", op) if writes else op
    for_fallbacks: Call | None = None if rule.checks_values else make_call(anywhere(functional), writes=False, **facts)
    return handler_for(rule, make_call(step, writes=writes, functional=for_fallbacks, **facts))


def _route_below_autograd(op: Any, rule: Rule, keys: Any) -> Handler:
    below = keys & _BELOW
    backend, step = below.highestPriorityTypeId(), functools.partial(internals.dispatch.redispatcher(op), below)
    if not _concerns(rule, backend):
        return lambda args, kwargs: step(*args, **kwargs)

    def anywhere(op: Any) -> Callable[..., Any]:
        return functools.partial(_redispatch_by_arguments, op)

    handler = _bind(op, rule, backend, step, anywhere)
    if isinstance(rule, ValueRule) and rule.behind and rule.behind.is_needed() and _concerns(rule.behind, backend):
        return _bind(op, rule.behind, backend, lambda *args, **kwargs: handler(args, kwargs), anywhere)
    return handler


def _redispatch_by_arguments(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    keys = functools.reduce(operator.or_, map(internals.dispatch.keys_of, tensors_in([*args, *kwargs.values()])))
    return internals.dispatch.redispatcher(op)(keys & _BELOW, *args, **kwargs)


def _autograd_kernel(op: Any) -> Callable[..., Any]:
    """The kernel that torch would run on a device's Autograd key, were no hook registered there."""
    key = Key.CompositeImplicitAutograd if internals.dispatch.is_composite(op) else Key.Autograd
    native = internals.dispatch.kernel_at(op, key)

    def autograd_kernel(*args: Any, **kwargs: Any) -> Any:
        if internals.dispatch.is_traced_by_a_compiler():  # compile and export trace through kernels written in Python
            for candidate in (key, Key.Autograd):
                if candidate in op.py_kernels:
                    return op.py_kernels[candidate](*args, **kwargs)
        with internals.modes.no_torch_function():
            return native(*args, **kwargs)

    return autograd_kernel


def _route_above_autograd(op: Any, rule: Rule, keys: Any) -> Handler:
    # Fake tensors, subclasses, modes and function transforms all put a key above the backend's.
    below, original = keys & _BELOW_AUTOGRAD, _autograd_kernel(op)
    backend = _without(below, Key.ADInplaceOrView).highestPriorityTypeId()
    if _concerns(rule, backend) and not keys.has(Key.PythonDispatcher):
        # Autograd has the same kernel under another of its keys. With no BackendSelect, Python is not entered again.
        next_keys = (
            keys & _BELOW
            if internals.dispatch.is_composite(op)
            else below | internals.dispatch.key_set(Key.AutogradOther)
        )
        step = functools.partial(internals.dispatch.redispatcher(op), next_keys)
        return _bind(op, rule, backend, step, _autograd_kernel)

    beneath = _without(below, Key.ADInplaceOrView, Key.Python).highestPriorityTypeId()
    under_a_mode = _bind(op, rule, beneath, original, _autograd_kernel) if _concerns(rule, beneath) else None

    watch = watcher_for(rule, f"torch.ops.{op}", internals.dispatch.is_composite(op))

    def handle(args: Args, kwargs: Options) -> Any:
        if watch:
            watch(args, kwargs)
        if internals.dispatch.is_traced_by_a_compiler():
            return inductor.trace_composite(op, rule, original, *args, **kwargs)
        may_act = not rule.checks_values or internals.modes.lets_composite_ops_be_checked()
        if under_a_mode and may_act and all(type(tensor) in PLAIN_TYPES for tensor in tensors_in(args)):
            return under_a_mode(args, kwargs)
        return original(*args, **kwargs)

    return handle
