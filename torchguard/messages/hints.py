"""The likely cause of a bad value. A hint is given only when the data fits it."""

from __future__ import annotations

from typing import Callable, NamedTuple

from ..introspect.modules import Located
from .finding import Finding, Requirement, ValueStats
from .kinds import Kind
from .text import listing, number

PADDING = {-1, -100}
TO_FIND_THE_OP = 'To find the op that made it, rerun with finite="op" (`torchguard run --finite op`).'
TO_FIND_ALL = "torchguard.scan(loader, step) finds all such samples in one pass."
_UNLIKELY = 0.04  # the chance of a batch with no label 0, if the labels do start at 0
_SMALLEST_VOCABULARY = 5000
_MOST_STRAYS = 0.05  # as a share of the samples
_FEWEST_OF_A_CLASS = 5


class Clues(NamedTuple):
    requirement: Requirement
    stats: ValueStats
    module: Located | None  # that was running
    layer: Located | None  # that made the logits
    finding: Finding

    @property
    def size(self) -> int:
        return int(self.requirement.high) + 1

    @property
    def all_too_large(self) -> bool:
        return self.stats.least > self.requirement.high

    @property
    def all_padding(self) -> bool:
        return bool(self.stats.few) and self.stats.distinct <= PADDING


def _mask_holds_255(clues: Clues) -> str | None:
    if clues.stats.few != [255] or clues.size > 254:
        return None
    if clues.size <= 2 and clues.stats.most_valid <= 0:
        return (
            f"This looks like a binary mask stored as 0 and 255. Map 255 to 1: `{clues.requirement.argument} // 255`."
        )
    if clues.requirement.ignore is None:
        return "Masks often use 255 for unlabelled pixels. This op cannot ignore them, so leave them out first."
    return "Masks often use 255 for unlabelled pixels. To leave them out of the loss, pass ignore_index=255."


def _padding_is_not_ignored(clues: Clues) -> str | None:
    if not clues.all_padding:
        return None
    padding, ignored = clues.stats.value, clues.requirement.ignore
    if ignored is None:
        return f"{padding} looks like padding, which this op cannot ignore. Leave those positions out first."
    return (
        f"{padding} looks like padding, but ignore_index is {ignored}. "
        f"Make them the same: pass ignore_index={padding}, or pad with {ignored}."
    )


def _mask_was_blended(clues: Clues) -> str | None:
    """Interpolating between a class and 255 leaves a thin border of values in between."""
    stats, is_spatial = clues.stats, clues.finding.tensor.dim() >= 4
    has_255 = stats.most == 255 or (clues.requirement.ignore == 255 and (stats.ignored > 0 or stats.count is None))
    if not (is_spatial and clues.all_too_large and clues.size <= 128 and 160 <= stats.most <= 255 and has_255):
        return None
    if (stats.count or 0) > 0.6 * clues.finding.size:
        return None
    return (
        "These look like blends of a class and 255, as when a mask is resized bilinearly. "
        'Resize masks with nearest (mode="nearest", or InterpolationMode.NEAREST).'
    )


def _labels_hold_an_added_token(clues: Clues) -> str | None:
    if not (
        clues.size >= _SMALLEST_VOCABULARY
        and clues.stats.few
        and clues.all_too_large
        and clues.stats.most < clues.size + 1000
    ):
        return None
    return (
        f"{clues.stats.value} lies just past the vocabulary, as a token does that was added to the tokenizer. "
        "If it is padding, mask it with -100 in the labels. "
        "Otherwise call model.resize_token_embeddings(len(tokenizer))."
    )


def _detector_counts_the_background(clues: Clues) -> str | None:
    if not (clues.all_too_large and clues.finding.came_through("torchvision/models/detection/")):
        return None
    layer = f" That sets the width of {clues.layer.name}." if clues.layer else ""
    return (
        "A detector's num_classes includes the background, which is label 0: "
        f"pass num_classes={clues.stats.most + 1} or more.{layer}"
    )


