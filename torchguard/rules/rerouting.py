"""Turns a function that plans a detour around a limit into a rule that takes it, or refuses it in strict mode."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Optional

import torch

from .. import internals, limits
from ..calls import Call, holds_tensors, map_tensors, tensors_in
from ..explain import rerouting as explain
from ..explain.invocation import Invocation
from ..fallbacks.cpu import on_cpu
from ..policy import Policy, inside, unguarded_inner_calls
from .recovery import SolverFailed, run_solver
from .rule import Rule, invocation_of


class Detour(NamedTuple):
    limit: limits.Limit
    run: Callable[[], Any]
    how: str = explain.IN_TILES


Planner = Callable[..., Optional[Detour]]


def exceeded(rule: str, **sizes: object) -> limits.Limit | None:
    return limits.first_exceeded(internals.BUILD, rule, **sizes)


def reroutes(name: str, ops: str, *, above_autograd: bool = True, recovers: bool = False) -> Callable[[Planner], Rule]:
    """Declare a rule for valid calls. The function takes `call`, `policy` and the op's arguments without `out=`.
    It returns None for a call that is within every limit, or that torch would reject.

    `recovers` adds a rerun on the CPU when the GPU's solver fails.
    """

    def declare(planner: Planner) -> Rule:
        def run(call: Call, policy: Policy, /, *args: Any, **kwargs: Any) -> Any:
            if inside.rerouted:
                return call(*args, **kwargs)
            inside.rerouted = True
            try:
                if name in policy.skip:
                    return call(*args, **kwargs)
                policy.count_check(name)
                return _Request(rule, call, policy, args, kwargs).serve()
            finally:
                inside.rerouted = False

        rule = Rule(name, tuple(ops.split()), run, planner, False, above_autograd, recovers)
        return rule

    return declare


class _Request:
    def __init__(self, rule: Rule, call: Call, policy: Policy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.rule, self.call, self.policy, self.args, self.kwargs = rule, call, policy, args, kwargs
        self.functional = call.functional or call
        self.outs = list(tensors_in(list(kwargs.values()))) if call.writes else []
        self.options = {key: value for key, value in kwargs.items() if not (self.outs and holds_tensors(value))}

    def serve(self) -> Any:
        if not self.rule.recovers:
            return self.on_gpu()
        if any(_share_memory(out, tensor) for out in self.outs for tensor in tensors_in(self.args)):
            self.args = map_tensors(torch.clone, self.args)  # a failed attempt would overwrite the input
        try:
            return run_solver(self.invocation, self.call.source, self.args, self.kwargs, self.on_gpu)
        except SolverFailed as failure:
            trouble = explain.solver_failed(str(failure))
        return self.take(trouble, functools.partial(on_cpu, self.functional, *self.args, **self.options))

    def invocation(self) -> Invocation:
        return invocation_of(self.rule.definition, self.call, self.args, self.kwargs)

    def on_gpu(self) -> Any:
        detour = self.rule.definition(self.functional, self.policy, *self.args, **self.options)
        if detour is None or (self.policy.strict and not detour.limit.certain):
            return self.call(*self.args, **self.kwargs)
        return self.take(explain.beyond_limit(detour.limit, detour.how), detour.run)

    def take(self, trouble: explain.Trouble, fallback: Callable[[], Any]) -> Any:
        with unguarded_inner_calls():
            if self.policy.strict:
                raise explain.unsafe_call(self.invocation(), trouble, identity_matrices=self.rule.recovers)
            explain.announce(self.policy, self.rule.name, self.invocation(), trouble)
            result = fallback()
            if not self.outs:
                return result
            for out, value in zip(self.outs, tensors_in(result)):
                if out.shape != value.shape:
                    out.resize_(value.shape)
                out.copy_(value)
            return type(result)(self.outs) if isinstance(result, tuple) else self.outs[0]


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    def start(tensor: torch.Tensor) -> int:
        return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()

    return a.numel() > 0 and start(a) == start(b)
