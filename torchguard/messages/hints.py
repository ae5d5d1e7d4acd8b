"""What to do about a bad value, for an error and for `scan`.

Ignoring a value, adding classes or cutting a text also silences a fault. So where the data can be read in several
ways, a hint gives each reading with its own cure. `tests/messages/test_advice.py` follows every one.
"""

from __future__ import annotations

import inspect
from typing import Callable, NamedTuple, Optional

from ..introspect.objects import attribute
from ..runtime import stack
from ..state import policy
from .finding import Finding, ValueStats
from .kinds import Kind
from .text import listing, number

TO_FIND_THE_OP = 'To find the op that made it, rerun with finite="op" (`torchguard run --finite op`).'
WAS_LOADED = (
    "The sample already held it when it was loaded. Either the value is missing in the data, or the code that loads "
    "it has made it, as by dividing by 0."
)
TO_FIND_ALL = "torchguard.scan(loader, step) finds all such samples."
_RENUMBER = "renumber the classes from 0, with an output for each"
_NAN_AS_AN_INTEGER = (-(2**63), -(2**31))
_UNLIKELY = 0.04  # the chance of so many labels without a 0, if they do start at 0
_RARE = 0.05  # as a share of the samples
_MOST_ADDED_TOKENS = 1000
_MOST_CLASSES = 1000  # more are a vocabulary
_MOST_CLASSES_SHOWN = 12
_ROUNDING = 1e-2


class Clues(NamedTuple):
    finding: Finding
    stats: ValueStats

    @property
    def size(self) -> int:
        return int(self.finding.requirement.high) + 1

    @property
    def all_too_large(self) -> bool:
        return self.stats.least > self.finding.requirement.high

    @property
    def is_rare(self) -> bool:
        share = self.finding.share_of_samples
        return self.stats.count == 1 and self.stats.valid >= 7 if share is None else share < _RARE

    @property
    def leave_it_out(self) -> str:
        if self.stats.count and not self.stats.valid and self.finding.requirement.ignore is not None:
            return f"{self._way_to_ignore_it}, and compute no loss where that leaves no label, as it does here"
        return self._way_to_ignore_it

    @property
    def _way_to_ignore_it(self) -> str:
        """A library's call takes no argument of the user's, and an op ignores only one value."""
        requirement, sites = self.finding.requirement, self.finding.call_site.sites()
        if requirement.ignore is None:
            return "leave those positions out before this call"
        is_the_users_call = requirement.kind is Kind.LABEL and bool(sites) and not stack.is_installed(sites[0].file)
        if is_the_users_call and requirement.ignore == -100 and self.stats.count and not self.stats.ignored:
            return f"pass ignore_index={self.stats.value}"
        return f"replace it with {requirement.ignore} in the labels"

    def widen_to(self, classes: float) -> str:
        finding, layer = self.finding, self.finding.layer
        if finding.requirement.kind is Kind.CLASS or (finding.requirement.kind is Kind.INDEX and not layer):
            return f"set num_classes to {classes}"
        if layer and layer.model.endswith("Classification"):  # as the models of transformers are called
            return f"set num_labels to {classes}"
        also = finding.requirement.kind is Kind.INDEX and finding.line_mentions("num_classes")
        return f"give {layer.name if layer else 'the last layer'} {classes} outputs{', and raise num_classes' * also}"


def _was_nan(clues: Clues) -> str | None:
    if clues.stats.value not in _NAN_AS_AN_INTEGER:
        return None
    return "That is what NaN becomes as an integer. Look for a missing value in the data, such as an empty cell."


def _has_one_output(clues: Clues) -> str | None:
    if clues.size != 1 or clues.stats.few != [1] or clues.finding.requirement.kind is not Kind.LABEL:
        return None
    return (
        f"With one class, this loss is always 0. For labels of 0 and 1, {clues.widen_to(2)}, or use BCEWithLogitsLoss."
    )