def _labels_start_at_one(clues: Clues) -> str | None:
    if clues.stats.few != [clues.size] or not clues.stats.least_valid > 0 or clues.stats.count is None:
        return None
    if (1 - 1 / clues.size) ** clues.stats.valid < _UNLIKELY if clues.size > 1 else clues.stats.valid == 0:
        return (
            f"The largest label is exactly {clues.size} and none is 0, so they may start at 1. "
            "Classes start at 0: subtract 1 from the labels."
        )
    if _is_alone(clues):
        return None
    return (
        f"The largest label is exactly {clues.size}. Either the labels count from 1, or there is one class more "
        "than the model has; this batch is too small to tell. See whether any label in the dataset is 0."
    )


def _is_alone(clues: Clues) -> bool:
    """One bad label among many valid ones says little about the others."""
    return clues.stats.count == 1 and clues.stats.valid >= 7


def _is_a_longer_range(clues: Clues) -> bool:
    """Whether the bad labels continue the valid ones, as opposed to being a few unrelated ids."""
    stats = clues.stats
    if _is_alone(clues) or not clues.all_too_large or stats.most > max(1000 * clues.size, 10**6):
        return False
    if not stats.few or 2 * len(stats.few) > stats.most + 1 - clues.size:
        return True
    the_same_few_repeat = (stats.count or 0) >= 3 * len(stats.few)
    return stats.most < 2 * clues.size and not the_same_few_repeat


def _too_few_classes(clues: Clues) -> str | None:
    if not _is_a_longer_range(clues):
        return None
    needed = clues.stats.most + 1
    if clues.requirement.kind is Kind.CLASS or (clues.requirement.kind is Kind.INDEX and not clues.layer):
        return f"Set num_classes to cover every label ({needed} or more)."
    layer = clues.layer.name if clues.layer else "the model's last layer"
    hint = f"The class count is the width of the logits. Give {layer} one output for every class ({needed} or more)."
    if clues.requirement.kind is Kind.INDEX and clues.finding.line_mentions("num_classes"):
        hint += " Raise num_classes to match."
    if clues.layer and clues.layer.model.endswith("Classification"):
        hint += " In transformers, set num_labels."
    return hint


def _stray_labels(clues: Clues) -> str | None:
    if not clues.stats.few or clues.requirement.high == float("inf"):
        return None
    if _is_alone(clues):
        return f"One label in {clues.finding.size:,} suggests a stray sample. {TO_FIND_ALL}"
    return (
        f"The only bad labels are {listing([number(value) for value in clues.stats.few])}. "
        if len(clues.stats.few) > 1
        else f"The only bad label is {clues.stats.value}. "
    ) + f"If labels are ids with gaps, map them to 0 to {clues.size - 1}. Otherwise they are strays. {TO_FIND_ALL}"


def _no_room_for_the_blank(clues: Clues) -> str | None:
    if clues.stats.few != [clues.size]:
        return None
    return f"The blank takes up one class. Give the last layer one more output ({clues.size + 1})."


def _lengths_cover_padding(clues: Clues) -> str | None:
    return f"{clues.stats.value} looks like padding. Leave it out of target_lengths." if clues.all_padding else None


def _labels_used_as_ids(clues: Clues) -> str | None:
    if not clues.all_padding:
        return None
    return (
        f"{clues.stats.value} usually marks ignored labels, so labels may have been passed as input ids. "
        "Replace it with the pad id before the lookup."
    )


def _sequence_is_too_long(clues: Clues) -> str | None:
    if not clues.finding.concerns_positions:
        return None
    return (
        f"These look like positions: the sequence is longer than the position table ({clues.size} rows). "
        "Truncate the input, and when generating, count the new tokens too."
    )


