"""Takes the census, and chooses the causes that it bears out."""

from __future__ import annotations

from ...explain import failed_call, notes
from ...runtime import job
from ..samples import Samples
from . import demand, evaluation, garbage, needs, table, waste
from .census import Census
from .scene import Scene
from .shortage import amount, blocks_on, shortage_behind

HEADLINE = "the GPU's memory went to"


def about(failure: BaseException, error: BaseException, samples: Samples) -> str | None:
    """`error` is the failure, or an error that a library has raised from it."""
    with garbage.left_alone():
        shortage = shortage_behind(failure)
        blocks = None if shortage is None else blocks_on(shortage.gpu)
        if shortage is None or blocks is None:
            return None
        with failed_call.examining(failure, error) as call:
            census = Census(call, error, shortage, blocks)
            scene = Scene(call, shortage, blocks, census.account, census.optimizers, census.models_at_work())
            causes, named = _causes(scene, samples)
            rank = [] if (ranks := job.rank_and_size()) is None else ["This is rank {} of {}.".format(*ranks)]
            notes.attach(error, named)
            notes.mark_as_said(error, HEADLINE)
            return "\n".join([HEADLINE, *table.lines(scene), *causes, *_about_expandable_segments(scene), *rank])


def _causes(scene: Scene, samples: Samples) -> tuple[list[str], notes.SampleInfo | None]:
    """And the samples that they name."""
    wasted = waste.causes(scene)
    if loading := needs.of_loading(scene):
        return [loading, *wasted], None
    if building := needs.of_building_a_model(scene):
        return [building, *wasted], None
    evaluating = None if wasted else evaluation.cause(scene)
    if not evaluating and (hopeless := needs.of_a_model_that_never_fits(scene)):
        return [hopeless], None
    if wasted:
        return wasted, None
    if scene.stepping is None and (outsized := samples.outsized_batch(scene.call.frames)):
        return [outsized.text, *filter(None, [evaluating])], outsized.info
    found = (
        needs.of_the_optimizers_step(scene)
        or demand.of_one_huge_request(scene)
        or evaluating
        or needs.of_weights_that_leave_no_room(scene)
        or demand.of_the_batch(scene)
    )
    return [found or "No one cause stands out."], None


def _about_expandable_segments(scene: Scene) -> list[str]:
    """torch suggests it in every such error."""
    size = waste.fragmented_bytes(scene)
    if scene.shortage.asked_for is None:
        return []
    if scene.blocks.are_expandable:
        return ["expandable_segments is on already."]
    if size < scene.shortage.shortfall or needs.of_a_model_that_never_fits(scene):
        return ["expandable_segments will not help: even without fragmentation, this would not fit."]
    if waste.is_fragmented(scene):
        return []
    return [f"expandable_segments will not help unless the step lacks less than {amount(size)} in all."]
