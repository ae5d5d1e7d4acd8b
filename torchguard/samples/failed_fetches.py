"""Errors in loading or collating a batch, and what goes with them from a worker to the program."""

from __future__ import annotations

import functools
import sys
import traceback
from typing import Any, Callable

from ..errors import GuardError
from ..messages import notes
from ..messages.notes import SampleInfo
from ..messages.text import shown
from ..runtime import internals, stack
from ..runtime.internals.loaders import Collation
from ..state import policy
from ..state.internal_errors import attempt, is_interruption
from .batches import plain_copy
from .indices import being_loaded
from .passes import is_unwatched

# On an error. They are pickled with it, so they hold plain values.
_UNCOLLATED = "_torchguard_uncollated"  # the indices of a batch that could not be collated
_FROM_A_STREAM = "_torchguard_from_a_stream"


def fetch(fetch_batch: Callable[..., Any], fetcher: Any, args: Any, kwargs: Any) -> Any:
    active = policy.current()
    try:
        if active is None or active.finite is None:
            return fetch_batch(*args, **kwargs)
        with policy.without_finite():  # so that the backtrace of a NaN ends at the batch, whose rows are known
            return fetch_batch(*args, **kwargs)
    except StopIteration:
        raise
    except Exception as error:
        attempt(functools.partial(_note_the_place, error, fetcher), "naming a sample")
        raise


def _note_the_place(error: Exception, fetcher: Any) -> None:
    """At once, and not when the program ends, because a worker's error reaches the program only as text."""
    steps = list(traceback.walk_tb(error.__traceback__))
    if is_interruption(error):
        return
    if (collation := internals.loaders.collation_in(steps)) is not None:
        if collation.facts.is_map_style:
            vars(error)[_UNCOLLATED] = plain_copy(collation.indices)
    elif not isinstance(fetcher, internals.loaders.FETCHER):
        vars(error)[_FROM_A_STREAM] = True
    else:
        from . import naming, records

        frames = [frame for frame, _ in steps]
        for index in map(plain_copy, being_loaded(frames, fetcher.dataset)):
            if index is not None:
                remarks = naming.remarks_on(fetcher.dataset, index, None, records.files_in_use(frames))
                sample = f"dataset[{shown(index)}]" + f" ({', '.join(remarks)})" * bool(remarks)
                notes.add_note(error, f"{notes.PREFIX}this happened in {sample}, while it was being loaded.")
                notes.attach(error, SampleInfo((index,), [("sample", sample)]))


def has_ended_a_stream(error: BaseException) -> bool:
    """Whether it came out of an iterable dataset, whose generator then gives nothing more."""
    return any(_FROM_A_STREAM in vars(link) for link in notes.causes_of(error))


def collation_behind(error: BaseException) -> Collation | None:
    """For an error that is not a refusal."""
    if is_unwatched.get() or isinstance(error, GuardError) or is_interruption(error):
        return None
    steps = list(traceback.walk_tb(error.__traceback__))
    if collation := internals.loaders.collation_in(steps):
        return collation
    indices, iterator = vars(error).get(_UNCOLLATED), internals.loaders.iterator_in(frame for frame, _ in steps[::-1])
    return None if indices is None or iterator is None else Collation(internals.loaders.facts_of(iterator), indices, [])


def send_error(initialize: Callable[..., None], sent: Any, args: Any, kwargs: Any) -> None:
    """A worker sends an error as its type and its traceback's text."""
    initialize(*args, **kwargs)
    if (error := sys.exc_info()[1]) is not None:
        info = notes.sample_info(error) or SampleInfo()
        refused = getattr(info.load_again, "refused_in_collation", None)
        marks = {name: vars(error)[name] for name in (_UNCOLLATED, _FROM_A_STREAM) if name in vars(error)}
        sent.torchguard = notes.samples_named_in(error), info.facts, refused, marks
        # From Python 3.11, that text has the notes already.
        sent.exc_msg += "".join(f"{note}\n" for note in notes.own_notes(error) if note not in sent.exc_msg)


def receive_error(
    postpone: Callable[..., Any], raise_it: Callable[[], None], sent: Any, args: Any, kwargs: Any
) -> None:
    """`postpone` is given the loader and what its collate function was refused for."""
    try:
        raise_it()
    except Exception as error:
        if hasattr(sent, "torchguard"):
            samples, facts, refused, marks = sent.torchguard
            vars(error).update(marks)
            iterator = internals.loaders.iterator_in(stack.frames()) if refused else None
            later = None if iterator is None else postpone(internals.loaders.facts_of(iterator), *refused)
            if samples or facts:
                notes.attach(error, SampleInfo(samples, facts, later))
        raise
