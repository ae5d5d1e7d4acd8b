"""What a row of the known-bad table says, and which rows apply to a build. No torch."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import Any, Callable, NamedTuple, Sequence

from ..runtime.releases import Backend, Build, Release

INT32 = 2**31
NEVER = (999, 0)
ALWAYS = ((0, 0), NEVER)
NOWHERE = (NEVER, NEVER)


def pytorch_issue(number: int) -> str:
    return f"https://github.com/pytorch/pytorch/issues/{number}"  # GitHub redirects to a pull request


def pytorch_source(file: str) -> str:
    return f"https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/{file}"


class Fallback(enum.Enum):
    SPLIT = "in tiles"
    CONTIGUOUS = "on a contiguous copy"
    FLATTEN = "on flattened input"
    COPY_KEYS = "on a copy of the keys"
    PAD = "with one column of padding"
    CHANNELS_LAST = "in channels_last layout"
    LONG_INDICES = "with 64-bit indices"
    NO_CUDNN = "without cuDNN"
    OTHER_ATTENTION = "on another attention kernel"
    TRAINED_QUERY = "as if the query needed a gradient"
    GRADIENT_LIKE_INPUT = "on a gradient in the input's layout"
    FLOAT32_SUM = "with the sum in float32"
    CONTIGUOUS_UPDATE = "on contiguous copies"
    FLOAT32_UPDATE = "on float32 copies"
    SVD = 'with driver="gelsd"'
    CPU = "on the CPU"


class Symptom(enum.Enum):
    REFUSED = "the kernel launch is refused"
    ERROR = "torch raises an error"
    CUDNN_FAILS = "cuDNN fails"
    SOLVER_FAILS = "the GPU's solver fails"
    NO_MEMORY = "it runs out of memory"
    ASSERT = "a device-side assert fires on valid input"
    ILLEGAL_ACCESS = "the kernel goes out of bounds"
    WRONG = "it silently returns wrong values"
    WRONG_GRADIENT = "the gradient is silently wrong"
    NAN_GRADIENT = "the gradient can be NaN"
    WRONG_UPDATE = "the weights are silently updated wrongly"
    ERROR_OR_WRONG = "it fails or silently returns wrong values"


class Evidence(enum.Enum):
    CONFIRMED = "confirmed"  # on a real card
    REPRODUCED = "reproduced"  # on the CPU, or with the real wheel's host code
    REPORTED = "reported"


class Example(NamedTuple):
    """A call that is right for `n = within` and not for `n = beyond`. reroute/examples.py gives the names it may use.

    Each row of `x` gives one row of the result, so a few rows on the CPU are the reference, unless one is given.
    """

    shape: str  # of x
    code: str
    within: int
    beyond: int
    dtype: str = "float32"
    gib: int = 1  # of GPU memory
    reference: str | None = None
    is_reduced: bool = False  # one loss is added to every row


@dataclass(frozen=True, eq=False, repr=False)
class KnownBug:
    rule: str
    call: str
    condition: str
    measure: str  # an attribute of the rule's Sizes; it alone is read for a call of ordinary size
    at: float  # the least value that fails
    symptom: Symptom
    link: str
    evidence: Evidence
    example: Example
    when: Callable[[Any], bool] | None = None  # the rest of the condition
    fallback: Fallback = Fallback.SPLIT
    backward: bool = False  # only the gradient is affected
    forms: tuple[str, ...] = ()  # of a rule's several ops, those that it concerns; otherwise all
    since: Release = (0, 0)
    fixed: Release = NEVER
    established: tuple[Release, Release] = ALWAYS  # from, and before. Only there may strict mode refuse the call.
    backends: tuple[Backend, ...] = (Backend.CUDA,)  # or the CPU alone, which every build has
    toolkit_fixed: Release = NEVER
    is_exact: bool = False  # the measure is the kernel's own arithmetic, so a piece may come right up to it
    fails_with: str | None = None  # the boundary is unclear, so the call is tried, and this error brings the fallback
    shows_in_result: bool = False  # it depends on the values, so the call runs, and `went_wrong` looks at its result

    @property
    def on_cpu(self) -> bool:
        return self.backends[0] is Backend.CPU

    @property
    def is_certain(self) -> bool:
        """Of a row that `applying` returned."""
        return self.established != NOWHERE

    @property
    def piece_size(self) -> float:
        """Pieces keep clear of a boundary that is vague, or that depends on how a kernel counts elements."""
        return self.at / 2 if (self.at >= INT32 or not self.is_certain) and not self.is_exact else self.at

    def is_exceeded(self, sizes: Any, by_a_piece: bool = False) -> bool:
        if getattr(sizes, self.measure) < (self.piece_size if by_a_piece else self.at):
            return False
        return (sizes.backward or not self.backward) and (self.when is None or bool(self.when(sizes)))


def applying(table: Sequence[KnownBug], build: Build) -> list[KnownBug]:
    """The rows for this build, the certain ones first. One with no known fix applies to every later torch."""
    found = []
    for bug in table:
        backend = Backend.CPU if bug.on_cpu else build.backend
        if backend not in bug.backends or build.toolkit >= bug.toolkit_fixed or build.release < bug.since:
            continue
        is_established = bug.established[0] <= build.release < bug.established[1]
        # The evidence of a row for several backends comes from the first. The others only share the kernel's source.
        if build.release < bug.fixed and is_established and backend is bug.backends[0]:
            found.append(bug)
        elif build.release < bug.fixed or (build.release == bug.fixed and build.prerelease):
            found.append(replace(bug, established=NOWHERE))
    return sorted(found, key=lambda bug: not bug.is_certain)
