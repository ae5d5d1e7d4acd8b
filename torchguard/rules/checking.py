"""Turns a function that lists an op's conditions into a rule that enforces them."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch

from .. import callers, device, internals
from ..calls import Call
from ..conditions import Condition, suspects
from ..explain import kernel_errors
from ..explain.invalid_input import Provenance, invalid_input
from ..explain.invocation import Invocation
from ..policy import Policy, inside
from .rule import Rule, invocation_of

Conditions = Callable[..., Iterable[Condition]]

LONG = (torch.int64,)
INT_OR_LONG = (torch.int32, torch.int64)
IN_CAPTURE = "calls captured in a CUDA graph, and their replays"


def checks(
    name: str, ops: str, *, cpu_checks: bool = False, above_autograd: bool = False
) -> Callable[[Conditions], Rule]:
    """Declare a value rule. The function takes the op's arguments, and yields nothing if torch would reject their
    rank, shape or dtype.

    `cpu_checks` says that the CPU kernel safely rejects every bad value. Unless it writes to an argument, that kernel
    then is the check, and the conditions only explain its error.
    """

    def declare(conditions: Conditions) -> Rule:
        def run(call: Call, policy: Policy, /, *args: Any, **kwargs: Any) -> Any:
            if inside.checked:
                return call(*args, **kwargs)
            inside.checked = True
            try:
                if name in policy.skip:
                    return call(*args, **kwargs)
                if not (cpu_checks and call.on_cpu) or call.writes:
                    check(rule, call, policy, args, kwargs)
                    return call(*args, **kwargs)
                policy.count_check(name)
                try:
                    return call(*args, **kwargs)
                except (IndexError, RuntimeError) as cpu_error:
                    _enforce(rule, call, policy, args, kwargs, cpu_error)
                    raise
                except UnicodeDecodeError:  # torch printed a uint8 label into its message as a character
                    _enforce(rule, call, policy, args, kwargs, None)
                    raise
            finally:
                inside.checked = False

        rule = Rule(name, tuple(ops.split()), run, conditions, checks_values=True, above_autograd=above_autograd)
        return rule

    return declare


def check(rule: Rule, call: Call, policy: Policy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise InvalidInputError unless the arguments meet the rule's conditions."""
    if callers.is_backward_formula():  # its indices were checked in the forward pass, or made by torch
        return
    if may_read_values(policy, call.on_cpu):
        policy.count_check(rule.name)
        _enforce(rule, call, policy, args, kwargs, None)


def may_read_values(policy: Policy, on_cpu: bool) -> bool:
    if on_cpu or not device.is_capturing():
        return True
    policy.tell_unchecked(IN_CAPTURE)  # a read would ruin the capture
    return False


def _enforce(
    rule: Rule, call: Call, policy: Policy, args: tuple[Any, ...], kwargs: dict[str, Any], cpu_error: Exception | None
) -> None:
    with internals.no_torch_function():
        enforce(
            rule.name,
            policy,
            lambda: rule.definition(*args, **kwargs),
            lambda _: invocation_of(rule.definition, call, args, kwargs),
            cpu_error,
        )


def enforce(
    rule: str,
    policy: Policy,
    conditions: Callable[[], Iterable[Condition]],
    invocation: Callable[[Condition | None], Invocation],
    cpu_error: Exception | None = None,
    provenance: Provenance | None = None,
) -> None:
    """Raise for the first violated condition, at the cost of at most one wait if there is none."""
    try:
        found = _screen(rule, policy, [each for each in conditions() if each.values.numel()], provenance)
    except Exception as error:
        if device.is_kernel_failure(error):
            op = provenance.op if provenance else invocation(None).op_name()
            raise kernel_errors.earlier_error(op, error, device.is_dead()) from error
        # No memory for the check, say, or a dtype that it cannot reduce. The call itself may be fine.
        policy.count_unchecked(f"{rule} calls whose check could not run ({type(error).__name__})")
        return
    for condition in found:
        with device.waits_allowed():
            refusal = invalid_input(invocation(condition), condition, cpu_error, provenance)
        if refusal is not None:
            try:
                raise refusal from None
            finally:
                del refusal  # a cycle through this frame would keep the batch alive after the handler ends


def _screen(rule: str, policy: Policy, conditions: list[Condition], provenance: Provenance | None) -> list[Condition]:
    if all(condition.values.device.type == "cpu" for condition in conditions):
        return suspects(conditions)
    policy.count_wait(rule, str(provenance.sites[0] if provenance and provenance.sites else callers.site()))
    with device.waits_allowed():
        return suspects(conditions)
