"""The account as a table."""

from __future__ import annotations

import collections
from typing import Iterator, NamedTuple

from ...explain.text import listing, outline
from ...runtime import stack
from .account import Account, Held, Role
from .scene import Scene
from .shortage import amount

_SMALLEST_SHOWN = 0.005  # of the allocated memory
_MOST_NAMES = 3


class Row(NamedTuple):
    label: str
    size: int
    remark: str


def lines(scene: Scene) -> list[str]:
    shortage = scene.shortage
    least = max(1, _SMALLEST_SHOWN * shortage.allocated)
    rows = sorted((row for row in _allocated(scene) if row.size >= least), key=lambda row: -row.size)
    rows += [row for row in _not_allocated(scene) if row.size >= _SMALLEST_SHOWN * shortage.total]
    shown = [f"  {label:<14}{amount(size):>9}   {remark}".rstrip() for label, size, remark in rows]
    size = "" if shortage.asked_for is None else amount(shortage.asked_for)
    return [*shown, f"  {'asked for':<14}{size:>9}   {_request(scene)}"]


def _allocated(scene: Scene) -> Iterator[Row]:
    account = scene.account
    gathered = [held for held in account.held if held.role is Role.GRAPHS]
    others = [held for held in account.held if held.role is not Role.GRAPHS]
    yield Row("activations", account.of_activations, _about_activations(account))
    yield Row("earlier graphs", sum(held.size for held in gathered), _few_of([held.name for held in gathered]))
    yield Row("other tensors", sum(held.size for held in others) + account.unnamed, _about_largest(others, account))
    yield Row("optimizer", sum(account.optimizers.values()), _names_in(account.optimizers))
    yield Row("parameters", sum(account.parameters.values()), _names_in(account.parameters))
    yield Row("cast weights", account.cast_weights, "copies in another dtype, as autocast makes")
    yield Row("gradients", account.gradients, "")
    yield Row("DDP's buckets", account.ddp_buckets, "a second copy of the gradients")
    yield Row("tracebacks", sum(held.size for held in account.held_by_errors), "of earlier errors")
    yield Row("garbage", account.garbage, "in reference cycles")
    yield Row("workspaces", account.workspaces, "of cuBLAS")
    yield Row("temporaries", account.freed, "in use at the failure, and freed as the error unwound")
    yield Row("unknown", account.unknown, "")


def _not_allocated(scene: Scene) -> Iterator[Row]:
    shortage = scene.shortage
    yield Row("cache", shortage.cached, "reserved by torch, and not in use")
    yield Row("not torch's", shortage.outside_torch, "CUDA's context, other libraries and other processes")
    limit = "" if not shortage.is_limited else ", but set_per_process_memory_fraction limits this process"
    yield Row("free", shortage.free, f"of {amount(shortage.total)} on cuda:{shortage.gpu}{limit}")


def _few_of(names: list[str]) -> str:
    more = [f"{len(names) - _MOST_NAMES:,} more"] if names[_MOST_NAMES:] else []
    return listing(names[:_MOST_NAMES] + more) if names else ""


def _names_in(sizes: collections.Counter[str]) -> str:
    return _few_of([name for name, size in sizes.most_common() if name and size])


def _about_activations(account: Account) -> str:
    text = "saved for the backward pass"
    for layers, size in account.largest_layers()[:1]:
        text += f"; {'most' if 2 * size > account.of_activations else 'the largest part'} in {layers} ({amount(size)})"
    return text


def _about_largest(others: list[Held], account: Account) -> str:
    if not others or account.unnamed > others[0].size:
        return "mostly held by no variable that was found"
    held = others[0]
    text = f"{held.name}, {'with ' if held.is_a_container else ''}{held.example}"
    text += "" if held.site is None else f", at {held.site}"
    rest = sum(other.size for other in others[1:]) + account.unnamed
    return f"{text} ({amount(held.size)})" if rest > held.size / 10 else text


def _request(scene: Scene) -> str:
    call = scene.call
    if scene.shortage.asked_for is None:
        what = "by CUDA or one of its libraries"
    elif scene.stepping is not None:
        what = f"in the step of {type(scene.stepping).__name__}"
    elif call.is_in_a_backward_formula:
        what = "in the backward pass"
    else:
        given = [outline(operand.tensor) for operand in call.operands][:_MOST_NAMES]
        what = "" if call.op is None else f"in {call.op}"
        what += f" on {listing(given)}" if given else ""
    sites = [place.site for place in call.programs_places]
    users = next((site for site in sites if not stack.is_installed(site.file)), None)
    where = [f"at {site}" for site in sites[:1]] + ([f"from {users}"] if users and users != sites[0] else [])
    return ", ".join(filter(None, [what.strip(), *where]))
