"""The tables of the `datasets` library. These read its Arrow data, and call no transform or decoder."""

from __future__ import annotations

import os
from typing import Any

_FLOATS = ("float", "double", "halffloat")


def is_a_table(dataset: Any) -> bool:
    return (type(dataset).__module__, type(dataset).__qualname__) == ("datasets.arrow_dataset", "Dataset")


def has_a_transform(table: Any) -> bool:
    """It is handed whole batches."""
    return bool(vars(table).get("_format_type") == "custom")


def stored_row(table: Any, index: int) -> int:
    """Shuffling, splitting and filtering leave the rows where they are, and add a list of their numbers."""
    order = vars(table).get("_indices")
    return index if order is None else int(order.column(0)[index].as_py())


def is_as_loaded(table: Any) -> bool:
    """`map` writes the rows anew, to a cache file or a read-only buffer, and a `select` of a range cuts them."""
    first = table.data.column(0).chunk(0)
    of_the_order = getattr(vars(table).get("_indices"), "path", None)
    if files := [os.path.basename(file["filename"]) for file in table.cache_files if file["filename"] != of_the_order]:
        is_rewritten = any(name.startswith(("cache-", "tmp")) for name in files)
    else:
        is_rewritten = not all(buffer.is_mutable for buffer in filter(None, first.buffers()))
    splits = [split.num_examples for split in (table.info.splits or {}).values()]
    is_cut = first.offset or (splits and table.data.num_rows not in splits)
    return not (is_rewritten or is_cut)


def file_in(table: Any, index: int) -> str | None:
    """Of its first column of images, sounds or videos."""
    for name, feature in table.features.items():
        if type(feature).__name__ in ("Image", "Audio", "Video"):
            cell = table.data.column(name)[stored_row(table, index)]
            return cell["path"].as_py() if cell.is_valid else None
    return None


def empty_cells(table: Any, column: str) -> list[int]:
    """Their indices, in a column of floats."""
    if column not in table.column_names or str((values := table.data.column(column)).type) not in _FLOATS:
        return []
    order = vars(table).get("_indices")
    is_empty = values.is_null(nan_is_null=True)
    return list(map(int, (is_empty if order is None else is_empty.take(order.column(0))).to_numpy().nonzero()[0]))