def _dataset_has_more_classes(clues: Clues) -> str | None:
    classes = clues.finding.classes
    if not (clues.all_too_large and clues.stats.most < len(classes)):
        return None
    names = listing([f'"{name}"' for name in classes[:_MOST_CLASSES_SHOWN]], total=len(classes))
    return (
        f"The dataset has {len(classes):,} classes, one for each folder: {names}. If a folder is not a class, move it "
        f"away. If all are, {clues.widen_to(len(classes))}."
    )


def _binary_mask_was_smoothed(clues: Clues) -> str | None:
    stats = clues.stats
    if clues.size > 2 or stats.most != 255 or not 0 < stats.least < 255 or len(clues.finding.shape) < 2:
        return None
    return "If this is a mask of 0 and 255 that resizing or JPEG has smoothed, threshold it: (mask > 127).long()."


def _mask_was_resized(clues: Clues) -> str | None:
    if not clues.stats.lies_on_edges:
        return None
    return (
        "The bad values lie along the edges between regions, as in a mask that was resized with interpolation or saved "
        'as a JPEG. Resize masks with nearest (mode="nearest", or Image.NEAREST), and store them as PNG.'
    )


def _label_is_255(clues: Clues) -> str | None:
    if clues.stats.few != [255] or clues.size > 254:
        return None
    unlabelled = f"If 255 means unlabelled, {clues.leave_it_out}."
    if clues.size <= 2 and clues.stats.most_valid <= 0:
        return f"If this is a binary mask that is stored as 0 and 255, divide it by 255. {unlabelled}"
    return f"{unlabelled} If it is a class, {_RENUMBER}."


def _label_is_minus_100(clues: Clues) -> str | None:
    if clues.stats.few != [-100]:
        return None
    return f"-100 marks a label that is to be left out, but this call does not ignore it: {clues.leave_it_out}."


def _label_is_minus_1(clues: Clues) -> str | None:
    if clues.stats.few != [-1]:
        return None
    return (
        f"If -1 is a class, as in labels of -1 and +1, {_RENUMBER}. "
        f"If it marks padding or an unlabelled sample, {clues.leave_it_out}."
    )


def _is_a_language_models_vocabulary(clues: Clues) -> bool:
    running = (reference() for reference in clues.finding.call_site.modules)
    return any(
        inspect.getattr_static(type(model), "resize_token_embeddings", None) is not None
        and attribute(attribute(model, "config"), "vocab_size") == clues.size
        for model in running
    )


def _token_is_past_the_vocabulary(clues: Clues) -> str | None:
    if not (clues.all_too_large and _is_a_language_models_vocabulary(clues)):
        return None
    if clues.stats.most >= clues.size + _MOST_ADDED_TOKENS:
        return "The ids lie far past the model's vocabulary. Check that the tokenizer is the one that belongs to it."
    added = "If tokens were added to the tokenizer, call model.resize_token_embeddings(len(tokenizer))."
    if clues.finding.concerns_labels:
        return f"If {clues.stats.value} is the pad token, {clues.leave_it_out}. {added}"
    return f"{added} If none were, check that the tokenizer is the one that belongs to the model."


def _detector_counts_the_background(clues: Clues) -> str | None:
    if not (clues.all_too_large and clues.finding.came_through("torchvision/models/detection/")):
        return None
    most = clues.stats.most
    return (
        f"A detector's num_classes includes the background, which is label 0. If {most} is a class, pass "
        f"num_classes={most + 1}. If it is a mistake, correct it in the data."
    )


def _has_no_zero(clues: Clues) -> bool:
    """And the one bad value is the one that counting from 1 would give. Most texts lack the token 0 anyway."""
    stats, size = clues.stats, clues.size
    is_telling = size > 1 and (1 - 1 / size) ** stats.valid < _UNLIKELY
    may_count_from_one = is_telling or (size <= _MOST_CLASSES and not clues.is_rare)
    return stats.few == [size] and stats.count is not None and stats.least_valid > 0 and may_count_from_one


