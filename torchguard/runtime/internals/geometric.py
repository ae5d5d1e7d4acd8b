"""How PyTorch Geometric stores a graph and a batch of graphs. Nothing here imports it."""

from __future__ import annotations

import sys
from typing import Any, Iterable

import torch


def _is_its(value: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(f"torch_geometric.data.{module}"), name, None)
    return kind is not None and type.__subclasscheck__(kind, type(value))


def _attributes(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def _store_of(graph: Any) -> Any:
    return _attributes(graph).get("_store", _attributes(graph).get("_global_store"))


def is_a_graph(value: Any) -> bool:
    return _is_its(value, "data", "BaseData")


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The fields of a graph, and its stores for each type of node and edge. None for any other thing."""
    if _is_its(value, "storage", "BaseStorage"):
        return dict.items(_attributes(value).get("_mapping", {}))
    if not is_a_graph(value):
        return None
    own = _attributes(value)
    fields = items_of(_store_of(value)) or ()
    return [*fields, *own.get("_node_store_dict", {}).items(), *own.get("_edge_store_dict", {}).items()]


def is_loaded() -> bool:
    return "torch_geometric" in sys.modules


def points_outside_itself(graph: Any) -> bool:
    """In a batch, such an index lands in the next graph and fails nothing. This calls the graph's own methods."""
    for store in graph.stores:
        for key, value in store.items():
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_floating_point():
                count = torch.as_tensor(graph.__inc__(key, value, store))  # what a batch adds for this graph
                if count.any() and ((value >= count) | (value < 0)).any():
                    return True
    return False


def slices_of(batch: Any, path: Iterable[Any]) -> Any:
    """A tensor that says where each graph's part of that field starts, and where the last one ends. Or None."""
    slices = _attributes(_store_of(batch)).get("_slice_dict")
    for key in path:
        slices = slices.get(key) if issubclass(type(slices), dict) else None  # type: ignore[union-attr]
    return slices
