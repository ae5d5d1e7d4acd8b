"""The iterators of a DataLoader."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .names import private

ITERATOR = private("torch.utils.data.dataloader._BaseDataLoaderIter", (1, 5))
DRAW_INDICES = "_next_index"  # a method of the iterator
FETCHER = private("torch.utils.data._utils.fetch._MapDatasetFetcher", (1, 5))
WORKER_ERROR = private("torch._utils.ExceptionWrapper", (1, 5))  # carries an error out of a worker, as `exc_msg`


def fields_of_graph_batch(attributes: dict[str, Any]) -> Any:
    """Given the attributes of one of PyG's batches: the dict of its fields, or None."""
    store = attributes.get("_store")
    return None if store is None else object.__getattribute__(store, "__dict__").get("_mapping")


class LoaderFacts(NamedTuple):
    dataset: Any
    collate: Any
    is_map_style: bool
    is_in_order: bool
    makes_batches: bool


def facts_of(iterator: Any) -> LoaderFacts:
    return LoaderFacts(
        dataset=iterator._dataset,
        collate=iterator._collate_fn,
        is_map_style=iterator._dataset_kind == torch.utils.data.dataloader._DatasetKind.Map,
        is_in_order=getattr(iterator, "_in_order", True),
        makes_batches=iterator._auto_collation,
    )


def number_being_sent(iterator: Any) -> int | None:
    """The number with which the next batch goes to a worker. None if there are no workers."""
    return getattr(iterator, "_send_idx", None)


def number_last_received(iterator: Any) -> int | None:
    return iterator._rcvd_idx - 1 if hasattr(iterator, "_send_idx") else None


def batches_delivered(iterator: Any) -> int:
    return int(iterator._num_yielded)
