"""Serves each call of an op that has a value rule."""

from __future__ import annotations

from typing import Any

from ..runtime import device, stack
from ..runtime.calls import Args, Call, Handler, Options, current_policy
from ..runtime.internals.autograd import is_in_backward
from ..state import policy
from ..state.internal_errors import is_interruption
from ..state.policy import Policy
from .enforcing import enforce
from .guarded_call import GuardedCall
from .postmortem import postmortem
from .ring import Slot, withdraw
from .rule import ValueRule


def handler_for(rule: ValueRule, call: Call) -> Handler:
    kernel_is_the_check = rule.cpu_checks and call.on_cpu and not call.writes
    serve = _run_then_explain if kernel_is_the_check else _check_then_run

    def handle(args: Args, kwargs: Options) -> Any:
        active = current_policy()
        if active is None:
            return call(*args, **kwargs)
        # The pause covers the op too, so that the ops inside torch's kernel are not checked again.
        return policy.run_paused(active, serve, active, rule, call, args, kwargs)

    return handle


def enforce_on(rule: ValueRule, op_path: str, args: Args, kwargs: Options) -> None:
    """For a call that does not come through the rule's own hook."""
    active = current_policy()
    if active is not None and rule.name not in active.skip:
        active.count_check(rule.name)
        policy.run_paused(active, enforce, active, [GuardedCall(rule, op_path, args, kwargs)])


def _check_then_run(active: Policy, rule: ValueRule, call: Call, args: Args, kwargs: Options) -> Any:
    # The indices of a backward formula were checked in the forward pass, or made by torch.
    if rule.name in active.skip or (is_in_backward() and stack.is_called_by_the_engine()):
        return call(*args, **kwargs)
    active.count_check(rule.name)
    slots = enforce(active, [GuardedCall(rule, call.op_path, args, kwargs)])
    try:
        return call(*args, **kwargs)
    except Exception as error:
        answer_for(slots, error)
        raise


def answer_for(slots: list[Slot], error: Exception) -> None:
    """An op has failed after these were recorded. Unless the records explain that, it never ran on their values."""
    if slots and not is_interruption(error):
        if device.is_kernel_failure(error) and (explained := postmortem.kernel_error(error)):
            raise explained from error
        withdraw(slots)


def _run_then_explain(active: Policy, rule: ValueRule, call: Call, args: Args, kwargs: Options) -> Any:
    if rule.name in active.skip:
        return call(*args, **kwargs)
    active.count_check(rule.name)
    try:
        return call(*args, **kwargs)
    except (IndexError, RuntimeError, UnicodeDecodeError) as error:
        if not is_interruption(error):
            is_garbled = isinstance(error, UnicodeDecodeError)  # torch printed a uint8 label as a character
            enforce(active, [GuardedCall(rule, call.op_path, args, kwargs)], None if is_garbled else error)
        raise
