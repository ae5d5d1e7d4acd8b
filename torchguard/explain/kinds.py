"""The words for each kind of condition."""

from __future__ import annotations

from typing import NamedTuple


class Kind(NamedTuple):
    reason: str  # completes "target[1] is 695, but ..."; may use {size}, {high} and {dim}
    plural: str | None = None  # of the elements; None where counting them tells nothing
    subject: str = "input"  # labels the tensor that sets the range
    suffix: str = ""  # where the bad value is computed from the argument
    shows_range: bool = True
    plant: str = "{name}[{position}] = {value}"  # makes a valid tensor bad in the same way, for a reproducer


_IN_FIRST_COLUMN = "{name}[..., 0] = {value}"
_IN_FIRST_ELEMENT = "{name}.view(-1)[0] = {value}"

KINDS = {
    "label": Kind("the logits have {size} classes", "targets", "logits"),
    "ctc_label": Kind("log_probs has {size} classes", "targets", "log_probs"),
    "class": Kind("num_classes is {size}", "values"),
    "any_class": Kind("a class cannot be negative", "values"),
    "id": Kind("the embedding has {size} rows", "ids", "weight"),
    "index": Kind("dimension {dim} has size {size}", "indices"),
    "flat_index": Kind("the tensor has {size} elements", "indices"),
    "pool_index": Kind("the output has {size} positions per channel", "indices"),
    "prediction": Kind("it must be a probability", "values"),
    "probability": Kind("it must be a probability", "values"),
    "weight": Kind("a probability must be finite and not negative", "values", shows_range=False),
    "row_weight": Kind("every row needs a probability above 0", "rows", suffix=".sum(-1)", shows_range=False),
    "not_negative": Kind("it must be a number that is not negative", "values", shows_range=False),
    "offset": Kind("there are only {high} entries to divide up", "offsets"),
    "order": Kind(
        "the offset before it is larger, and offsets may not decrease",
        "offsets",
        shows_range=False,
        plant="{name}[..., :{last}] = {value} + 1\n{name}[..., {last}:] = {value}",
    ),
    "length_total": Kind("dimension {dim} has size {high}", subject="data", suffix=".sum(-1)", plant=_IN_FIRST_COLUMN),
    "repeat_total": Kind("output_size is {high}", suffix=".sum()", shows_range=False, plant=_IN_FIRST_ELEMENT),
    "mask_total": Kind("the source has only {high} elements", subject="source", suffix=".sum()", plant=""),
}
