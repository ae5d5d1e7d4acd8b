"""Attributes the memory, and chooses the causes that the breakdown bears out."""

from __future__ import annotations

from ..introspect import failed_call
from ..messages import notes
from ..messages.amounts import amount
from ..runtime import job
from ..samples import Samples
from . import demand, needs, table, waste
from .allocator import blocks_on, has_no_room_to_start, shortage_behind
from .attribution import ROUNDING, Attribution
from .breakdown import OomContext

HEADLINE = "the GPU's memory went to"
_REFUSED = "The card had room for this request, so a limit on this process or an option of the allocator refused it."


def about(failure: BaseException, error: BaseException, samples: Samples) -> str | None:
    """`error` is the failure, or an error that a library has raised from it."""
    if "more than 1EB" in str(failure):
        return "no tensor is that large, so one of this call's sizes is garbage. Look at where they are computed."
    shortage = shortage_behind(failure)
    blocks = None if shortage is None else blocks_on(shortage.gpu)
    if shortage is None or blocks is None:
        has_no_room = shortage is None and has_no_room_to_start(failure)
        return f"the card has no room for CUDA to start. {waste.about_other_processes()}" if has_no_room else None
    with failed_call.examining(failure, error) as call:
        if call.has_gone_on and sum(blocks.sizes.values()) > shortage.allocated * (1 + ROUNDING):
            return None  # the memory is no longer as it was
        attribution = Attribution(call, error, shortage, blocks)
        oom = OomContext(call, shortage, blocks, attribution.breakdown, attribution.owners, attribution.graphs)
        causes, named = _causes(oom, samples)
        rank = [] if (ranks := job.rank_and_size()) is None else ["This is rank {} of {}.".format(*ranks)]
        notes.attach(error, named)
        return "\n".join([HEADLINE, *table.lines(oom), *causes, *_about_expandable_segments(oom), *rank])


def _causes(oom: OomContext, samples: Samples) -> tuple[list[str], notes.SampleInfo | None]:
    """And the samples that they name. There may be none: the table is the answer then."""
    if oom.shortage.has_an_unknown_limit:
        is_fragmented = waste.fragmented_bytes(oom) >= (oom.shortage.asked_for or 0)
        return [_REFUSED, *[waste.about_fragments(oom)] * is_fragmented], None
    if hopeless := needs.of_a_model_that_never_fits(oom):
        return [hopeless], None
    wasted, idle = waste.causes(oom), waste.of_idle_models(oom)
    outsized = samples.outsized_batch(oom.call) if demand.fills_the_card(oom) else None
    if making := (None if wasted else needs.of_loading(oom)) or needs.of_building_a_model(oom):
        found: list[str | None] = [making, *wasted, idle]
    elif outsized is not None:
        return [outsized.text, *wasted], outsized.info
    elif wasted or (idle and oom.stepping is not None):
        found = [*wasted, idle]
    else:
        found = [idle, _of_the_step(oom)]
    return list(filter(None, found)), None


def _of_the_step(oom: OomContext) -> str | None:
    return (
        needs.of_the_optimizers_step(oom)
        or demand.of_one_huge_request(oom)
        or demand.of_checkpointing_that_is_idle(oom)
        or needs.of_weights_that_leave_no_room(oom)
        or demand.of_the_batch(oom)
    )


def _about_expandable_segments(oom: OomContext) -> list[str]:
    """torch suggests it in every such error."""
    if oom.shortage.asked_for is None or oom.shortage.has_an_unknown_limit:
        return []
    if oom.blocks.are_expandable:
        return ["expandable_segments is on already."]
    if oom.shortage.cached < needs.lacking(oom, 0) or needs.of_a_model_that_never_fits(oom):
        return ["expandable_segments will not help: even without fragmentation, this would not fit."]
    if waste.is_fragmented(oom):
        return []
    return [f"expandable_segments will not help unless the step lacks less than {amount(oom.shortage.cached)} in all."]
