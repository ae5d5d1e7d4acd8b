"""What a rule for valid calls tells the compiled front: for each measure, a product that it never exceeds.

A call whose products are all below the limits is of ordinary size. Any other goes to the rule.
"""

from __future__ import annotations

import enum
from typing import Mapping, NamedTuple, Sequence

_ALL_DIMS = 64


class Of(enum.IntEnum):
    """What a factor takes from its argument. An argument that is None gives 0."""

    SIZES = 0  # the product of a tensor's `shape[start:stop]`, where 0 counts as 1
    EXTENT = 1  # that, or how far the tensor extends in memory, whichever is more
    NUMBERS = 2  # the product of 1 + |n|, for a number or a list of them
    LARGEST = 3  # |n|, or the largest in a list
    INVERSE = 4  # 1 / |n|, and at least 1
    IS_FLOAT64 = 5  # 1 or 0, as is the next
    IS_EXPANDED = 6  # whether a stride is 0


class Factor(NamedTuple):
    of: Of
    argument: str  # a parameter of the rule's class
    start: int = 0
    stop: int = _ALL_DIMS


class Ceiling(NamedTuple):
    factors: Sequence[Factor]
    times: int


Ceilings = Mapping[str, Sequence[Ceiling]]  # by measure. It never exceeds the highest of them, in a valid call


def product(*factors: Factor, times: int = 1) -> Ceiling:
    return Ceiling(factors, times)


def sizes(argument: str, start: int = 0, stop: int = _ALL_DIMS) -> Factor:
    return Factor(Of.SIZES, argument, start, stop)


def numbers(argument: str) -> Factor:
    return Factor(Of.NUMBERS, argument)


ELEMENTS = product(sizes("input"))
OF_THE_INPUT: Ceilings = {"elements": [ELEMENTS]}
