"""The likely cause of a bad value. A hint is given only when the data fits it."""

from __future__ import annotations

import re
from typing import Callable, NamedTuple

from ..conditions import Condition, compact
from .modules import Located
from .survey import Survey
from .text import listing, number

PADDING = {-1, -100}


class Evidence(NamedTuple):
    condition: Condition
    survey: Survey
    module: Located | None  # that was running
    layer: Located | None  # that made the logits

    @property
    def size(self) -> int:
        return int(self.condition.high) + 1

    @property
    def all_too_large(self) -> bool:
        return self.survey.least > self.condition.high

    @property
    def all_padding(self) -> bool:
        return bool(self.survey.few) and self.survey.distinct <= PADDING


def _mask_holds_255(e: Evidence) -> str | None:
    if e.survey.few != [255] or e.size > 254:
        return None
    if e.size <= 2 and e.survey.most_valid <= 0:
        return f"This looks like a binary mask stored as 0 and 255. Map 255 to 1: `{e.condition.argument} // 255`."
    if e.condition.ignore is None:
        return "Masks often use 255 for unlabelled pixels. This op cannot ignore them, so leave them out first."
    return "Masks often use 255 for unlabelled pixels. To leave them out of the loss, pass ignore_index=255."


def _padding_is_not_ignored(e: Evidence) -> str | None:
    if not e.all_padding:
        return None
    padding, ignored = e.survey.value, e.condition.ignore
    if ignored is None:
        return f"{padding} looks like padding, which this op cannot ignore. Leave those positions out first."
    return (
        f"{padding} looks like padding, but ignore_index is {ignored}. "
        f"Make them the same: pass ignore_index={padding}, or pad with {ignored}."
    )


def _labels_start_at_one(e: Evidence) -> str | None:
    if e.survey.few == [e.size] and e.survey.least_valid > 0:
        return (
            f"The largest label is exactly {e.size} and none is 0, so they may start at 1. "
            "Classes start at 0: subtract 1 from the labels."
        )
    return None


def _is_a_longer_range(e: Evidence) -> bool:
    """Whether the bad labels continue the valid ones, as opposed to being a few unrelated ids."""
    survey = e.survey
    if not e.all_too_large or survey.most > max(1000 * e.size, 10**6):
        return False
    if not survey.few or 2 * len(survey.few) > survey.most + 1 - e.size:
        return True
    the_same_few_repeat = survey.count >= 3 * len(survey.few)
    return survey.most < 2 * e.size and not the_same_few_repeat


def _too_few_classes(e: Evidence) -> str | None:
    if not _is_a_longer_range(e):
        return None
    needed = e.survey.most + 1
    if e.condition.kind == "class":
        return f"Set num_classes to cover every label ({needed} or more)."
    layer = e.layer.name if e.layer else "the model's last layer"
    hint = f"The class count is the width of the logits. Give {layer} one output for every class ({needed} or more)."
    if e.layer and e.layer.root.endswith("Classification"):
        hint += " In transformers, set num_labels."
    return hint


def _stray_labels(e: Evidence) -> str | None:
    if not e.survey.few or e.condition.high == float("inf"):
        return None
    return (
        f"The only bad labels are {listing([number(value) for value in e.survey.few])}. "
        if len(e.survey.few) > 1
        else f"The only bad label is {e.survey.value}. "
    ) + f"If labels are ids with gaps, map them to 0 to {e.size - 1}; otherwise find those samples in the data."


def _no_room_for_the_blank(e: Evidence) -> str | None:
    if e.survey.few != [e.size]:
        return None
    return f"The blank takes up one class. Give the last layer one more output ({e.size + 1})."


def _lengths_cover_padding(e: Evidence) -> str | None:
    return f"{e.survey.value} looks like padding. Leave it out of target_lengths." if e.all_padding else None


def _labels_used_as_ids(e: Evidence) -> str | None:
    if not e.all_padding:
        return None
    return (
        f"{e.survey.value} usually marks ignored labels, so labels may have been passed as input ids. "
        "Replace it with the pad id before the lookup."
    )


