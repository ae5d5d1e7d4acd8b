"""Whether skipping would end a loop or a stream, and not one step of it."""

from __future__ import annotations

import ast
import collections
import inspect
import weakref
from types import CodeType, WrapperDescriptorType
from typing import Any, Callable, Iterator

from torch.utils.data import DataLoader

from ..introspect import objects, operands, source
from ..introspect.failed_call import places_in
from ..introspect.source import Place
from ..messages import notes
from ..runtime import stack
from ..runtime.patching import Patches
from ..samples.passes import Pass, pass_listener
from ..state.internal_errors import unless_it_fails


class PassLog:
    """What a block has done with DataLoaders."""

    def __init__(self, has_failed: Callable[[], bool]) -> None:
        self.begun: list[int] = []  # the ids of the datasets
        self.older: dict[Pass, int] = {}  # begun outside the block, with how many batches each had delivered by then
        self._drawn_on: dict[Pass, int] = {}
        self._draws: collections.Counter[Pass] = collections.Counter()
        self._has_failed = has_failed

    def begin(self, dataset_id: int, iterator: Any) -> None:
        self.begun.append(dataset_id)
        before = self._delivered(dataset_id)
        unless_it_fails(lambda: weakref.finalize(iterator, self._forget_a_peek, dataset_id, before))

    def draw_on(self, loader_pass: Pass) -> None:
        self._draws[loader_pass] += 1
        if loader_pass not in self._drawn_on:
            self._drawn_on[loader_pass] = loader_pass.delivered
            if loader_pass.dataset_id not in self.begun:
                self.older[loader_pass] = loader_pass.delivered

    @property
    def has_made_a_whole_pass(self) -> bool:
        """From the first batch to past the last, with an iterator that was made before the block."""
        return any(not before and 1 < each.delivered < self._draws[each] for each, before in self.older.items())

    def _delivered(self, dataset_id: int) -> int:
        return sum(each.delivered - before for each, before in self._drawn_on.items() if each.dataset_id == dataset_id)

    def _forget_a_peek(self, dataset_id: int, before: int) -> None:
        """As `next(iter(loader))` is."""
        if self._delivered(dataset_id) == before + 1 and not self._has_failed():
            self.begun.remove(dataset_id)


class Subclasses:
    """One with its own `__iter__` may begin a pass without calling the DataLoader's, which is watched anyway."""

    def __init__(self) -> None:
        self._patches = Patches()
        self._watched: set[type] = set()

    def watch(self) -> None:
        for kind in _subclasses_of(DataLoader):
            if kind not in self._watched and "__iter__" in vars(kind):
                self._watched.add(kind)
                self._patches.wrap(kind, "__iter__", _begin)

    def stop(self) -> None:
        self._patches.undo()
        self._watched.clear()


def _subclasses_of(kind: type) -> Iterator[type]:
    subclass: type
    for subclass in type.__subclasses__(kind):
        yield subclass
        yield from _subclasses_of(subclass)


def _begin(make_iterator: Callable[[], Any], loader: Any, args: Any, kwargs: Any) -> Any:
    iterator = make_iterator(*args, **kwargs)
    if (listener := pass_listener.get()) is not None:
        listener.begin(id(objects.attribute(loader, "dataset")), iterator)
    return iterator


def may_have_upset_an_iterator(error: BaseException) -> bool:
    """Whether it has passed through a generator, which then ends, or through the like of `islice` and `zip`."""
    places = [place for link in notes.causes_of(error) for place in places_in(link.__traceback__)[::-1]]
    has_ended = (_is_a_generator(callee.frame.f_code, caller) for caller, callee in zip(places, places[1:]))
    was_fetching = "in DataLoader worker" in str(error) or any(
        each.frame.f_code.co_name == "__next__" for each in places
    )
    return any(has_ended) or any(_advances_an_unknown_iterator(place, was_fetching) for place in places)


def _is_a_generator(code: CodeType, caller: Place) -> bool:
    if not code.co_flags & inspect.CO_GENERATOR or stack.is_plumbing(code.co_filename):
        return False
    return caller.frame.f_globals.get("__name__") != "contextlib" and not _is_inline(code, caller)


def _advances_an_unknown_iterator(place: Place, was_fetching: bool) -> bool:
    """One that is written in C leaves no frame, and may have given up, or have taken an item from another."""
    if "next(" not in place.site.source() or stack.is_plumbing(place.site.file):
        return False
    expressions, operation = source.running_at(place)
    if operation is None and not was_fetching:  # before Python 3.11, it is not known which call on a line has failed
        return False
    running = [operation] if operation else [node for part in expressions for node in ast.walk(part)]
    calls = (node for node in running if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "next")
    kinds = (type(operands.value_of(iterator, place.frame)) for call in calls for iterator in call.args[:1])
    return any(
        type(inspect.getattr_static(kind, "__next__", None)) in (WrapperDescriptorType, type(None)) for kind in kinds
    )


def _is_inline(generator: CodeType, caller: Place) -> bool:
    """An expression that its own statement uses up."""
    if not any(generator is known for known in caller.frame.f_code.co_consts):
        return False
    last_lines = [statement.end_lineno or 0 for statement in source.enclosing_statements(caller)]
    return caller.line <= generator.co_firstlineno <= (last_lines[-1] if last_lines else caller.line)