def _vocabulary_outgrew_the_table(clues: Clues) -> str | None:
    if not clues.all_too_large or clues.stats.most >= clues.size + max(clues.size // 10, 16):
        return None
    return (
        "The ids lie just past the end, as when tokens are added to a tokenizer. Call "
        f"model.resize_token_embeddings(len(tokenizer)), or give the embedding {clues.stats.most + 1} rows or more."
    )


def _table_is_too_small(clues: Clues) -> str | None:
    if not clues.all_too_large:
        return None
    return (
        f"The embedding needs one row per id ({clues.stats.most + 1} or more). "
        "Check that the ids come from the vocabulary that it was built for."
    )


def _layer_kept_another_graph(clues: Clues) -> str | None:
    running = (
        vars(module) for module in (reference() for reference in clues.finding.call_site.modules) if module is not None
    )
    if not any(layer.get("cached") is True and layer.get("_cached_edge_index") is not None for layer in running):
        return None
    return (
        "This layer has cached=True, so it uses the edges of the first graph that it saw, whatever you pass. "
        "Set cached=False unless the graph never changes."
    )


def _edge_past_the_last_node(clues: Clues) -> str | None:
    if not (clues.all_too_large and clues.finding.concerns_edges):
        return None
    return (
        f"If these are graph edges, one points past the last node: they need {clues.stats.most + 1} rows, and there "
        f"are {clues.size}. Check the node count, and renumber the edges after filtering or batching."
    )


def _negative_index(clues: Clues) -> str | None:
    if clues.requirement.low == 0 and clues.stats.most < 0:
        return "Unlike x[...], this op does not count from the end. Mask out padding, or add the size to the index."
    return None


def _padding_was_not_declared(clues: Clues) -> str | None:
    if not clues.all_padding:
        return None
    padding = clues.stats.value
    if clues.requirement.ignore is not None:
        return f"{padding} looks like padding, but the value that is ignored here is {clues.requirement.ignore}."
    return (
        f"{padding} looks like padding. Leave those positions out or, if the kernel skips them, pass ignore={padding}."
    )


def _not_finite(clues: Clues) -> str | None:
    if not clues.stats.not_finite:
        return None
    return (
        "NaN and inf are made upstream. Usual causes: an overflow in half precision, a temperature near 0, "
        f"a fully masked row before softmax, or a diverged model. {TO_FIND_THE_OP}"
    )


def _logits_given_to_bce(clues: Clues) -> str:
    return "These look like logits. Use BCEWithLogitsLoss (binary_cross_entropy_with_logits), which takes them as is."


def _probabilities_stored_as_bytes(clues: Clues) -> str | None:
    return "This looks like a mask stored as 0 and 255. Divide it by 255." if clues.stats.few == [255] else None


def _logits_given_to_multinomial(clues: Clues) -> str:
    return "If these are logits or log-probabilities, apply softmax first."


def _row_is_masked_out(clues: Clues) -> str:
    return "There is nothing to draw from that row. Look upstream for a mask or a filter that removes every choice."


def _offsets_are_ends(clues: Clues) -> str | None:
    if clues.requirement.argument != "offs":
        return None
    return (
        "Each offset is the end of a group. Count the rows of each group after any dropping or padding, and sum those."
    )


def _sparse_size_is_too_small(clues: Clues) -> str | None:
    if not clues.all_too_large:
        return "Sparse indices do not count from the end. Leave padding out." if clues.stats.most < 0 else None
    return f"Make that dimension {clues.stats.most + 1} or more, or renumber the indices from 0."


def _boxes_lack_an_image_column(clues: Clues) -> str:
    return (
        "The first column of a box is the index of its image in this batch, and the corners follow. "
        "Or pass a list with one [boxes, 4] tensor for each image."
    )


def _pivots_start_at_zero(clues: Clues) -> str:
    if clues.stats.few == [0]:
        return "Pivots from SciPy count from 0: add 1."
    return "Pass the pivots that lu_factor returned with this matrix."


def _always(advice: str) -> Callable[[Clues], str]:
    return lambda _: advice


_LABEL_HINTS = (
    _mask_holds_255,
    _padding_is_not_ignored,
    _mask_was_blended,
    _labels_hold_an_added_token,
    _detector_counts_the_background,
    _labels_start_at_one,
    _too_few_classes,
    _stray_labels,
)
_HINTS: dict[Kind, tuple[Callable[[Clues], str | None], ...]] = {
    Kind.LABEL: _LABEL_HINTS,
    Kind.FUSED_LABEL: _LABEL_HINTS,
    Kind.CTC_LABEL: (_no_room_for_the_blank, _lengths_cover_padding, _too_few_classes),
    Kind.CLASS: _LABEL_HINTS,
    Kind.ANY_CLASS: (_padding_is_not_ignored,),
    Kind.ID: (_labels_used_as_ids, _sequence_is_too_long, _vocabulary_outgrew_the_table, _table_is_too_small),
    Kind.INDEX: (_sequence_is_too_long, _layer_kept_another_graph, _edge_past_the_last_node, _negative_index),
    Kind.STATED_INDEX: (_padding_was_not_declared,),
    Kind.PREDICTION: (_not_finite, _logits_given_to_bce),
    Kind.PROBABILITY: (_not_finite, _probabilities_stored_as_bytes),
    Kind.WEIGHT: (_not_finite, _logits_given_to_multinomial),
    Kind.ROW_WEIGHT: (_row_is_masked_out,),
    Kind.BAG_COUNT: (_always("Pass offsets=[0] for one bag, or leave the ids out too."),),
    Kind.OFFSET: (_offsets_are_ends,),
    Kind.ORDER: (_always("Offsets are running totals. If these are sizes, pass their cumsum."),),
    Kind.ALIGNMENT: (_always("Pad each group with zeros to that multiple."),),
    Kind.SPARSE_INDEX: (_sparse_size_is_too_small,),
    Kind.BOX_IMAGE: (_boxes_lack_an_image_column,),
    Kind.PIVOT: (_pivots_start_at_zero,),
    Kind.BLOCK_PIVOT: (_always("Pass the pivots that ldl_factor returned with this matrix."),),
    Kind.NOT_NEGATIVE: (_not_finite,),
}


def hint(finding: Finding, *, may_blame_strays: bool = True) -> str | None:
    """The first cause that fits, most specific first."""
    assert finding.stats is not None
    clues = Clues(finding.requirement, finding.stats, finding.module, finding.layer, finding)
    fitting = _HINTS.get(finding.requirement.kind, ())
    if finding.requirement.kind is Kind.INDEX and finding.concerns_labels:
        fitting = _LABEL_HINTS
    return next(filter(None, (fits(clues) for fits in fitting if may_blame_strays or fits is not _stray_labels)), None)


def _a_class_is_missing(clues: Clues, share: float) -> str | None:
    """The bad labels continue the valid ones, and are about as common as a class is."""
    stats = clues.stats
    if not (clues.finding.concerns_labels and stats.least == clues.size):
        return None
    extra_classes = stats.most + 1 - clues.size
    has_gaps = bool(stats.few) and 2 * len(stats.few) <= extra_classes
    if has_gaps or share < min(_MOST_STRAYS, extra_classes / (stats.most + 1) / 4):
        return None
    if stats.few == [clues.size] and stats.least_valid > 0 and stats.valid >= 5 * clues.size:
        return "No label is 0, so they may start at 1. Classes start at 0: subtract 1 from the labels."
    special = _labels_hold_an_added_token(clues) or _detector_counts_the_background(clues)
    return special or f"A class is missing: give the model {stats.most + 1} outputs or more."


def hint_for_a_dataset(finding: Finding, bad_samples: int, samples: int) -> str | None:
    """The finding's survey covers all the bad samples. Their share tells what one batch could not."""
    assert finding.stats is not None
    clues = Clues(finding.requirement, finding.stats, finding.module, finding.layer, finding)
    share, usual = bad_samples / samples, hint(finding, may_blame_strays=False)
    cause = _a_class_is_missing(clues, share)
    if bad_samples >= _FEWEST_OF_A_CLASS and (cause or share >= _MOST_STRAYS):
        cause = cause or usual or "Map or ignore these values."
        return f"{share:.1%} of the samples are too many for strays. {cause}"
    verdict = "are strays. Mend them, or drop them" if bad_samples > 1 else "is a stray. Mend it, or drop it"
    strays = f"{bad_samples:,} of {samples:,} {verdict}."
    is_a_mask = finding.concerns_labels and finding.size > 1 and (_mask_holds_255(clues) or _mask_was_blended(clues))
    has_its_own_cause = is_a_mask or finding.concerns_positions or finding.stats.not_finite
    return f"{strays} {usual}" if has_its_own_cause and usual else strays
