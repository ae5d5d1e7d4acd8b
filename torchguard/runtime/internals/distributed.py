"""Process groups."""

from __future__ import annotations

import sys

import torch

from ..heap import instances_of


def gathered_parameters() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """FSDP2's whole parameters, which are those in the graph, each with the shard that stands for it in its module."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param"), "FSDPParam", None)
    records = [] if kind is None else [vars(record) for record in instances_of(kind)]
    return [(record["_unsharded_param"], record["sharded_param"]) for record in records if "_unsharded_param" in record]
