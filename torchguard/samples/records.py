"""What a dataset knows of its samples without loading them: their files and rows, its classes, its empty cells."""

from __future__ import annotations

import bisect
import inspect
import mimetypes
import os
import pathlib
import re
from types import CodeType, FrameType
from typing import Any, Sequence

from torch.utils.data import ConcatDataset

from ..frames import cached_by_code, variables_of
from ..introspect.objects import attribute, attributes_of, is_a
from ..runtime.internals import tables
from ..state.internal_errors import unless_it_fails
from .failing_tensor import LABELS
from .indices import below_subsets, underlying

_FILE = re.compile(r"[^\n]{1,500}\.[A-Za-z][A-Za-z0-9]{1,4}\Z")
_MOST_FILES = 2  # as an image and its mask


def _within(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The part of a ConcatDataset that has the sample, and its index there."""
    if type(dataset) is not ConcatDataset or type(index) is not int:
        return dataset, index
    which = bisect.bisect_right(dataset.cumulative_sizes, index)
    part, index = dataset.datasets[which], index - [0, *dataset.cumulative_sizes][which]
    return _within(below_subsets(part), underlying(part, index))


def original_row(dataset: Any, index: Any) -> str | None:
    """In the table from which this one was shuffled, split or filtered."""
    dataset, index = _within(dataset, index)
    row = tables.stored_row(dataset, index) if tables.is_a_table(dataset) and type(index) is int else index
    if row == index:
        return None
    if tables.is_as_loaded(dataset):
        return f"row {row} of the original table"
    return f"row {row} of the table underneath, which map() or select() may have renumbered"


def files_of(dataset: Any, index: Any) -> list[str]:
    dataset, index = _within(dataset, index)
    if type(index) is not int:
        return []
    if tables.is_a_table(dataset):
        return list(filter(None, [tables.file_in(dataset, index)]))
    lists = (attribute(dataset, name) for name in _indexed_by_getitem(type(dataset)))
    entries = [each[index] for each in lists if type(each) in (list, tuple) and 0 <= index < len(each)]
    return _files_among(entries)


def files_in_use(frames: Sequence[FrameType]) -> list[str]:
    """Those that a failing `__getitem__` has in its variables, or that PIL was reading."""
    getters = (frame for frame in frames if frame.f_code.co_name == "__getitem__")
    images = (variables_of(frame).get("self") for frame in frames if frame.f_globals.get("__name__") == "PIL.ImageFile")
    read = [attribute(image, "filename") for image in images]
    held = [read] if any(read) else [list(variables_of(frame).values()) for frame in getters]
    return [file for values in held for file in _files_among(values) if os.path.isfile(file)][:_MOST_FILES]


def _files_among(entries: Sequence[Any]) -> list[str]:
    """An entry may be a record, such as a path with its label."""
    records = (
        entry.values() if type(entry) is dict else entry if type(entry) in (tuple, list) else [entry]
        for entry in entries
    )
    names = (
        str(item) for record in records if len(record) < 10 for item in record if is_a(item, (str, pathlib.PurePath))
    )
    return list(dict.fromkeys(name for name in names if _FILE.match(name) and _is_a_path(name)))[:_MOST_FILES]


def _is_a_path(name: str) -> bool:
    """And not a text that happens to end like one."""
    has_the_look = re.search(r"[/\\\d]", name) or os.path.splitext(name)[1].lower() in mimetypes.types_map
    return bool(has_the_look and " " not in name) or os.path.isfile(name)


def _indexed_by_getitem(kind: type) -> list[str]:
    """The attributes that `__getitem__` indexes with its argument as it came, also through `super()`."""
    names: list[str] = []
    for base in kind.__mro__:
        if (code := getattr(vars(base).get("__getitem__"), "__code__", None)) is not None:
            own, passes_it_on = _uses_of_the_index(code)
            names += own
            if not passes_it_on:
                break
    return names


@cached_by_code
def _uses_of_the_index(code: CodeType) -> tuple[list[str], bool]:
    source = unless_it_fails(lambda: inspect.getsource(code))
    if isinstance(source, Exception) or code.co_argcount != 2:
        return [], False
    owner, index = code.co_varnames[:2]
    if re.search(rf"(?m)^\s*(for )?[\w, ]*\b{index}\b[\w, ]*(\S{{0,2}}=[^=]| in )", source.partition("\n")[2]):
        return [], False  # it may be another number by then
    passes_it_on = re.search(rf"super\([^)]*\)\.__getitem__\({index}\)", source) is not None
    return re.findall(rf"\b{owner}\.(\w+)\[{index}\]", source), passes_it_on


def classes_of(dataset: Any) -> list[str]:
    """Of an ImageFolder or the like, unless it maps its labels."""
    dataset = below_subsets(dataset)
    loads_by = getattr(inspect.getattr_static(type(dataset), "__getitem__", None), "__qualname__", "")
    is_plain = loads_by == "DatasetFolder.__getitem__" and attribute(dataset, "target_transform") is None
    is_whole = is_plain and len(attribute(dataset, "samples")) == len(attribute(dataset, "targets"))  # not filtered
    return list(map(str, attribute(dataset, "classes"))) if is_whole else []


def missing_labels(dataset: Any) -> tuple[str, str, list[Any]] | None:
    """The holder, the name and the empty cells of the column of labels, if a table or a pandas frame has just one."""
    dataset = below_subsets(dataset)
    if tables.is_a_table(dataset):
        names = filter(LABELS.search, dataset.column_names)
        found = [("dataset", name, tables.empty_cells(dataset, name)) for name in names]
    else:
        frames = [(name, held) for name, held in attributes_of(dataset).items() if _is_a_frame(held)]
        found = [
            (f"dataset.{holder}.iloc", name, frame[name].isna().to_numpy().nonzero()[0].tolist())
            for holder, frame in frames
            for name in frame.columns
            if type(name) is str and LABELS.search(name) and frame.columns.is_unique
        ]
    usual = [column for column in found if column[1].lower() in ("label", "labels")] or found
    return usual[0] if len(usual) == 1 and usual[0][2] else None


def _is_a_frame(value: Any) -> bool:
    return type(value).__name__ == "DataFrame" and type(value).__module__.partition(".")[0] == "pandas"
