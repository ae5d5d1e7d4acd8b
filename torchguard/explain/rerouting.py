"""The warning and the strict error for a valid call that torch gets wrong."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import torch

from .. import callers
from ..errors import FallbackWarning, UnsafeCallError
from ..limits import NEVER, Limit
from ..policy import Policy
from ..releases import dotted
from .invocation import Invocation
from .reproducer import unsafe_call_script
from .text import Fact, attempt, compose, whereabouts

IN_TILES = "in tiles"
ON_CPU = "on the CPU"

_warned: set[tuple[str, callers.Site]] = set()


class Trouble(NamedTuple):
    what: str  # a clause
    facts: list[Fact]
    fallback: str
    way_out: str


def beyond_limit(limit: Limit, fallback: str) -> Trouble:
    ways = ["Split the call into smaller ones"]
    if "backward" in limit.call:
        ways.append("use torch.no_grad() if it needs no gradient")
    if limit.fixed != NEVER:
        ways.append(f"upgrade to torch {dotted(limit.fixed)} or later")
    facts = [("limit", f"{limit.call}: {limit.condition}"), ("report", limit.link)]
    return Trouble(f"at this size, on torch {torch.__version__}, {limit.result}", facts, fallback, ", ".join(ways))


def solver_failed(original_error: str) -> Trouble:
    way_out = "Move the input to the CPU, check the installation with `torchguard doctor`"
    return Trouble("the GPU's solver failed on a valid input", [("error", original_error)], ON_CPU, way_out)


def unsafe_call(invocation: Invocation, trouble: Trouble, identity_matrices: bool) -> UnsafeCallError:
    error = UnsafeCallError(
        compose(
            f"{invocation.op_name()}: strict mode refused this call, because {trouble.what}.",
            attempt(invocation.tensor_facts),
            trouble.facts,
            attempt(whereabouts),
            f"{trouble.way_out}, or turn strict mode off to run it {trouble.fallback}.",
        )
    )
    error._script = attempt(lambda: unsafe_call_script(invocation, identity_matrices))
    return error


def announce(policy: Policy, rule: str, invocation: Invocation, trouble: Trouble) -> None:
    """Count a fallback, and warn if it is the first of this rule at this line."""
    site = callers.site()
    policy.count_fallback(rule, str(site))
    if (rule, site) in _warned:
        return
    message = compose(
        f"{invocation.op_name()}: running {trouble.fallback}, because {trouble.what}.",
        attempt(invocation.tensor_facts),
        trouble.facts,
    )
    warnings.warn_explicit(message, FallbackWarning, site.file, site.line)
    _warned.add((rule, site))