def _labels_start_at_one(clues: Clues) -> str | None:
    if not _has_no_zero(clues):
        return None
    return (
        "No label in a failing batch is 0. If none in the dataset is, they start at 1, so subtract 1 from all. "
        f"Otherwise, if {clues.size} is a class, {clues.widen_to(clues.size + 1)}."
    )


def _continues_the_range(clues: Clues) -> bool:
    """As opposed to being a few unrelated numbers."""
    stats = clues.stats
    return clues.all_too_large and (not stats.few or 2 * len(stats.few) > stats.most + 1 - clues.size)


def _label_is_rare(clues: Clues) -> str | None:
    if not (clues.is_rare and clues.stats.few):
        return None
    cure = clues.widen_to(clues.stats.most + 1) if _continues_the_range(clues) else _RENUMBER
    values = listing([number(value) for value in clues.stats.few], "or")
    is_from_a_loader = clues.finding.sample_info is not None and bool(clues.finding.sample_info.facts)
    text = f"If {values} is a mistake, correct it in the data. If it is a rare class, {cure}."
    if clues.stats.few == [clues.size] and clues.stats.least_valid > 0 and clues.size <= _MOST_CLASSES:
        text += " If the dataset has no label 0, subtract 1 from all."
    return f"{text} {TO_FIND_ALL}" if is_from_a_loader else text


def _labels_go_beyond_the_classes(clues: Clues) -> str | None:
    stats = clues.stats
    if len(stats.few) == 1:
        cure = clues.widen_to(stats.value + 1) if _continues_the_range(clues) else _RENUMBER
        return (
            f"If {stats.value} is a class, {cure}. If it marks padding or an unlabelled sample, {clues.leave_it_out}."
        )
    if _continues_the_range(clues):
        return (
            f"If each number up to {stats.most} is a class, {clues.widen_to(stats.most + 1)}, or more if the dataset "
            "has larger labels. If they are ids with gaps, renumber them from 0."
        )
    return f"If these are ids of classes, {_RENUMBER}." if stats.few else None


def _no_room_for_the_blank(clues: Clues) -> str | None:
    if clues.stats.few != [clues.size]:
        return None
    return f"The blank takes up one class. If {clues.size} is a label, {clues.widen_to(clues.size + 1)}."


def _id_is_padding(clues: Clues) -> str | None:
    if clues.stats.few == [-100]:
        return "-100 marks a label that is to be left out. If labels serve as inputs here, put the pad id in its place."
    if clues.stats.few == [-1]:
        return "If -1 marks padding or an unknown value, give that an id and a row of its own. Ids cannot be negative."
    return None


def _model_has_no_such_segment(clues: Clues) -> str | None:
    if not (clues.size == 1 and clues.all_too_large and clues.finding.line_mentions("token_type_ids")):
        return None
    return (
        "This model has one type of segment, so check that the tokenizer is the one that belongs to it. "
        "If it is, leave out token_type_ids."
    )


def _sequence_is_too_long(clues: Clues) -> str | None:
    if not clues.finding.concerns_positions:
        return None
    rows = clues.stats.most + 1
    return (
        f"If these are positions, the sequence is {rows - clues.size:,} too long for the table: split or truncate it, "
        f"and count generated tokens too. If they are ids, the table needs {rows} rows or more."
    )


def _ids_go_beyond_the_table(clues: Clues) -> str | None:
    if not clues.all_too_large:
        return None
    return (
        f"If each number up to {clues.stats.most} is an id, the embedding needs {clues.stats.most + 1} rows or more. "
        "If they have gaps, or come from another vocabulary, map them to its rows."
    )


def _layer_kept_another_graph(clues: Clues) -> str | None:
    running = (reference() for reference in clues.finding.call_site.modules)
    if not any(
        attribute(layer, "cached") is True and vars(layer).get("_cached_edge_index") is not None for layer in running
    ):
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
        + " If the nodes are numbered from 1, subtract 1 in every graph."
        * (clues.stats.few == [clues.size])
    )


