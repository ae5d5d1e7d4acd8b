"""What is known of the tensor that failed, for the search for its sample."""

from __future__ import annotations

import math
import re
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from ..introspect.objects import Path
from ..messages.finding import Finding
from ..messages.kinds import Kind
from ..runtime.tensors import compact, ravel, widened

_LARGEST_SEARCH = 1 << 26  # elements
# With the other kinds, such as padded CTC labels, a value out of range may be harmless or is not in the tensor.
_WHOLE_TENSORS = (
    *(Kind.LABEL, Kind.FUSED_LABEL, Kind.CLASS, Kind.ANY_CLASS),
    *(Kind.ID, Kind.INDEX, Kind.STATED_INDEX, Kind.PROBABILITY, Kind.PREDICTION),
)

# What the fields are called that hold such values.
LABELS = re.compile(r"(?i)^(?!n_|num_|attention).*(label|target|class|categor|masks?$|seg)|^(y|cls|gt)$")
IDS = re.compile(r"(?i)(^|_)ids$|token|^input")
EDGES = re.compile(r"^edge_index$")
INPUTS = re.compile(r"(?i)^x$|input|image|pixel|feature")


class BadValues(NamedTuple):
    """It goes to a worker, so it is plain data."""

    low: float
    high: float
    ignore: int | None = None
    only: frozenset[float] | None = None  # of those out of range, the ones that the failing tensor holds

    def out_of_range(self, tensor: Tensor) -> Tensor:
        values = tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu().long()
        is_bad = values != values
        is_bad |= values < self.low if self.low > -math.inf else False
        is_bad |= values > self.high if self.high < math.inf else False
        return is_bad if self.ignore is None else is_bad & (values != self.ignore)

    def is_violated_by(self, tensor: Tensor) -> bool:
        """The usual answer takes two ops."""
        if not tensor.numel():
            return False
        if not tensor.is_floating_point() and self.low <= tensor.min().item() and tensor.max().item() <= self.high:
            return False
        return bool(self.out_of_range(tensor).any())

    def found_in(self, tensor: Tensor) -> Tensor:
        is_bad = self.out_of_range(tensor)
        if self.only is None or not is_bad.any():
            return is_bad
        distinct, which = widened(tensor.cpu())[is_bad].unique(return_inverse=True)
        is_among = torch.tensor([value in self.only for value in distinct.tolist()])
        return torch.zeros_like(is_bad).masked_scatter_(is_bad, is_among[which])

    @property
    def valid_one(self) -> float:
        return min(max(0, self.low), self.high)


class FailingTensor(NamedTuple):
    values: Tensor  # on the host
    known: Tensor | None  # where `values` is true, if only one value was recorded
    bad: BadValues
    usual_names: re.Pattern[str]
    address: int = 0  # of the tensor itself, while it is alive
    may_be_positions: bool = False
    marked: Tensor | None = None  # the places that matter, where the values alone do not show them
    marks_whole_rows: bool = False
    first_bad: tuple[int, int] | None = None  # of integers: its flat position and its value, which rule out most fields

    @property
    def may_be_a_count(self) -> bool:
        """Such as positions, or the targets of a contrastive loss."""
        flat = self.values.reshape(-1)
        return self.may_be_positions or (len(flat) > 2 and bool((flat[1:] - flat[:-1] == 1).all()))

    def copied(self) -> FailingTensor:
        """To be kept, since its values may be the program's own tensor."""
        return self._replace(values=self.values.clone())

    def is_named_for_it(self, path: Path) -> bool:
        name = name_of(path)
        return name is not None and bool(self.usual_names.search(name))


def name_of(path: Path) -> str | None:
    return next((key for key in reversed(path) if isinstance(key, str)), None)


def of_finding(finding: Finding, values: Tensor | None) -> FailingTensor | None:
    requirement, stats = finding.requirement, finding.stats
    if stats is None or requirement.kind not in _WHOLE_TENSORS or finding.size > _LARGEST_SEARCH:
        return None
    bad, known, address = BadValues(requirement.low, requirement.high, requirement.ignore), None, 0
    first = None
    if values is None:
        dtype = torch.float64 if isinstance(stats.value, float) else torch.int64
        at = ravel(finding.position, finding.shape)
        values, known = torch.zeros(finding.size, dtype=dtype), torch.zeros(finding.size, dtype=torch.bool)
        values[at], known[at] = stats.value, True
    else:
        address, values = values.data_ptr() if finding.call_site.is_whole else 0, compact(values.detach()).cpu()
    if not values.is_floating_point():
        values = values.long()
        is_bad = bad.out_of_range(values) if known is None else known
        bad = bad._replace(only=frozenset((known is None and stats.few) or values[is_bad].unique().tolist()))
        if stats.value and is_bad.any():  # a 0 may have been clamped
            first = int(torch.nonzero(is_bad.reshape(-1), as_tuple=True)[0][0]), int(stats.value)
    return FailingTensor(
        values, known, bad, _usual_names(finding), address, finding.concerns_positions, first_bad=first
    )


def _usual_names(finding: Finding) -> re.Pattern[str]:
    if finding.requirement.kind is Kind.INDEX and finding.concerns_edges and not finding.concerns_labels:
        return EDGES
    is_a_lookup = finding.requirement.kind in (Kind.ID, Kind.STATED_INDEX, Kind.INDEX)
    is_in_a_detector = finding.came_through("torchvision/models/detection/")
    return IDS if is_a_lookup and not (finding.concerns_labels or is_in_a_detector) else LABELS


def of_tensor(tensor: Tensor, among: Tensor | None, whole_rows: bool) -> FailingTensor | None:
    if tensor.numel() > _LARGEST_SEARCH or tensor.is_complex():
        return None
    values, bad = tensor.detach().cpu(), BadValues(-sys.float_info.max, sys.float_info.max)
    marked: Tensor | None
    if whole_rows:
        marked = torch.ones(values.shape, dtype=torch.bool) if among is None else among
    else:
        marked = None if among is None else among & bad.out_of_range(values)
    is_labels = whole_rows and among is None
    values = values if values.is_floating_point() else values.long()
    names = LABELS if is_labels else INPUTS
    return FailingTensor(values, None, bad, names, tensor.data_ptr(), marked=marked, marks_whole_rows=whole_rows)
