"""Errors in loading or collating a batch, and what goes with them from a worker to the program."""

from __future__ import annotations

import functools
import sys
import traceback
from typing import Any, Callable

from ...errors import GuardError, InvalidInputError
from ...explain import notes
from ...runtime import internals
from ...runtime.internals.loaders import Collation
from ...state import policy
from ...state.faults import attempt, is_interruption
from . import loading
from .memory import plain_copy
from .passes import is_in_torchs_order, is_unwatched

_UNCOLLATED = "_torchguard_uncollated"  # the indices of a batch that a worker could not collate


def fetch(fetch_batch: Callable[..., Any], fetcher: Any, args: Any, kwargs: Any) -> Any:
    active = policy.current()
    try:
        if active is None or active.finite is None:
            return fetch_batch(*args, **kwargs)
        with policy.without_finite():  # so that the trail of a NaN ends at the batch, whose rows are known
            return fetch_batch(*args, **kwargs)
    except Exception as error:
        attempt(functools.partial(loading.name_the_index, error, fetcher.dataset), "naming a sample")
        raise


def explain_collation(error: BaseException) -> str | None:
    collation = _collation_behind(error)
    if collation is None:
        return None
    from . import collating

    verdict = collating.about(collation, error)
    if verdict is None:
        return None
    notes.name_samples(error, verdict.samples)
    return verdict.text


def _collation_behind(error: BaseException) -> Collation | None:
    if is_unwatched.get() or not isinstance(error, Exception) or isinstance(error, GuardError):
        return None
    steps = list(traceback.walk_tb(error.__traceback__))
    if (indices := vars(error).get(_UNCOLLATED)) is not None:
        iterator = internals.loaders.iterator_in(frame for frame, _ in reversed(steps))
        return None if iterator is None else Collation(internals.loaders.facts_of(iterator), indices, [])
    collation = internals.loaders.collation_in(steps)
    return None if collation is None or is_interruption(error) else collation


def send_error(initialize: Callable[..., None], sent: Any, args: Any, kwargs: Any) -> None:
    """A worker sends an error as its type and its traceback's text."""
    error = sys.exc_info()[1]
    if error is None:
        return initialize(*args, **kwargs)
    sent.torchguard_uncollated = attempt(lambda: _explain_or_leave_for_later(error))
    sent.torchguard_samples = notes.samples_named_in(error)
    initialize(*args, **kwargs)
    # From Python 3.11, that text has the notes already.
    sent.exc_msg += "".join(f"{note}\n" for note in notes.own_notes(error) if note not in sent.exc_msg)


def _explain_or_leave_for_later(error: BaseException) -> Any:
    """The program may catch the error and go on with this worker, so none of its code may run again here."""
    collation = _collation_behind(error)
    if collation is None:
        return None
    if collation.facts.is_map_style:
        return plain_copy(collation.indices)
    if is_in_torchs_order(collation.facts) and (note := explain_collation(error)):
        notes.add_note(error, notes.PREFIX + note)
    return None


def receive_error(raise_it: Callable[[], None], sent: Any, args: Any, kwargs: Any) -> None:
    try:
        raise_it()
    except InvalidInputError as error:
        error.samples = getattr(sent, "torchguard_samples", ())
        raise
    except Exception as error:
        notes.name_samples(error, getattr(sent, "torchguard_samples", ()))
        if (indices := getattr(sent, "torchguard_uncollated", None)) is not None:
            vars(error)[_UNCOLLATED] = indices
        raise