def _negative_index(clues: Clues) -> str | None:
    if clues.finding.requirement.low != 0 or not -clues.size <= clues.stats.least <= clues.stats.most < 0:
        return None
    return (
        f"Unlike x[...], this op does not count from the end. If {clues.stats.value} is meant to, add {clues.size} to "
        "it. If it is padding, leave those positions out."
    )


def _not_finite(clues: Clues) -> str | None:
    if not clues.stats.not_finite:
        return None
    if clues.finding.sample_info is not None and clues.finding.sample_info.samples:
        return WAS_LOADED
    fact = "Either it is a missing value in the data, or an earlier op has made it."
    return fact if policy.enclosing().finite is policy.FiniteLevel.OP else f"{fact} {TO_FIND_THE_OP}"


def _logits_given_to_bce(clues: Clues) -> str | None:
    if clues.stats.least > -_ROUNDING and clues.stats.most < 1 + _ROUNDING:
        return None
    return (
        "If these are logits, use BCEWithLogitsLoss (binary_cross_entropy_with_logits), which takes them as they are."
    )


def _targets_are_on_another_scale(clues: Clues) -> str | None:
    if clues.stats.few == [-1]:
        return "If the labels are -1 and +1, map them to 0 and 1. If -1 means unlabelled, leave those positions out."
    if clues.stats.few == [255]:
        return "If this is a mask of 0 and 255, divide it by 255. If 255 means unlabelled, leave those positions out."
    return None


def _logits_given_to_multinomial(clues: Clues) -> str | None:
    return "If these are logits or log-probabilities, apply softmax first." if clues.stats.least < -_ROUNDING else None


def _pivots_start_at_zero(clues: Clues) -> str | None:
    return "If they come from SciPy, which counts from 0, add 1." if clues.stats.few == [0] else None


Hint = Callable[[Clues], Optional[str]]

_OF_LABELS: tuple[Hint, ...] = (
    _was_nan,
    _has_one_output,
    _dataset_has_more_classes,
    _binary_mask_was_smoothed,
    _mask_was_resized,
    _label_is_255,
    _label_is_minus_100,
    _label_is_minus_1,
    _token_is_past_the_vocabulary,
    _detector_counts_the_background,
    _labels_start_at_one,
    _label_is_rare,
    _labels_go_beyond_the_classes,
)
HINTS: dict[Kind, tuple[Hint, ...]] = {  # the first that fits is given
    Kind.LABEL: _OF_LABELS,
    Kind.FUSED_LABEL: _OF_LABELS,
    Kind.CLASS: _OF_LABELS,
    Kind.ANY_CLASS: (_was_nan, _label_is_minus_100, _label_is_minus_1),
    Kind.CTC_LABEL: (_no_room_for_the_blank,),
    Kind.ID: (
        _was_nan,
        _id_is_padding,
        _token_is_past_the_vocabulary,
        _model_has_no_such_segment,
        _sequence_is_too_long,
        _ids_go_beyond_the_table,
    ),
    Kind.INDEX: (_was_nan, _sequence_is_too_long, _layer_kept_another_graph, _edge_past_the_last_node, _negative_index),
    Kind.PREDICTION: (_not_finite, _logits_given_to_bce),
    Kind.PROBABILITY: (_not_finite, _targets_are_on_another_scale),
    Kind.WEIGHT: (_not_finite, _logits_given_to_multinomial),
    Kind.NOT_NEGATIVE: (_not_finite,),
    Kind.PIVOT: (_pivots_start_at_zero,),
}


def hint(finding: Finding) -> str | None:
    assert finding.stats is not None
    is_a_label = finding.requirement.kind is Kind.INDEX and finding.concerns_labels
    hints = _OF_LABELS if is_a_label else HINTS.get(finding.requirement.kind, ())
    return next(filter(None, (fits(Clues(finding, finding.stats)) for fits in hints)), None)
