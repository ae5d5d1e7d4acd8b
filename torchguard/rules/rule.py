"""What every rule has, whichever hook calls it."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, Callable

from ..calls import Call
from ..explain.invocation import Invocation


@dataclass(frozen=True)
class Rule:
    name: str  # what `skip` takes; the rules for one op's several forms share it
    ops: tuple[str, ...]  # aten overloads
    run: Callable[..., Any]  # run(call, policy, *the op's arguments)
    definition: Callable[..., Any]  # its docstring goes into docs/rules.md
    checks_values: bool  # otherwise it reroutes, and only calls on a GPU concern it
    above_autograd: bool
    recovers: bool = False  # from a failed solver, so it is needed whatever the release


def invocation_of(
    definition: Callable[..., Any], call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Invocation:
    """Name the arguments as the rule's definition names them."""
    parameters = inspect.signature(definition).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in ("call", "policy")]
    return Invocation(call.source, names, args, kwargs)
