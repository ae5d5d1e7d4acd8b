"""Whether this process is one of a distributed job's."""

from __future__ import annotations

import multiprocessing
from typing import Any, Iterable, Sequence

import torch
import torch.distributed as distributed

from . import internals


def rank_and_size() -> tuple[int, int] | None:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def has_other_ranks() -> bool:
    return (rank_and_size() or (0, 1))[1] > 1


def is_a_helper_process() -> bool:
    """Such as a DataLoader's worker. The ranks that `multiprocessing` starts are not daemons."""
    return multiprocessing.current_process().daemon


def groups_that_share(parameters: Sequence[torch.Tensor]) -> list[Any]:
    """The process groups over which they are sharded. Under DDP there are none: every rank has the same gradients."""
    if not has_other_ranks():
        return []
    meshes = dict.fromkeys(parameter.device_mesh for parameter in parameters if hasattr(parameter, "device_mesh"))
    groups = [mesh.get_group(dim) for mesh in meshes for dim in range(mesh.ndim)]
    return groups or [distributed.group.WORLD] * any(map(internals.tensors.is_flattened_by_fsdp, parameters))


def any_rank(flags: Sequence[torch.Tensor], groups: Iterable[Any]) -> bool:
    """Whether any of the flags is set on any rank. Every rank of the groups has to ask."""
    vote = None
    for group in groups:
        place = _device_for_a_vote(group)
        if vote is None:
            vote = torch.stack([flag.to(place, non_blocking=place != "cpu") for flag in flags]).sum()
        vote = vote.to(place)
        distributed.all_reduce(vote, group=group)
    return bool(vote)


def _device_for_a_vote(group: Any) -> str:
    """The same on every rank, whatever its flags are on. A group made with no backend's name reports none."""
    devices = [pair.partition(":")[0] for pair in distributed.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in devices else devices[0]
