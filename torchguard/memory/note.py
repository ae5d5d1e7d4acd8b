"""Attributes the memory, and chooses the causes that the breakdown bears out."""

from __future__ import annotations

from ..introspect import failed_call, heap
from ..messages import notes
from ..runtime import job
from ..samples import Samples
from . import demand, evaluation, needs, table, waste
from .allocator import amount, blocks_on, shortage_behind
from .attribution import Attribution
from .breakdown import OomContext

HEADLINE = "the GPU's memory went to"


def about(failure: BaseException, error: BaseException, samples: Samples) -> str | None:
    """`error` is the failure, or an error that a library has raised from it."""
    with heap.collector_off():
        shortage = shortage_behind(failure)
        blocks = None if shortage is None else blocks_on(shortage.gpu)
        if shortage is None or blocks is None:
            return None
        with failed_call.examining(failure, error) as call:
            attribution = Attribution(call, error, shortage, blocks)
            oom = OomContext(
                call, shortage, blocks, attribution.breakdown, attribution.optimizers, attribution.models_at_work()
            )
            causes, named = _causes(oom, samples)
            rank = [] if (ranks := job.rank_and_size()) is None else ["This is rank {} of {}.".format(*ranks)]
            notes.attach(error, named)
            notes.mark_as_said(error, HEADLINE)
            return "\n".join([HEADLINE, *table.lines(oom), *causes, *_about_expandable_segments(oom), *rank])


def _causes(oom: OomContext, samples: Samples) -> tuple[list[str], notes.SampleInfo | None]:
    """And the samples that they name."""
    wasted = waste.causes(oom)
    if loading := needs.of_loading(oom):
        return [loading, *wasted], None
    if building := needs.of_building_a_model(oom):
        return [building, *wasted], None
    evaluating = None if wasted else evaluation.cause(oom)
    if not evaluating and (hopeless := needs.of_a_model_that_never_fits(oom)):
        return [hopeless], None
    if wasted:
        return wasted, None
    if oom.stepping is None and (outsized := samples.outsized_batch(oom.call.frames)):
        return [outsized.text, *filter(None, [evaluating])], outsized.info
    found = (
        needs.of_the_optimizers_step(oom)
        or demand.of_one_huge_request(oom)
        or evaluating
        or needs.of_weights_that_leave_no_room(oom)
        or demand.of_the_batch(oom)
    )
    return [found or "No one cause stands out."], None


def _about_expandable_segments(oom: OomContext) -> list[str]:
    """torch suggests it in every such error."""
    size = waste.fragmented_bytes(oom)
    if oom.shortage.asked_for is None:
        return []
    if oom.blocks.are_expandable:
        return ["expandable_segments is on already."]
    if size < oom.shortage.shortfall or needs.of_a_model_that_never_fits(oom):
        return ["expandable_segments will not help: even without fragmentation, this would not fit."]
    if waste.is_fragmented(oom):
        return []
    return [f"expandable_segments will not help unless the step lacks less than {amount(size)} in all."]
