"""The ops that go into graphs. The check reads the policy at run time, so changing that needs no recompile."""

from __future__ import annotations

import functools
from typing import Any, Iterator

import torch
import torch.fx

from ... import rules
from ...checks.enforcing import enforce
from ...checks.guarded_call import GuardedCall
from ...checks.rule import ValueRule
from ...runtime import internals
from ...runtime.call_sites import Traced
from ...runtime.calls import current_policy
from ...state import policy
from ...state.internal_errors import attempt
from .fused_call import FusedCall, decode, put_together

VALUE_RULES = {op: rule for op, rule in rules.by_op(rules.RULES).items() if isinstance(rule, ValueRule)}


@functools.lru_cache(maxsize=4096)
def _decoded(calls: str) -> list[tuple[FusedCall, ValueRule, Traced]]:
    return [(call, VALUE_RULES[call.op], call.call_site) for call in decode(calls)]


def _guarded_calls(
    active: policy.Policy, tensors: list[torch.Tensor], sizes: list[int], calls: str
) -> Iterator[GuardedCall]:
    supplies = iter(tensors), iter(sizes)
    for call, rule, call_site in _decoded(calls):
        passed: dict[int, torch.Size] = {}
        args = put_together(call.args, *supplies, passed)
        kwargs = {name: put_together(form, *supplies, passed) for name, form in call.kwargs.items()}
        if rule.name in active.skip:
            continue
        if call.unchecked:
            active.tell_unchecked(call.unchecked)
        else:
            active.count_check(rule.name)
            namespace, _, name = call.op.rpartition("::")
            op_path = f"torch.ops.{namespace or 'aten'}.{name}" + ("" if "." in name else ".default")
            yield GuardedCall(rule, op_path, args, kwargs, call_site, passed)


def _enforce_rules(tensors: list[torch.Tensor], sizes: list[int], calls: str, device: torch.device) -> torch.Tensor:
    active = current_policy()
    if active is not None:
        with policy.own_work():
            guarded_calls = attempt(
                lambda: list(_guarded_calls(active, tensors, sizes, calls)), "checking compiled code"
            )
            if guarded_calls:
                enforce(active, guarded_calls)
    return _token(device)


def _token(*args: Any) -> torch.Tensor:
    return torch.empty((), dtype=torch.bool, device=args[-1])


# Never removed: graphs that were compiled while the guard was installed go on calling them.
_library = torch.library.Library("torchguard", "FRAGMENT")
_any_layout = [torch.Tag.flexible_layout] if hasattr(torch.Tag, "flexible_layout") else []

_library.define("bookmark(Tensor[] tensors, SymInt[] sizes, str call) -> ()")
_library.impl("bookmark", lambda *_: None, "CompositeExplicitAutograd")
bookmark = torch.ops.torchguard.bookmark.default

# Its result holds nothing. Whatever has to run after the check is made to depend on it.
_library.define("enforce_rules(Tensor[] tensors, SymInt[] sizes, str calls, Device device) -> Tensor", tags=_any_layout)
_library.impl("enforce_rules", internals.dynamo.never_compiled(_enforce_rules), "CompositeExplicitAutograd")
torch.library.register_fake("torchguard::enforce_rules", _token, lib=_library)
enforce_rules = torch.ops.torchguard.enforce_rules.default

# It gives x, and cannot be scheduled before the check whose result is `done`.
_library.define("after(Tensor done, Tensor x) -> Tensor")
_library.impl("after", lambda done, x: x.clone(), "CompositeExplicitAutograd")
torch.library.register_fake("torchguard::after", lambda done, x: x.clone(), lib=_library)
after = torch.ops.torchguard.after.default

for _op in (bookmark, enforce_rules):
    _library.impl(_op, torch.library.fallthrough_kernel, "Autograd")
    torch.fx.node.has_side_effect(_op)
