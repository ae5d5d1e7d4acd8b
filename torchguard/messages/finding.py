"""What was found, as data. The message, the error's attributes and the log line are views of it."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Sequence

from ..introspect.modules import Located
from ..runtime.call_sites import CallSite
from ..runtime.tensors import Shape, TensorMeta
from .kinds import Kind
from .notes import SampleInfo
from .text import Fact

FEW = 5  # distinct values worth listing


class Requirement(NamedTuple):
    """What an op asks of one argument."""

    kind: Kind
    argument: str
    low: float
    high: float
    ignore: int | None
    dim: int | None
    remark: str = ""  # the program's own words


@dataclass(eq=False, repr=False)
class ValueStats:
    """The bad values of a tensor, and what its valid ones say about the cause."""

    value: float = 0  # the first bad one
    position: Shape = ()
    count: int | None = 0  # None where only the extremes were recorded; `value` is then one of them
    not_finite: int = 0
    least: float = math.inf  # of the finite bad values
    most: float = -math.inf
    distinct: set[float] = field(default_factory=set)  # of the finite bad values; stops growing beyond FEW
    run_up: list[float] = field(default_factory=list)  # the last few values up to and including the first bad one
    valid: int = 0  # ignored values are neither bad nor valid
    ignored: int = 0
    least_valid: float = math.inf
    most_valid: float = -math.inf
    lies_on_edges: bool = False  # in a mask, between its regions, as what interpolation makes does

    @property
    def few(self) -> list[float]:
        """The distinct bad values, or nothing if they are many or not all finite."""
        return sorted(self.distinct) if len(self.distinct) <= FEW and not self.not_finite else []


def merged(all_stats: Sequence[ValueStats]) -> ValueStats:
    """As if of one tensor, which begins with the first."""
    total = replace(all_stats[0], distinct=set(all_stats[0].distinct)) if all_stats else ValueStats()
    for stats in all_stats[1:]:
        total.count = (total.count or 0) + (stats.count or 0)
        total.not_finite += stats.not_finite
        total.valid += stats.valid
        total.ignored += stats.ignored
        total.distinct |= stats.distinct
        total.least, total.most = min(total.least, stats.least), max(total.most, stats.most)
        total.least_valid = min(total.least_valid, stats.least_valid)
        total.most_valid = max(total.most_valid, stats.most_valid)
    return total


@dataclass(eq=False, repr=False)
class Finding:
    op: str
    requirement: Requirement
    stats: ValueStats | None  # None if the values could not be read a second time
    position: Shape  # in the argument as it was passed, which the op may have reshaped
    shape: Shape  # of that argument
    tensor: TensorMeta  # the one that sets the range or, without `has_subject`, the argument
    has_subject: bool
    call_site: CallSite
    module: Located | None = None  # that was running
    layer: Located | None = None  # that made the logits
    sample_info: SampleInfo | None = None
    facts: list[Fact] = field(default_factory=list)  # from the features
    advice: str | None = None  # from a feature that knows better than a hint
    classes: Sequence[str] = ()  # the names that the dataset has for its labels
    share_of_samples: float | None = None  # that fail in this way, if a scan has counted them

    @property
    def size(self) -> int:
        """How many values there are."""
        return math.prod(self.shape)

    def line_mentions(self, pattern: str) -> bool:
        """In the nearest line outside torch."""
        return any(re.search(pattern, site.source()) for site in self.call_site.sites()[:1])

    def came_through(self, package: str) -> bool:
        return any(package in site.file.replace("\\", "/") for site in self.call_site.sites())

    @property
    def concerns_labels(self) -> bool:
        """Also where a library picks or sets a class by an index op, as for label smoothing or a one-hot encoding."""
        if self.requirement.kind is not Kind.INDEX:
            return self.requirement.kind in (Kind.LABEL, Kind.FUSED_LABEL, Kind.CLASS)
        is_along_classes = self.requirement.dim == self.tensor.dim() - 1 > 0
        return is_along_classes and self.line_mentions("label|target|class|one_?hot")

    @property
    def concerns_edges(self) -> bool:
        in_a_library = self.came_through("torch_geometric") or self.came_through("dgl/")
        return in_a_library or self.line_mentions(r"(?i)(?<![a-z])(edges?|nodes?|adj)(?![a-z])")

    @property
    def concerns_positions(self) -> bool:
        """Whether the values count up past the end of a table, or the table is named for positions."""
        kind, size = self.requirement.kind, self.requirement.high + 1
        if self.stats is None or not self.stats.least >= size or kind not in (Kind.ID, Kind.INDEX):
            return False
        run = self.stats.run_up
        counts_past_the_end = len(run) > 2 and run == list(range(int(size) + 1 - len(run), int(size) + 1))
        if kind is Kind.INDEX:
            return counts_past_the_end and self.line_mentions(r"(?i)(?<![a-z])pos(itions?)?(?![a-z])")
        name = self.module.path.rpartition(".")[2].lower() if self.module else ""
        return counts_past_the_end or bool(re.search(r"(^|_)(wpe|pos|posemb|posembed|position\w*)($|_)", name))
