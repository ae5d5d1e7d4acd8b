"""Follows a NaN or inf back through the op log, to every place that it may have come from.

An op such as `where` or `x[mask]` may discard one bad value and pass on another. So a place is the cause only if all
the ops after it keep every bad value, or if no other place is left.
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from .. import ops
from . import masking
from .reader import LoggedValue, LogReader

_MOST_FORKS = 16
_MOST_MASKS = 256  # to work out, for one fork


class Suspect(NamedTuple):
    """It made a bad value, or brought one in."""

    logged: LoggedValue
    became_nan_in: LoggedValue | None = None  # where its inf did
    mask: LoggedValue | None = None  # whose deliberate inf it has turned into NaN
    used: Tensor | None = None  # those of its elements that can have mattered. None stands for all
    is_all_guilty: bool = True  # every bad value among those has reached the end, or has entered a layer
    is_sure: bool = True  # the same, but counting only a layer whose gradients it spoils
    hides_inf: bool = False  # behind a NaN that did not matter

    @property
    def kind(self) -> str:
        return "inf" if self.hides_inf else (self.logged.of_own_making or self.logged.values).kind


class Diagnosis(NamedTuple):
    suspects: Sequence[Suspect]  # earliest first. At least one is guilty, if the list is complete
    is_complete: bool = True


class Backtrace:
    def __init__(self, reader: LogReader) -> None:
        self._reader = reader
        self._makers: dict[LoggedValue, Suspect] = {}  # of NaN from inf, as the search has reached them

    def follow(self, ends: Sequence[LoggedValue]) -> Diagnosis:
        """Each fork is enough to spoil an end. The best is the one that leaves no doubt, and then the earliest."""
        forks = sorted(self._forks(ends), key=lambda fork: fork.number)[:_MOST_FORKS]
        diagnoses = [self._behind(fork) for fork in forks]
        return min(diagnoses, key=lambda diagnosis: (_is_in_doubt(diagnosis), diagnosis.suspects[0].logged.number))

    def _forks(self, ends: Sequence[LoggedValue]) -> Iterator[LoggedValue]:
        """Going back through ops that keep every bad value: the entries where that ends."""
        waiting, visited = list(ends), set(ends)
        while waiting:
            logged = waiting.pop()
            inputs = self._reader.inputs(logged)
            alike = [each for each in inputs if each.values.is_bad and each.values.has_nan == logged.values.has_nan]
            passed = alike if _keeps_all(logged, inputs, logged.values.has_nan) else []
            own = logged.of_own_making
            if not passed or (own and own.has_nan):
                yield logged
            waiting += [each for each in passed if each not in visited]
            visited.update(passed)

    def _behind(self, fork: LoggedValue) -> Diagnosis:
        own = fork.of_own_making
        if own and own.has_nan:
            return Diagnosis([Suspect(fork)])
        starts, has_hidden_inf = self._starts(fork)
        suspects = self._without_masks(starts, fork) or [Suspect(fork)]
        proven = [each for each in suspects if self._is_proven(each)]
        if proven:
            return Diagnosis([min(proven, key=lambda each: each.logged.number)])
        if has_hidden_inf:
            suspects = [self._with_only_its_inf(each) for each in suspects]
        shows_inf = any(each.kind == "inf" for each in suspects)
        return Diagnosis(sorted(suspects, key=lambda each: each.logged.number), shows_inf or not has_hidden_inf)

    def _starts(self, fork: LoggedValue) -> tuple[list[Suspect], bool]:
        """And whether an inf has been followed into a tensor where NaN hides it."""
        starts: list[Suspect] = []
        waiting, visited = [Suspect(fork)], set()
        masks_left, has_hidden_inf = _MOST_MASKS, False
        while waiting:
            here = waiting.pop()
            logged = here.logged
            key = logged, here.became_nan_in, here.is_all_guilty, here.is_sure
            if key in visited or self._is_clean_where_used(here):
                continue
            if here.used is None:
                visited.add(key)
            inputs = self._reader.inputs(logged)
            bad = [each for each in inputs if each.values.is_bad]
            was_given_nan = any(each.values.has_nan for each in bad)
            has_hidden_inf |= was_given_nan and not logged.values.has_nan
            has_new_nan = logged.values.has_nan and not was_given_nan
            if has_new_nan and (logged.call is None or logged.family in ops.MOVES):  # which cannot make NaN of inf
                bad = []
            if has_new_nan:
                self._makers[logged] = here
            own = logged.of_own_making
            if not bad or (own and own.is_bad) or logged.was_asked_for:
                starts.append(here)
            for given in bad:
                used = masking.used_elements(self._reader, logged, here.used, given) if masks_left > 0 else None
                masks_left -= used is not None
                step = _step_back(here, given, used, inputs)
                waiting.append(step._replace(became_nan_in=logged if has_new_nan else here.became_nan_in))
        return starts, has_hidden_inf

    def _with_only_its_inf(self, suspect: Suspect) -> Suspect:
        """For an input that holds both, where only inf has arrived."""
        tensor = self._reader.tensor_of(suspect.logged) if suspect.logged.call is None else None
        if tensor is None or not (is_inf := tensor.isinf().cpu()).any():
            return suspect
        return suspect._replace(used=is_inf if suspect.used is None else is_inf & suspect.used, hides_inf=True)

    def _is_proven(self, suspect: Suspect) -> bool:
        """With a mask, that takes its own values, which `_is_clean_where_used` has then found bad."""
        if not suspect.is_sure or suspect.used is None:
            return suspect.is_sure
        has_only_its_own = not any(each.values.is_bad for each in self._reader.inputs(suspect.logged))
        return has_only_its_own and self._reader.tensor_of(suspect.logged) is not None

    def _is_clean_where_used(self, suspect: Suspect) -> bool:
        if suspect.used is None:
            return False
        tensor = self._reader.tensor_of(suspect.logged)
        return not suspect.used.any() or (tensor is not None and bool(tensor.cpu()[suspect.used].isfinite().all()))

    def _without_masks(self, starts: Sequence[Suspect], fork: LoggedValue) -> list[Suspect]:
        """A mask holds inf on purpose, so the op that makes NaN of it is blamed in its place."""
        real = [start for start in starts if not _is_a_mask(start)]
        suspects = list(real)
        for mask in (start for start in starts if _is_a_mask(start)):
            maker = mask.became_nan_in
            if maker is None and not fork.values.has_nan:  # the mask itself is on its way to the end
                suspects.append(mask)
            elif maker is not None and not any(start.became_nan_in is maker for start in real):
                reached = self._makers[maker]
                suspects.append(reached._replace(became_nan_in=None, mask=mask.logged))
        return _merged(suspects)


def _keeps_all(logged: LoggedValue, inputs: Sequence[LoggedValue], of_nan: bool) -> bool:
    if logged.call is None:
        return logged.entry.is_whole and len(inputs) == 1 and inputs[0].entry.is_whole
    return logged.family in (ops.KEEPS_EVERY_NAN if of_nan else ops.KEEPS_EVERY_INF)


def _step_back(here: Suspect, given: LoggedValue, used: Tensor | None, inputs: Sequence[LoggedValue]) -> Suspect:
    """From an entry to one of its bad inputs."""
    logged, is_nan = here.logged, given.values.has_nan
    is_exact = _keeps_all(logged, inputs, is_nan) and (here.used is None or used is not None)
    is_exact |= used is not None and (logged.call is None or logged.family in ops.MOVES)
    is_exact &= is_nan or not any(each.values.has_nan for each in inputs)  # from here on, only NaN is known to last
    return Suspect(
        given,
        used=None if used is None or used.all() else used,
        is_all_guilty=logged.family in ops.LAYERS or (here.is_all_guilty and is_exact),
        is_sure=(logged.call is not None and logged.call.is_trained) or (here.is_sure and is_exact),
    )


def _is_a_mask(start: Suspect) -> bool:
    logged, maker = start.logged, start.became_nan_in
    if logged.was_asked_for:
        assert logged.call is not None
        is_deliberate = not any(each != each for each in logged.call.arguments if type(each) is float)
    else:
        is_deliberate = logged.call is None and logged.values.most < math.inf
    return is_deliberate and not (maker and maker.family in ops.LAYERS)


def _merged(suspects: Sequence[Suspect]) -> list[Suspect]:
    """One for each entry, however many ways lead to it."""
    merged: dict[LoggedValue, Suspect] = {}
    for suspect in suspects:
        other = merged.get(suspect.logged, suspect)
        both = None if suspect.used is None or other.used is None else torch.logical_or(suspect.used, other.used)
        is_as_sure = _sureness(suspect) == _sureness(other)
        merged[suspect.logged] = other._replace(used=both) if is_as_sure else max(other, suspect, key=_sureness)
    return list(merged.values())


def _sureness(suspect: Suspect) -> tuple[bool, bool]:
    return suspect.is_sure, suspect.is_all_guilty


def _is_in_doubt(diagnosis: Diagnosis) -> bool:
    return len(diagnosis.suspects) > 1 or not diagnosis.is_complete
