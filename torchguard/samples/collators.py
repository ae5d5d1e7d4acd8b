"""The collate functions that keep the order of their samples, and the places that they fill in themselves."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import Subset

from ..introspect.objects import attribute, is_a
from ..runtime import internals

_OF_TRANSFORMERS = "transformers.data.data_collator"
_STACKING = ("default_data_collator", "torch_default_data_collator", "DefaultDataCollator")
_PADDING = ("WithPadding", "ForTokenClassification", "ForSeq2Seq", "ForLanguageModeling", "ForMultipleChoice")


class Collator(NamedTuple):
    """Row i of each field of its batches comes from the i-th sample."""

    is_torchs: bool = False  # so a field has the same path in the sample
    joins_graphs: bool = False  # then a graph has several rows
    pads: bool = False
    label_padding: int = -100
    masks_tokens: bool = False


def collator_of(collate: Any) -> Collator | None:
    """None for any other, a subclass included."""
    if internals.loaders.is_torchs_collate(collate):
        return Collator(is_torchs=True)
    module, name = _definition_of(collate)
    if (module, name) == ("transformers.trainer_utils", "RemoveColumnsCollator"):  # as Trainer wraps any
        inner = collator_of(attribute(collate, "data_collator"))
        return inner and inner._replace(is_torchs=False)
    if (module, name) == ("torch_geometric.loader.dataloader", "Collater"):
        return Collator(joins_graphs=True)
    if module == _OF_TRANSFORMERS and name in _STACKING:
        return Collator()
    if module == _OF_TRANSFORMERS and name in (f"DataCollator{kind}" for kind in _PADDING):
        padding = attribute(collate, "label_pad_token_id")
        is_masking = attribute(collate, "mlm") is True
        return Collator(pads=True, label_padding=padding if type(padding) is int else -100, masks_tokens=is_masking)
    return None


def _definition_of(value: Any) -> tuple[str, str]:
    """Of a function, or of any other thing's class."""
    defined = value if type(value) is type(_definition_of) else type(value)
    return defined.__module__, defined.__qualname__


def keeps_the_order(dataset: Any) -> bool:
    """One that is asked for a whole batch at once may sort, drop or repeat samples."""
    method = inspect.getattr_static(dataset, "__getitems__", None)
    if is_a(dataset, Subset) and method is getattr(Subset, "__getitems__", None):
        return keeps_the_order(inspect.getattr_static(dataset, "dataset", None))
    if method is not None:
        return internals.tables.is_a_table(dataset) and not internals.tables.has_a_transform(dataset)
    lookup = inspect.getattr_static(type(dataset), "__getattr__", None)  # which might supply that method
    return lookup is None or _definition_of(lookup)[0].startswith(("torch.", "torch_geometric."))


def filled_in(collator: Collator, name: Any, values: Tensor, beside: dict[Any, Tensor]) -> Tensor | None:
    """Marks what is or may be padding, or a masked token. `beside` has the batch's fields of the same shape."""
    if values.dim() < 2 or values.is_floating_point():
        return None
    if name == "labels" and collator.pads:
        return values == collator.label_padding
    if name == "labels" and "attention_mask" in beside:  # a decoder's labels may have that shape by chance
        marked = beside["attention_mask"] == 0
        return marked if len(values[marked].unique()) == 1 else None
    if name in ("input_ids", "token_type_ids") and "attention_mask" in beside:
        marked = beside["attention_mask"] == 0
    elif collator.pads:
        marked = _in_the_first_run(values) | _in_the_first_run(values.flip(-1)).flip(-1)
    else:
        return None
    if collator.masks_tokens and name == "input_ids":
        marked |= beside["labels"] != -100 if "labels" in beside else True
    return marked


def _in_the_first_run(values: Tensor) -> Tensor:
    return (values != values[..., :1]).cumsum(-1) == 0
