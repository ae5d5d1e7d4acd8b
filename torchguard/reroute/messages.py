"""The warning and the strict error for a valid call that torch gets wrong."""

from __future__ import annotations

import warnings
from typing import NamedTuple

from ..errors import FallbackWarning, UnsafeCallError
from ..messages.invocation import Invocation
from ..messages.reproducer import unsafe_call_script
from ..messages.text import Fact, compose, whereabouts
from ..runtime import stack
from ..state.internal_errors import attempt
from ..state.log import logger
from ..state.policy import Policy

ON_CPU = "on the CPU"

_warned: set[tuple[str, stack.Site]] = set()


class FallbackReason(NamedTuple):
    what: str  # a clause
    facts: list[Fact]
    fallback: str | None  # None if there is none
    way_out: str


def solver_failed(original_error: str) -> FallbackReason:
    way_out = "Move the input to the CPU, check the installation with `torchguard doctor`"
    return FallbackReason("the GPU's solver failed on a valid input", [("error", original_error)], ON_CPU, way_out)


def unsafe_call(invocation: Invocation, reason: FallbackReason, identity_matrices: bool) -> UnsafeCallError:
    if reason.fallback is None:
        headline, way_out = f"refused, because {reason.what}, and it has no fallback.", f"{reason.way_out}."
    else:
        headline = f"strict mode refused this call, because {reason.what}."
        way_out = f"{reason.way_out}, or turn strict mode off to run it {reason.fallback}."
    facts = attempt(invocation.tensor_facts), reason.facts, attempt(whereabouts)
    error = UnsafeCallError(compose(f"{invocation.op_name()}: {headline}", *facts, way_out))
    error._script = attempt(lambda: unsafe_call_script(invocation, identity_matrices))
    logger.info("%s", str(error))
    return error


def announce(policy: Policy, rule: str, invocation: Invocation, reason: FallbackReason) -> None:
    policy.count_fallback(rule, str(stack.site()))
    _warn_once(rule, invocation, f"running {reason.fallback}, because {reason.what}.", reason)


def warn_of_risk(policy: Policy, rule: str, invocation: Invocation, reason: FallbackReason) -> None:
    """For a call that has no fallback, and whose failure is not established or cannot be stopped."""
    policy.count_unchecked(f"{rule} calls that may be wrong, and have no fallback")
    _warn_once(rule, invocation, f"running as it is, although {reason.what}. {reason.way_out}.", reason)


def _warn_once(rule: str, invocation: Invocation, headline: str, reason: FallbackReason) -> None:
    site = stack.site()
    if (rule, site) not in _warned:
        message = compose(f"{invocation.op_name()}: {headline}", attempt(invocation.tensor_facts), reason.facts)
        logger.info("%s\n  called  %s", message, site)
        warnings.warn_explicit(message, FallbackWarning, site.file, site.line)
        _warned.add((rule, site))


def forget_warnings() -> None:
    _warned.clear()
