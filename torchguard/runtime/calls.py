"""The contract between a hook and a rule."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Dict, Tuple

from ..state import policy
from .internals.autograd import context_of_backward_caller, is_in_backward

Args = Tuple[Any, ...]
Options = Dict[str, Any]
Handler = Callable[[Args, Options], Any]


class Call(functools.partial):  # type: ignore[type-arg]
    """Calling it runs the op with no guard. A partial, because that adds no Python frame."""

    op_path: str  # how a script would spell the op
    on_cpu: bool
    writes: bool  # in place, or to `out=`
    functional: Call | None  # for fallbacks: the same op without `out=`, for arguments on any device


def make_call(
    function: Callable[..., Any], *, op_path: str, on_cpu: bool, writes: bool, functional: Call | None = None
) -> Call:
    call = Call(function)
    call.op_path, call.on_cpu, call.writes, call.functional = op_path, on_cpu, writes, functional
    return call


class Rule:
    """What every rule has, whichever hook calls it."""

    checks_values: bool  # otherwise it reroutes
    above_autograd = False
    below_autograd = True
    is_explicit = False  # Python code asks for it, so it has no hook, and no kernel of torch's follows it
    takes_sparse = False
    calls: frozenset[str] = frozenset()  # the rules whose ops this op calls
    waits_for_import: tuple[str, ...] = ()  # it gets no hook until one of these modules is loaded

    def __init__(self, name: str, ops: str, definition: Callable[..., Any]) -> None:
        self.name = name  # what `skip` takes; the rules for one op's several forms share it
        self.ops = tuple(ops.split())  # aten overloads, or namespace::name
        self.definition = definition  # takes the op's arguments; its docstring goes into docs/rules.md

    @functools.cached_property
    def argument_names(self) -> list[str]:
        parameters = inspect.signature(self.definition).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

    def concerns(self, on_cpu: bool) -> bool:
        """Whether it can act on calls on the CPU, or else on a GPU."""
        return True

    def is_needed(self) -> bool:
        """Whether the rule can ever act on this torch. If not, its ops get no hook and pay nothing."""
        return True


def current_policy() -> policy.Policy | None:
    """The settings for an op. A GPU's backward pass runs on a thread of its own, with the settings of its caller."""
    context = context_of_backward_caller() if is_in_backward() else None
    return policy.current() if context is None else policy.current_in(context)
