"""Where a search for the program's tensors starts: its variables, and those of errors that it has kept."""

from __future__ import annotations

import sys
from typing import Iterator, NamedTuple, Sequence

from ...explain import notes
from ...explain.failed_call import FailedCall, places_in
from ...frames import variables_of
from ...runtime import stack
from ...runtime.objects import attributes_of, spelled
from ...runtime.source import Place
from .reach import Reached, Root

LAST_ERROR = "sys.last_value"


def live_variables(call: FailedCall) -> Iterator[Reached]:
    """The innermost frames come first, and the program's own before a library's."""
    in_forward = set(call.forward_frames)
    for place in sorted(call.places, key=lambda place: stack.is_plumbing(place.site.file)):
        if not stack.is_standard(place.site.file):
            yield from _locals_at(place, is_in_forward=place.frame in in_forward)
    for module in list(sys.modules.values()):
        namespace = attributes_of(module)
        name, file = namespace.get("__name__"), namespace.get("__file__")
        if name == "__main__" or (type(file) is str and stack.roles[file] == stack.USER):
            prefix = "" if name == "__main__" else f"{name}."
            yield from (Reached(Root(prefix + key), (), value) for key, value in _public(namespace))


def _locals_at(place: Place, is_in_forward: bool = False) -> Iterator[Reached]:
    for name, value in _public(variables_of(place.frame)):
        yield Reached(Root(name, place.site, is_in_forward), (), value)


def _public(namespace: dict[str, object]) -> list[tuple[str, object]]:
    return [(name, value) for name, value in list(namespace.items()) if type(name) is str and not _is_special(name)]


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class EarlierError(NamedTuple):
    name: str | None  # by which it is kept. None for one that is being handled
    kind: str
    places: Sequence[Place]  # those whose frames only it keeps

    def variables(self) -> Iterator[Reached]:
        return (reached for place in self.places for reached in _locals_at(place))


def earlier_errors(call: FailedCall, error: BaseException, kept: Sequence[Reached]) -> Iterator[EarlierError]:
    candidates: list[tuple[str | None, object]] = [(None, link) for link in notes.chain_of(error)]
    candidates.append((LAST_ERROR, getattr(sys, "last_value", None)))
    candidates += [(f"{root.name}{spelled(path)}".lstrip("."), value) for root, path, value in kept]
    known = set(call.frames)
    for name, candidate in candidates:
        for link in notes.chain_of(candidate) if isinstance(candidate, BaseException) else ():
            places = [place for place in places_in(link.__traceback__) if place.frame not in known]
            known.update(place.frame for place in places)
            if places:
                yield EarlierError(name, type(link).__name__, places)
