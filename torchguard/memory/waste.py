"""Causes in which memory is taken by something that the step does not need."""

from __future__ import annotations

import os
import re
import sys
from typing import Iterator

import torch

from ..messages.amounts import GIB, amount
from ..messages.text import listing
from ..runtime import stack
from . import needs
from .breakdown import Held, HeldByError, OomContext, Role
from .reach import LAST_ERROR

_NOTABLE = 0.15  # of the memory. A margin, since not all that the step lacks can be foreseen
_NOTABLE_FOR_ANY_TENSOR = 0.3  # for one that shows no sign of being kept by mistake
_CELL_OUTPUT = re.compile(r"(_{1,3}|_\d+|_oh|Out)\b")
_OPTIONS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_MOST_NAMES = 3
_OWN_CONTEXT = GIB  # about the most that CUDA and its libraries take in a process


def causes(oom: OomContext) -> list[str]:
    """The largest first. Without any one of them, the rest of the step would fit as far as that can be foreseen."""
    found = [*_of_other_processes(oom), *_of_garbage(oom), *_of_variables(oom)]
    may_grow = (held for held in oom.breakdown.held if held.role is Role.GRAPHS)
    if not any(_is_enough(oom, held.size) for held in may_grow):  # or else it would fill the cache's room too
        found += _of_the_cache(oom)
    enough = [(size, text) for size, text in found if _is_enough(oom, size)]
    return [text for _, text in sorted([*enough, *_of_untrained_models(oom)], reverse=True)]


def _is_enough(oom: OomContext, size: int) -> bool:
    return size >= needs.lacking(oom, oom.activations_to_come) and oom.share(size) >= _NOTABLE


def fragmented_bytes(oom: OomContext) -> int:
    return 0 if oom.blocks.are_expandable else oom.shortage.cached


def is_fragmented(oom: OomContext) -> bool:
    return _is_enough(oom, fragmented_bytes(oom))


def about_fragments(oom: OomContext) -> str:
    size = amount(oom.shortage.cached)
    fact = f"The memory is fragmented: {size} is free in torch's cache, in pieces that are too small."
    if sys.platform != "linux" or torch.version.hip:  # those builds ignore the option, or may hang with it
        return fact
    name = next((name for name in _OPTIONS if os.environ.get(name)), None)
    cure = f"Add expandable_segments:True to {name}" if name else f"Set {_OPTIONS[0]}=expandable_segments:True"
    return f"{fact} {cure} before the program starts."


def _of_the_cache(oom: OomContext) -> Iterator[tuple[int, str]]:
    shortage = oom.shortage
    if shortage.asked_for is not None:
        yield fragmented_bytes(oom), about_fragments(oom)
    elif not oom.shortage.is_the_allocators:
        fact = f"torch's cache keeps {amount(shortage.cached)} that is free, and that a library cannot use."
        yield shortage.cached, f"{fact} Call torch.cuda.empty_cache() before this line."
    yield (
        shortage.idle_in_pools,
        f"The private pools of CUDA graphs or MemPools keep {amount(shortage.idle_in_pools)} idle. "
        'Delete any graph that is no longer needed. With torch.compile, mode="default" makes none.',
    )


def _of_untrained_models(oom: OomContext) -> Iterator[tuple[int, str]]:
    for label, size in oom.breakdown.of_untrained_models.items():
        is_running = any(oom.owners.labels.get(oom.owners.key_of(module) or "") == label for module in oom.call.modules)
        to_come = 0 if is_running else oom.activations_to_come
        if size >= needs.lacking(oom, to_come) and oom.share(size) >= _NOTABLE:
            fact = f"{label} keeps {amount(size)} of activations to train weights that no optimizer has."
            yield size, f"{fact} If you do not use their gradients, call it under torch.no_grad()."


def of_idle_models(oom: OomContext) -> str | None:
    """The step may need them at another point, as it does a teacher or a discriminator."""
    breakdown = oom.breakdown
    labels = {*breakdown.parameters, *breakdown.optimizers} - oom.labels_at_work - {""}
    idle = sorted(filter(breakdown.of_owner, labels), key=lambda label: (-breakdown.of_owner(label), label))
    size = sum(map(breakdown.of_owner, idle))
    if not (oom.labels_at_work or needs.of_building_a_model(oom)) or not idle or not _is_enough(oom, size):
        return None
    holds, it = ("hold", "them") if idle[1:] else ("holds", "it")
    return (
        f"{listing(idle[:_MOST_NAMES], total=len(idle))} {holds} {amount(size)} of weights, gradients or state that "
        f"the failing call does not use. If the program is done with {it}, delete {it} first. If not, the models "
        "leave each other too little room: make them smaller, or keep on the CPU what is not running."
    )


def about_other_processes() -> str:
    tool = "rocm-smi" if torch.version.hip else "nvidia-smi"
    return f"{tool} lists the processes. End any of yours that you do not need, or choose another card."


def _of_other_processes(oom: OomContext) -> Iterator[tuple[int, str]]:
    shortage = oom.shortage
    if shortage.is_limited:
        return
    advice = about_other_processes()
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
    fact = f"`{held.name}` holds {amount(held.size)} in {held.count_of_items:,} similar items, such as {held.example}."
    gathered = "If these are results that you gather, keep .detach().cpu() of each."
    return f"{fact} If the step needs them all, the batch is too large. {gathered}{_if_it_is_not_yours(held)}"


def _about_graphs(held: Held) -> str:
    fact = f"`{held.name}` holds the graphs of {held.count_of_items:,} forward passes, which take {amount(held.size)}."
    verb = "store" if held.is_a_container else "add up"
    return (
        f"{fact} If you need their gradients, call backward() after fewer of them. "
        f"If you need only their values, {verb} .detach() or .item() of each."
    )


def _of_one_variable(oom: OomContext, held: Held) -> Iterator[tuple[int, str]]:
    fact = f"`{held.name}`, {held.example}, takes {amount(held.size)}."
    if not held.is_an_operand:
        advice = "Delete it, or move it to the CPU, if this step does not need it."
    elif oom.call.op in ("cat", "concat", "concatenate"):
        advice = "Each cat makes a longer copy of it. If these are results, gather them on the CPU."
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
