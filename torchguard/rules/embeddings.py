"""Embedding tables."""

from __future__ import annotations

from typing import Any, ClassVar, Iterator

import torch
from torch import Tensor

from ..checks.conditions import INT_OR_LONG, Condition
from ..checks.rule import FastPath, Range, explicit_rule, value_rule
from ..frames import argument_of, variables_of
from ..messages.invocation import Invocation
from ..messages.kinds import Kind
from ..reroute.rule import reroutes
from ..reroute.sizes import Sizes, UpperBounds, product, sizes
from ..runtime import stack
from ..runtime.installed import BUILD
from ..runtime.tensors import holds_integers
from .assertions import as_check_indices
from .segments import offsets_conditions

_MAX = 2  # how aten spells the mode
# From these releases on, the kernels are known to assert: a bag's on a negative id, and that of max_norm at all.
_BAG_ASSERTS, _RENORM_ASSERTS = BUILD.release >= (2, 11), BUILD.release >= (2, 14)


def _looks_up(weight: Tensor, ids: Tensor) -> bool:
    return weight.dim() == 2 and ids.dtype in INT_OR_LONG and ids.device == weight.device


def _ids(weight: Tensor, ids: Tensor, index_error: Any = False, low: int = 0) -> Condition:
    return Condition(Kind.ID, "input", ids, low=low, high=weight.shape[0] - 1, subject=weight, index_error=index_error)


class _Renorm:
    was_seen = False  # few programs use `max_norm`, and the others should not pay for a look at the stack


def _checked_before_renorm() -> bool:
    frame = stack.functional_frame() if _Renorm.was_seen else None
    return frame is not None and argument_of(frame, "max_norm") is not None


_IDS = Range(Kind.ID, "input", "input", size_of="weight")
_OFFSETS = Range(
    Kind.OFFSET,
    "offsets",
    "offsets",
    size_of="input",
    may_equal_the_size=True,
    shows_subject=False,
    never_read=(0,),
    last_is_unread_if="include_last_offset",
)
_ORDER = _OFFSETS._replace(kind=Kind.ORDER, size_of=None, ascends=True)


@value_rule(
    "embedding",
    "embedding embedding.out",
    "input",
    cpu_checks=True,
    calls="index_select gather",
    fast_path=FastPath([_IDS], unless=[_checked_before_renorm]),
)
def embedding(weight: Tensor, input: Tensor, *_: Any, **out: Any) -> Iterator[Condition]:
    """`embedding`: each id lies in [0, rows). -1 is refused even when it is the `padding_idx`."""
    if _looks_up(weight, input) and weight.shape[1] and not _checked_before_renorm():
        yield _ids(weight, input, index_error=True)


@value_rule("embedding", "embedding_renorm_", "input")
def embedding_renorm(weight: Tensor, input: Tensor, *_: Any) -> Iterator[Condition]:
    """With `max_norm`, the ids, and a bag's offsets, are checked before any weight is rewritten."""
    if not _looks_up(weight, input):
        return
    _Renorm.was_seen = True
    rows, frame = weight.shape[0], stack.functional_frame()
    if frame is None:
        # On its own it counts from the end; a lookup does not.
        yield _ids(weight, input, index_error=True, low=-rows)._replace(has_assert=_RENORM_ASSERTS)
        return
    variables, lookup = variables_of(frame), frame.f_code.co_name
    arguments: tuple[Tensor, ...] = input, weight
    options = {"max_norm": variables["max_norm"]}
    ids = _ids(weight, input, index_error=lambda id: lookup != "embedding_bag" or not -rows <= id < rows)
    conditions = [ids._replace(has_assert=_RENORM_ASSERTS)]
    if lookup == "embedding_bag":
        arguments += (variables["offsets"],)
        options["include_last_offset"] = variables["include_last_offset"]
        conditions += _bag_offsets(input, variables["offsets"], variables["include_last_offset"])
    whole_call = Invocation(f"torch.nn.functional.{lookup}", ("input", "weight", "offsets"), arguments, options)
    yield from (condition._replace(shown_by=whole_call) for condition in conditions)


def _bag_offsets(input: Tensor, offsets: Tensor, include_last_offset: bool) -> Iterator[Condition]:
    is_well_formed = input.dim() == offsets.dim() == 1 and offsets.dtype in INT_OR_LONG
    if not is_well_formed or offsets.device != input.device:
        return
    if len(offsets) > include_last_offset:
        # On CUDA the first bag begins at 0, and the last one ends with the ids, whatever the offsets say.
        never_read = (0, len(offsets) - 1) if include_last_offset else (0,)
        for condition in offsets_conditions(offsets, len(input), first_is_zero=True):
            yield condition._replace(never_read=never_read)
    elif len(input) and not include_last_offset:
        yield Condition(
            Kind.BAG_COUNT, "offsets", torch.zeros((), dtype=torch.long, device="cpu"), low=1, derived_from=offsets
        )


@value_rule(
    "embedding_bag",
    "_embedding_bag _embedding_bag_forward_only",
    "input offsets",
    reshaped=True,
    calls="index_add index_select",
    fast_path=FastPath([_OFFSETS, _ORDER, _IDS], unless=[_checked_before_renorm], has_assert=_BAG_ASSERTS),
)
def embedding_bag(
    weight: Tensor,
    input: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    *_: Any,
) -> Iterator[Condition]:
    """`embedding_bag`: each id lies in [0, rows); offsets stay within the input, do not decrease, and
    are not empty if there are ids."""
    if not _looks_up(weight, input) or _checked_before_renorm():
        return
    on_offsets = list(_bag_offsets(input, offsets, include_last_offset))
    if not on_offsets:
        return
    yield from on_offsets
    ids = _ids(weight, input)._replace(has_assert=_BAG_ASSERTS)
    if include_last_offset and input.device.type == "cpu" and 0 <= int(offsets[-1]) < len(input):
        ids = ids._replace(values=input[: int(offsets[-1])], derived_from=input)  # the CPU stops at the last offset
    yield ids


@reroutes("large_embedding_bag", "embedding_bag embedding_bag.padding_idx")
class large_embedding_bag(Sizes):
    """`embedding_bag` on a huge table: with 64-bit ids."""

    upper_bounds: ClassVar[UpperBounds] = {"elements": [product(sizes("weight"))]}

    def __init__(
        self, weight: Tensor, input: Tensor, offsets: Tensor, by_frequency: bool = False, mode: int = 0, *_: Any
    ) -> None:
        self.input, self.takes_max_by_int32 = weight, mode == _MAX and input.dtype == torch.int32


@explicit_rule("embedding", "Tensor weight, Tensor target, str name", "target")
def fused_embedding(weight: Tensor, target: Tensor, name: str) -> Iterator[Condition]:
    if weight.dim() == 2 and holds_integers(target):
        call = as_check_indices(target, weight.shape[0], None, name)
        yield _ids(weight, target, index_error=True)._replace(argument=name, shown_by=call)
