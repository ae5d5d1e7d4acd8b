"""Notes on an error that keeps its type, its `args` and its text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence

from ..errors import InvalidInputError, NonFiniteError

PREFIX = "torchguard: "
_SAMPLES = "_torchguard_samples"
_SAMPLE_INFO = "_torchguard_sample_info"
_SUBJECTS = "_torchguard_subjects"
_REFUSALS = (InvalidInputError, NonFiniteError)


@dataclass(frozen=True)
class SampleInfo:
    """What is known of the samples behind an error."""

    samples: tuple[Any, ...] = ()
    facts: Sequence[tuple[str, str]] = ()  # the first names the samples, or else the batch
    load_again: Callable[[], SampleInfo | None] | None = None  # to learn more, once the error has ended the program
    classes: Sequence[str] = ()  # the dataset's names for its labels


class _InfoCarrier(str):
    """An empty string, since programs put `vars(error)` into JSON, and an error takes no weak reference."""

    info: SampleInfo

    def __reduce__(self) -> Any:
        return type(None), ()  # a pickled error has the words and the numbers without it


def add_note(error: BaseException, note: str) -> None:
    """Once. As `error.add_note`, which Python has only from 3.11."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def withdraw(error: BaseException, headline: str) -> None:
    """For a note that a better one replaces."""
    for note in own_notes(error):
        if note.startswith(PREFIX + headline):
            vars(error)["__notes__"].remove(note)


def notes_of(error: BaseException) -> list[str]:
    return [note for note in vars(error).get("__notes__", ()) if isinstance(note, str)]


def own_notes(error: BaseException) -> list[str]:
    return [note for note in notes_of(error) if note.startswith(PREFIX)]


def has_said(error: BaseException, subject: str) -> bool:
    return any(subject in vars(link).get(_SUBJECTS, ()) for link in causes_of(error))


def mark_as_said(error: BaseException, subject: str) -> None:
    vars(error)[_SUBJECTS] = (*vars(error).get(_SUBJECTS, ()), subject)


def attach(error: BaseException, info: SampleInfo | None) -> None:
    if info is None or info == SampleInfo():
        return
    holder = vars(error)[_SAMPLE_INFO] = _InfoCarrier()
    holder.info = info
    if info.samples:  # for the report file, if the error is not ours
        vars(error)["samples" if isinstance(error, _REFUSALS) else _SAMPLES] = info.samples


def sample_info(error: BaseException) -> SampleInfo | None:
    return getattr(vars(error).get(_SAMPLE_INFO), "info", None)


def samples_named_in(error: BaseException) -> tuple[Any, ...]:
    named = (link.samples if isinstance(link, _REFUSALS) else vars(link).get(_SAMPLES) for link in causes_of(error))
    return next(filter(None, named), ())


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that it was raised from. One that merely happened while another was handled has none."""
    seen = set()
    while isinstance(error, Exception) and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def chain_of(error: BaseException) -> Iterator[BaseException]:
    """The error and those behind it, since a framework may have wrapped one in its own."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__context__ if link.__cause__ is None else link.__cause__


def members_of(error: BaseException) -> list[Exception]:
    """Of an exception group, Python's own or the backport's."""
    is_a_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    return [member for member in (error.exceptions if is_a_group else ()) if isinstance(member, Exception)]  # type: ignore[attr-defined]


def refusal_behind(error: BaseException | None) -> InvalidInputError | NonFiniteError | None:
    """A library may raise an error of its own in answer to ours."""
    return next((link for link in causes_of(error) if isinstance(link, _REFUSALS)), None)
