"""Follows a NaN or inf back along the tape, to every place that it may have come from.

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
from .playback import Playback, Seen

_MOST_FORKS = 16
_MOST_MASKS = 256  # to work out, for one fork


class Suspect(NamedTuple):
    """It made a bad value, or brought one in."""

    seen: Seen
    became_nan_in: Seen | None = None  # where its inf did
    mask: Seen | None = None  # whose deliberate inf it has turned into NaN
    used: Tensor | None = None  # those of its elements that can have mattered. None stands for all
    is_all_guilty: bool = True  # every bad value among those has reached the end, or has entered a layer
    is_sure: bool = True  # the same, but counting only a layer whose gradients it spoils
    hides_inf: bool = False  # behind a NaN that did not matter

    @property
    def kind(self) -> str:
        return "inf" if self.hides_inf else (self.seen.of_own_making or self.seen.values).kind


class Verdict(NamedTuple):
    suspects: Sequence[Suspect]  # earliest first. At least one is guilty, if the list is complete
    is_complete: bool = True


class Trail:
    def __init__(self, playback: Playback) -> None:
        self._playback = playback
        self._makers: dict[Seen, Suspect] = {}  # of NaN from inf, as the trail has reached them

    def follow(self, ends: Sequence[Seen]) -> Verdict:
        """Each fork is enough to spoil an end. The best is the one that leaves no doubt, and then the earliest."""
        forks = sorted(self._forks(ends), key=lambda fork: fork.number)[:_MOST_FORKS]
        verdicts = [self._behind(fork) for fork in forks]
        return min(verdicts, key=lambda verdict: (_is_in_doubt(verdict), verdict.suspects[0].seen.number))

    def _forks(self, ends: Sequence[Seen]) -> Iterator[Seen]:
        """Going back through ops that keep every bad value: the entries where that ends."""
        waiting, visited = list(ends), set(ends)
        while waiting:
            seen = waiting.pop()
            inputs = self._playback.inputs(seen)
            alike = [each for each in inputs if each.values.is_bad and each.values.has_nan == seen.values.has_nan]
            passed = alike if _keeps_all(seen, inputs, seen.values.has_nan) else []
            own = seen.of_own_making
            if not passed or (own and own.has_nan):
                yield seen
            waiting += [each for each in passed if each not in visited]
            visited.update(passed)

    def _behind(self, fork: Seen) -> Verdict:
        own = fork.of_own_making
        if own and own.has_nan:
            return Verdict([Suspect(fork)])
        origins, has_hidden_inf = self._origins(fork)
        suspects = self._without_masks(origins, fork) or [Suspect(fork)]
        proven = [each for each in suspects if self._is_proven(each)]
        if proven:
            return Verdict([min(proven, key=lambda each: each.seen.number)])
        if has_hidden_inf:
            suspects = [self._with_only_its_inf(each) for each in suspects]
        shows_inf = any(each.kind == "inf" for each in suspects)
        return Verdict(sorted(suspects, key=lambda each: each.seen.number), shows_inf or not has_hidden_inf)

    def _origins(self, fork: Seen) -> tuple[list[Suspect], bool]:
        """And whether the trail of an inf has led into a tensor where NaN hides it."""
        origins: list[Suspect] = []
        waiting, visited = [Suspect(fork)], set()
        masks_left, has_hidden_inf = _MOST_MASKS, False
        while waiting:
            here = waiting.pop()
            seen = here.seen
            key = seen, here.became_nan_in, here.is_all_guilty, here.is_sure
            if key in visited or self._is_clean_where_used(here):
                continue
            if here.used is None:
                visited.add(key)
            inputs = self._playback.inputs(seen)
            bad = [each for each in inputs if each.values.is_bad]
            was_given_nan = any(each.values.has_nan for each in bad)
            has_hidden_inf |= was_given_nan and not seen.values.has_nan
            has_new_nan = seen.values.has_nan and not was_given_nan
            if has_new_nan and (seen.call is None or seen.family in ops.MOVES):  # which cannot make NaN of inf
                bad = []
            if has_new_nan:
                self._makers[seen] = here
            own = seen.of_own_making
            if not bad or (own and own.is_bad) or seen.was_asked_for:
                origins.append(here)
            for given in bad:
                used = masking.used_elements(self._playback, seen, here.used, given) if masks_left > 0 else None
                masks_left -= used is not None
                step = _step_back(here, given, used, inputs)
                waiting.append(step._replace(became_nan_in=seen if has_new_nan else here.became_nan_in))
        return origins, has_hidden_inf

    def _with_only_its_inf(self, suspect: Suspect) -> Suspect:
        """For an input that holds both, where only inf has arrived."""
        tensor = self._playback.tensor_of(suspect.seen) if suspect.seen.call is None else None
        if tensor is None or not (is_inf := tensor.isinf().cpu()).any():
            return suspect
        return suspect._replace(used=is_inf if suspect.used is None else is_inf & suspect.used, hides_inf=True)

    def _is_proven(self, suspect: Suspect) -> bool:
        """With a mask, that takes its own values, which `_is_clean_where_used` has then found bad."""
        if not suspect.is_sure or suspect.used is None:
            return suspect.is_sure
        has_only_its_own = not any(each.values.is_bad for each in self._playback.inputs(suspect.seen))
        return has_only_its_own and self._playback.tensor_of(suspect.seen) is not None

    def _is_clean_where_used(self, suspect: Suspect) -> bool:
        if suspect.used is None:
            return False
        tensor = self._playback.tensor_of(suspect.seen)
        return not suspect.used.any() or (tensor is not None and bool(tensor.cpu()[suspect.used].isfinite().all()))

    def _without_masks(self, origins: Sequence[Suspect], fork: Seen) -> list[Suspect]:
        """A mask holds inf on purpose, so the op that makes NaN of it is blamed in its place."""
        real = [origin for origin in origins if not _is_a_mask(origin)]
        suspects = list(real)
        for mask in (origin for origin in origins if _is_a_mask(origin)):
            maker = mask.became_nan_in
            if maker is None and not fork.values.has_nan:  # the mask itself is on its way to the end
                suspects.append(mask)
            elif maker is not None and not any(origin.became_nan_in is maker for origin in real):
                reached = self._makers[maker]
                suspects.append(reached._replace(became_nan_in=None, mask=mask.seen))
        return _merged(suspects)


def _keeps_all(seen: Seen, inputs: Sequence[Seen], of_nan: bool) -> bool:
    if seen.call is None:
        return seen.entry.is_whole and len(inputs) == 1 and inputs[0].entry.is_whole
    return seen.family in (ops.KEEPS_EVERY_NAN if of_nan else ops.KEEPS_EVERY_INF)


def _step_back(here: Suspect, given: Seen, used: Tensor | None, inputs: Sequence[Seen]) -> Suspect:
    """From an entry to one of its bad inputs."""
    seen, is_nan = here.seen, given.values.has_nan
    is_exact = _keeps_all(seen, inputs, is_nan) and (here.used is None or used is not None)
    is_exact |= used is not None and (seen.call is None or seen.family in ops.MOVES)
    is_exact &= is_nan or not any(each.values.has_nan for each in inputs)  # from here on, only NaN is known to last
    return Suspect(
        given,
        used=None if used is None or used.all() else used,
        is_all_guilty=seen.family in ops.LAYERS or (here.is_all_guilty and is_exact),
        is_sure=(seen.call is not None and seen.call.is_trained) or (here.is_sure and is_exact),
    )


def _is_a_mask(origin: Suspect) -> bool:
    seen, maker = origin.seen, origin.became_nan_in
    if seen.was_asked_for:
        assert seen.call is not None
        is_deliberate = not any(each != each for each in seen.call.arguments if type(each) is float)
    else:
        is_deliberate = seen.call is None and seen.values.most < math.inf
    return is_deliberate and not (maker and maker.family in ops.LAYERS)


def _merged(suspects: Sequence[Suspect]) -> list[Suspect]:
    """One for each entry, however many ways lead to it."""
    merged: dict[Seen, Suspect] = {}
    for suspect in suspects:
        other = merged.get(suspect.seen, suspect)
        both = None if suspect.used is None or other.used is None else torch.logical_or(suspect.used, other.used)
        is_as_sure = _sureness(suspect) == _sureness(other)
        merged[suspect.seen] = other._replace(used=both) if is_as_sure else max(other, suspect, key=_sureness)
    return list(merged.values())


def _sureness(suspect: Suspect) -> tuple[bool, bool]:
    return suspect.is_sure, suspect.is_all_guilty


def _is_in_doubt(verdict: Verdict) -> bool:
    return len(verdict.suspects) > 1 or not verdict.is_complete
