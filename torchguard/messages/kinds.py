"""The words for each kind of condition."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Wording(NamedTuple):
    reason: str  # completes "target[1] is 695, but ..."; may use {size}, {high} and {dim}
    plural: str | None = None  # of the elements; None where counting them tells nothing
    subject: str = "input"  # labels the tensor that sets the range
    suffix: str = ""  # where the bad value is computed from the argument
    shows_range: bool = True
    plant: str = "{name}[{position}] = {value}"  # makes a valid tensor bad in the same way, for a reproducer


_IN_FIRST_COLUMN = "{name}[..., 0] = {value}"
_IN_FIRST_ELEMENT = "{name}.view(-1)[0] = {value}"


@enum.unique
class Kind(enum.Enum):
    LABEL = Wording("the logits have {size} classes", "targets", "logits")
    FUSED_LABEL = Wording("the logits have {size} classes", "targets", "weight")  # where they are never stored
    CTC_LABEL = Wording("log_probs has {size} classes", "targets", "log_probs")
    CLASS = Wording("num_classes is {size}", "values")
    ANY_CLASS = Wording("a class cannot be negative", "values")
    ID = Wording("the embedding has {size} rows", "ids", "weight")
    INDEX = Wording("dimension {dim} has size {size}", "indices")
    FLAT_INDEX = Wording("the tensor has {size} elements", "indices")
    STATED_INDEX = Wording("the size is {size}", "values")
    POOL_INDEX = Wording("the output has {size} positions per channel", "indices")
    PREDICTION = Wording("it must be a probability", "values", subject="prediction")
    PROBABILITY = Wording("it must be a probability", "values")
    WEIGHT = Wording("a probability must be finite and not negative", "values", shows_range=False)
    ROW_WEIGHT = Wording("every row needs a probability above 0", "rows", suffix=".sum(-1)", shows_range=False)
    NOT_NEGATIVE = Wording("it must be a number that is not negative", "values", shows_range=False)
    OFFSET = Wording("there are only {high} entries to divide up", "offsets")
    ORDER = Wording(
        "the offset before it is larger, and offsets may not decrease",
        "offsets",
        shows_range=False,
        plant="{name}[..., :{last}] = {value} + 1\n{name}[..., {last}:] = {value}",
    )
    LENGTH_TOTAL = Wording("dimension {dim} has size {high}", subject="data", suffix=".sum(-1)", plant=_IN_FIRST_COLUMN)
    REPEAT_TOTAL = Wording("output_size is {high}", suffix=".sum()", shows_range=False, plant=_IN_FIRST_ELEMENT)
    BAG_COUNT = Wording("there are ids, which need a bag to go in", suffix=".numel()", shows_range=False, plant="")
    ALIGNMENT = Wording(
        "in this layout each group but the last must end at a multiple of {high}",
        "offsets",
        shows_range=False,
    )
    SPARSE_INDEX = Wording("dimension {dim} of the sparse tensor has size {size}", "indices")
    BOX_IMAGE = Wording("the batch has {size} images", "boxes")
    PIVOT = Wording("the matrix has {high} rows, which pivots count from 1", "pivots", "LU")
    BLOCK_PIVOT = Wording("the matrix has {high} rows, and no pivot is 0", "pivots", "LD")
    ASSERTION = Wording("the program asserts that it is true", shows_range=False)
    MASK_TOTAL = Wording("the source has only {high} elements", subject="source", suffix=".sum()", plant="")
