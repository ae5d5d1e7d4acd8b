"""The breakdown as a table."""

from __future__ import annotations

import collections
from typing import Iterator, NamedTuple

from ..messages.amounts import amount
from ..messages.text import dtype_and_shape, listing
from ..runtime import stack
from .breakdown import Breakdown, Held, OomContext, Role

_SMALLEST_SHOWN = 0.005  # of the allocated memory
_MOST_NAMES = 3
_BEYOND_THE_CARD = "That is more than the card has, so the driver keeps a part in host memory, or a pool is unmapped."


class TableRow(NamedTuple):
    label: str
    size: int
    remark: str


def lines(oom: OomContext) -> list[str]:
    shortage = oom.shortage
    least = max(1, _SMALLEST_SHOWN * shortage.allocated)
    rows = sorted((row for row in _allocated(oom) if row.size >= least), key=lambda row: -row.size)
    rows += [row for row in _not_allocated(oom) if row.size >= _SMALLEST_SHOWN * shortage.total]
    shown = [f"  {label:<14}{amount(size):>9}   {remark}".rstrip() for label, size, remark in rows]
    size = "" if shortage.asked_for is None else amount(shortage.asked_for)
    is_beyond_the_card = shortage.allocated + shortage.cached > shortage.total * (1 + _SMALLEST_SHOWN)
    return [*shown, f"  {'asked for':<14}{size:>9}   {_request(oom)}", *[_BEYOND_THE_CARD] * is_beyond_the_card]


def _allocated(oom: OomContext) -> Iterator[TableRow]:
    breakdown = oom.breakdown
    gathered = [held for held in breakdown.held if held.role is Role.GRAPHS]
    others = [held for held in breakdown.held if held.role is not Role.GRAPHS]
    yield TableRow("activations", breakdown.of_activations, _about_activations(breakdown))
    keepers = _few_of([held.name for held in gathered])
    yield TableRow("graphs", sum(held.size for held in gathered), f"activations of several passes, kept by {keepers}")
    yield TableRow(
        "other tensors", sum(held.size for held in others) + breakdown.unnamed, _about_largest(others, breakdown)
    )
    yield TableRow("optimizer", sum(breakdown.optimizers.values()), _names_in(breakdown.optimizers))
    yield TableRow("parameters", sum(breakdown.parameters.values()), _names_in(breakdown.parameters))
    yield TableRow("cast weights", breakdown.cast_weights, "copies in another dtype, as autocast makes")
    yield TableRow("gradients", sum(breakdown.gradients.values()), "")
    yield TableRow("tracebacks", sum(held.size for held in breakdown.held_by_errors), "of earlier errors")
    yield TableRow("garbage", breakdown.garbage, "in reference cycles")
    yield TableRow("private pools", oom.shortage.idle_in_pools, "idle, and only for their CUDA graphs or MemPools")
    yield TableRow("temporaries", breakdown.freed, "in use at the failure, and freed as the error unwound")
    yield TableRow("unknown", breakdown.unknown, "held outside Python, as by cuBLAS or DDP")


def _not_allocated(oom: OomContext) -> Iterator[TableRow]:
    shortage = oom.shortage
    yield TableRow("cache", shortage.cached, "reserved by torch, and not in use")
    yield TableRow("not torch's", shortage.outside_torch, "CUDA's context, other libraries and other processes")
    limit = (
        "" if shortage.allowed is None else f", but set_per_process_memory_fraction allows {amount(shortage.allowed)}"
    )
    yield TableRow("free", shortage.free, f"of {amount(shortage.total)} on cuda:{shortage.gpu}{limit}")


def _few_of(names: list[str]) -> str:
    return listing(names[:_MOST_NAMES], total=len(names)) if names else ""


def _names_in(sizes: collections.Counter[str]) -> str:
    return _few_of([name for name, size in sizes.most_common() if name and size])


def _about_activations(breakdown: Breakdown) -> str:
    text = "saved for the backward pass"
    for layers, size in breakdown.largest_layers()[:1]:
        text += (
            f"; {'most' if 2 * size > breakdown.of_activations else 'the largest part'} in {layers} ({amount(size)})"
        )
    return text


def _about_largest(others: list[Held], breakdown: Breakdown) -> str:
    if not others or breakdown.unnamed > others[0].size:
        return "mostly held by no variable that was found"
    held = others[0]
    text = f"{held.name}, {'with ' if held.is_a_container else ''}{held.example}"
    text += "" if held.site is None else f", at {held.site}"
    rest = sum(other.size for other in others[1:]) + breakdown.unnamed
    return f"{text} ({amount(held.size)})" if rest > held.size / 10 else text


def _request(oom: OomContext) -> str:
    call = oom.call
    if not oom.shortage.is_the_allocators:
        what = "by CUDA or one of its libraries"
    elif oom.stepping is not None:
        what = f"in the step of {type(oom.stepping).__name__}"
    elif call.is_in_a_backward_formula:
        what = "in the backward pass"
    else:
        given = [dtype_and_shape(operand.tensor) for operand in call.operands][:_MOST_NAMES]
        what = "" if call.op is None else f"in {call.op}"
        what += f" on {listing(given)}" if given else ""
    sites = [place.site for place in call.programs_places]
    users = next((site for site in sites if not stack.is_installed(site.file)), None)
    where = [f"at {site}" for site in sites[:1]] + ([f"from {users}"] if users and users != sites[0] else [])
    return ", ".join(filter(None, [what.strip(), *where]))