def _counts_past_the_end(e: Evidence) -> bool:
    ids, position = e.condition.values, e.survey.position
    if not position or position[-1] < 2:
        return False
    run = ids[position[:-1]][max(0, position[-1] - 16) : position[-1] + 1].tolist()
    return bool(run == list(range(e.size + 1 - len(run), e.size + 1)))


def _sequence_is_too_long(e: Evidence) -> str | None:
    name = e.module.path.rpartition(".")[2].lower() if e.module else ""
    holds_positions = re.search(r"(^|_)(wpe|pos|posemb|posembed|position\w*)($|_)", name)
    if not (e.all_too_large and (holds_positions or _counts_past_the_end(e))):
        return None
    return (
        f"These look like positions: the sequence is longer than the position table ({e.size} rows). "
        "Truncate the input, and when generating, count the new tokens too."
    )


def _vocabulary_outgrew_the_table(e: Evidence) -> str | None:
    if not e.all_too_large or e.survey.most >= e.size + max(e.size // 10, 16):
        return None
    return (
        "The ids lie just past the end, as when tokens are added to a tokenizer. Call "
        f"model.resize_token_embeddings(len(tokenizer)), or give the embedding {e.survey.most + 1} rows or more."
    )


def _table_is_too_small(e: Evidence) -> str | None:
    if not e.all_too_large:
        return None
    return (
        f"The embedding needs one row per id ({e.survey.most + 1} or more). "
        "Check that the ids come from the vocabulary that it was built for."
    )


def _edge_past_the_last_node(e: Evidence) -> str | None:
    lists_rows = e.condition.dim == 0 and sum(size > 1 for size in compact(e.condition.values).shape) <= 1
    if not (e.all_too_large and lists_rows):
        return None
    return (
        f"If these are graph edges, one points past the last node: they need {e.survey.most + 1} rows, and there "
        f"are {e.size}. Check the node count, and renumber the edges after filtering or batching."
    )


def _negative_index(e: Evidence) -> str | None:
    if e.condition.low == 0 and e.survey.most < 0:
        return "Unlike x[...], this op does not count from the end. Mask out padding, or add the size to the index."
    return None


def _not_finite(e: Evidence) -> str | None:
    if not e.survey.not_finite:
        return None
    return (
        "NaN and inf are made upstream. Usual causes: an overflow in half precision, a temperature near 0, "
        "a fully masked row before softmax, or a diverged model."
    )


def _logits_given_to_bce(e: Evidence) -> str:
    return "These look like logits. Use BCEWithLogitsLoss (binary_cross_entropy_with_logits), which takes them as is."


def _probabilities_stored_as_bytes(e: Evidence) -> str | None:
    return "This looks like a mask stored as 0 and 255. Divide it by 255." if e.survey.few == [255] else None


def _logits_given_to_multinomial(e: Evidence) -> str:
    return "If these are logits or log-probabilities, apply softmax first."


def _row_is_masked_out(e: Evidence) -> str:
    return "There is nothing to draw from that row. Look upstream for a mask or a filter that removes every choice."


_LABEL_HINTS = (_mask_holds_255, _padding_is_not_ignored, _labels_start_at_one, _too_few_classes, _stray_labels)
_HINTS: dict[str, tuple[Callable[[Evidence], str | None], ...]] = {
    "label": _LABEL_HINTS,
    "ctc_label": (_no_room_for_the_blank, _lengths_cover_padding, _too_few_classes),
    "class": _LABEL_HINTS,
    "any_class": (_padding_is_not_ignored,),
    "id": (_labels_used_as_ids, _sequence_is_too_long, _vocabulary_outgrew_the_table, _table_is_too_small),
    "index": (_edge_past_the_last_node, _negative_index),
    "prediction": (_not_finite, _logits_given_to_bce),
    "probability": (_not_finite, _probabilities_stored_as_bytes),
    "weight": (_not_finite, _logits_given_to_multinomial),
    "row_weight": (_row_is_masked_out,),
    "not_negative": (_not_finite,),
}


def hint(evidence: Evidence) -> str | None:
    """The first cause that fits, most specific first."""
    return next(filter(None, (fits(evidence) for fits in _HINTS.get(evidence.condition.kind, ()))), None)
