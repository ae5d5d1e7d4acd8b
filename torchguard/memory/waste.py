"""Causes in which memory is taken by something that the step does not need."""

from __future__ import annotations

import os
import re
from typing import Iterator

from ..runtime import stack
from .allocator import GIB, amount
from .breakdown import Held, HeldByError, OomContext, Role
from .reach import LAST_ERROR

_NOTABLE = 0.15  # of the memory. Freeing less would only move the failure to a later layer
_NOTABLE_FOR_ANY_TENSOR = 0.3  # for one that shows no sign of being kept by mistake
_CELL_OUTPUT = re.compile(r"(_{1,3}|_\d+|_oh|Out)\b")
_OWN_CONTEXT = GIB  # about the most that CUDA and its libraries take in a process


def causes(oom: OomContext) -> list[str]:
    """The largest first. Each is more than the failed request lacked."""
    found = [*_of_other_processes(oom), *_of_fragmentation(oom), *_of_garbage(oom), *_of_variables(oom)]
    least = max(oom.shortage.shortfall, _NOTABLE * oom.shortage.capacity)
    return [text for size, text in sorted(found, reverse=True) if size >= least]


def fragmented_bytes(oom: OomContext) -> int:
    return 0 if oom.blocks.are_expandable else max(0, oom.shortage.cached - oom.blocks.idle_in_private_pools)


def is_fragmented(oom: OomContext) -> bool:
    size, shortage = fragmented_bytes(oom), oom.shortage
    return shortage.asked_for is not None and size >= shortage.shortfall and oom.share(size) >= _NOTABLE


def _of_fragmentation(oom: OomContext) -> Iterator[tuple[int, str]]:
    size = fragmented_bytes(oom)
    if is_fragmented(oom):
        fact = f"The memory is fragmented: {amount(size)} is free in torch's cache, in pieces that are too small."
        advice = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the program starts."
        if (step := oom.breakdown.of_the_step) > size:
            advice += f" If that is not enough, use a smaller batch: the step holds {amount(step)} so far."
        yield size, f"{fact} {advice}"
    elif oom.shortage.asked_for is None:
        advice = "Call torch.cuda.empty_cache() before this line."
        yield size, f"torch's cache keeps {amount(size)} that is free, and that a library cannot use. {advice}"


def _of_other_processes(oom: OomContext) -> Iterator[tuple[int, str]]:
    shortage = oom.shortage
    if shortage.is_limited:
        return
    advice = "nvidia-smi lists the processes. End them, or choose another card with CUDA_VISIBLE_DEVICES."
    size, card = shortage.outside_torch, f"the card's {amount(shortage.total)}"
    if shortage.of_this_process is None:
        whose = "It belongs to another process, or to a library in this one that allocates for itself."
        beyond_our_context = size - min(_OWN_CONTEXT, shortage.total // 4)
        yield beyond_our_context, f"{amount(size)} of {card} is not held by this process's torch. {whose} {advice}"
        return
    others = shortage.total - shortage.free - shortage.of_this_process
    yield others, f"Other processes hold {amount(others)} of {card}. {advice}"
    fact = f"This process holds {amount(size - others)} that is not torch's."
    yield size - others - _OWN_CONTEXT, f"{fact} Look for a library that takes its own, as JAX and TensorFlow do."


def _of_garbage(oom: OomContext) -> Iterator[tuple[int, str]]:
    size = oom.breakdown.garbage
    advice = "Call it after each step, or break the cycles."
    yield size, f"gc.collect() would free {amount(size)}, which is garbage in reference cycles. {advice}"
    yield from ((held.size, _about_an_error(held)) for held in oom.breakdown.held_by_errors)


def _about_an_error(held: HeldByError) -> str:
    fact = f"The traceback of an earlier {held.kind}, from {held.site}, keeps {amount(held.size)} alive."
    if held.name is None:
        return f"{fact} It is still being handled, so try again after the `except` block, and not inside it."
    if held.name == LAST_ERROR:
        advice = "run `1 / 0` to replace the last error, and then gc.collect()"
        return f"{fact} A notebook keeps its last error, as it now will this one. To free the memory, {advice}."
    return f"{fact} It is kept in `{held.name}`. Keep only its text, or delete it."


def _of_variables(oom: OomContext) -> Iterator[tuple[int, str]]:
    for held in oom.breakdown.held:
        if held.site is not None and stack.is_plumbing(held.site.file):
            continue  # one of torch's own variables, about which the program can do nothing
        if held.role is Role.GRAPHS:
            yield held.size, _about_graphs(held)
        elif held.role is Role.RESULTS:
            yield held.size, _about_results(held)
        elif held.role is Role.WEIGHTS:
            advice = 'If it comes from torch.load, pass map_location="cpu". Otherwise move it to the CPU, or delete it.'
            fact = f"`{held.name}` holds {amount(held.size)} in tensors with the shapes of the weights."
            yield held.size, f"{fact} {advice}"
        elif held.role is Role.OTHER and oom.share(held.size) >= _NOTABLE_FOR_ANY_TENSOR:
            yield from _of_one_variable(oom, held)


def _about_results(held: Held) -> str:
    fact = f"`{held.name}` holds {amount(held.size)} in {held.steps:,} similar items, such as {held.example}."
    growth = f"If it gains one in each step, that is {held.steps:,} steps' worth."
    return f"{fact} {growth} Keep .detach().cpu() of each, or only what you compute from it.{_if_it_is_not_yours(held)}"


def _about_graphs(held: Held) -> str:
    fact = f"`{held.name}` holds the graphs of {held.steps:,} forward passes, which take {amount(held.size)}."
    verb = "store" if held.is_a_container else "add up"
    return (
        f"{fact} If you need only their values, {verb} .detach() or .item() of each, or use torch.no_grad(). "
        "If you need their gradients, call backward() after fewer of them."
    )


def _of_one_variable(oom: OomContext, held: Held) -> Iterator[tuple[int, str]]:
    fact = f"`{held.name}`, {held.example}, takes {amount(held.size)}."
    if not held.is_an_operand:
        advice = "Delete it, or move it to the CPU, if this step does not need it."
    elif oom.call.op in ("cat", "concat", "concatenate"):
        advice = "Each cat makes a longer copy of it, so gather the results on the CPU instead."
    else:
        return
    yield held.size, f"{fact} {advice}{_if_it_is_not_yours(held)}"


def _if_it_is_not_yours(held: Held) -> str:
    if _CELL_OUTPUT.match(held.name):
        return " IPython keeps each cell's output under that name, and `%reset -f out` drops them all."
    if held.site is None or not stack.is_installed(held.site.file):
        return ""
    is_trainers = os.path.join("transformers", "trainer") in held.site.file
    return f" That variable is at {held.site}." + " With Trainer, set eval_accumulation_steps." * is_trainers
