"""Notes on an error that keeps its type, its `args` and its text."""

from __future__ import annotations

from typing import Iterator

from ..errors import InvalidInputError, NonFiniteError

PREFIX = "torchguard: "


def add_note(error: BaseException, note: str) -> None:
    """Once. As `error.add_note`, which Python has only from 3.11."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def notes_of(error: BaseException) -> list[str]:
    return [note for note in vars(error).get("__notes__", ()) if isinstance(note, str)]


def own_notes(error: BaseException) -> list[str]:
    return [note for note in notes_of(error) if note.startswith(PREFIX)]


def chain_of(error: BaseException) -> Iterator[BaseException]:
    """The error and those behind it, since a framework may have wrapped one in its own."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__context__ if link.__cause__ is None else link.__cause__


def refusal_behind(error: BaseException | None) -> InvalidInputError | NonFiniteError | None:
    """A library may raise an error of its own in answer to ours."""
    seen = set()
    while isinstance(error, Exception) and id(error) not in seen:
        if isinstance(error, (InvalidInputError, NonFiniteError)):
            return error
        seen.add(id(error))
        error = error.__cause__
    return None
