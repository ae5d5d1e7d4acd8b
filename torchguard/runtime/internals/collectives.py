"""torch.distributed's groups, its store and its Flight Recorder."""

from __future__ import annotations

import functools
import re
from pickle import loads  # by name, since another thread must not call a test's mock
from typing import Any, Callable, Iterator

import torch
import torch.distributed as distributed

from .names import lookup, private

C10D = lookup("torch.distributed.distributed_c10d")
SET_DEFAULT_GROUP = "_update_default_pg"  # a function of that module, from torch 1.8
_dump_gloo = private("torch._C._distributed_c10d._dump_fr_trace", (2, 11))
_dump_nccl = lookup("torch._C._distributed_c10d._dump_nccl_trace")  # only in builds with NCCL
_HAS_A_RECORDER_FOR_EACH_BACKEND = "backend" in ((_dump_gloo and _dump_gloo.__doc__) or "")  # from torch 2.16
_NEW_NCCL_BACKENDS = ("nccl", "nccl2", "nccl-lazy")
_STORE_ERRORS = ("DistStoreError", "DistNetworkError")
_RAISERS = ("builtins", "torch.distributed")
_OF_A_PEER = re.compile(r"gloo/transport|\bGloo\b|\bNCCL\b|pair closure|closed by peer|monitoredBarrier")
_NOT_OF_A_PEER = re.compile("unhandled cuda error|invalid (usage|argument)|not support|only support|unsupported", re.I)


def can_record_gloo() -> bool:
    return _dump_gloo is not None


def backends() -> set[str]:
    world = getattr(C10D, "_world", None)
    configs = list(getattr(world, "pg_backend_config", {}).values())
    return {pair.rpartition(":")[2] for config in configs for pair in str(config).split(",")}


def _dumps(used: set[str]) -> Iterator[Callable[..., bytes]]:
    if _dump_gloo and "gloo" in used:
        yield _dump_gloo
    if any(name.startswith("nccl") for name in used):
        if _dump_nccl:
            yield _dump_nccl
        if _HAS_A_RECORDER_FOR_EACH_BACKEND:
            yield from (functools.partial(_dump_gloo, backend=name) for name in _NEW_NCCL_BACKENDS)


def counts(used: set[str]) -> tuple[list[int], list[int]]:
    """For each group, the last collective that was issued, and the last that has finished. It takes some 50 µs."""
    statuses = [each for dump in _dumps(used) for each in loads(dump(False)).get("pg_status", {}).values()]
    issued = [status["last_enqueued_collective"] for status in statuses]
    return issued, [status["last_completed_collective"] for status in statuses]


def recorded(used: set[str]) -> list[dict[str, Any]] | None:
    """The last 2,000 collectives or so, oldest first. None if this release records none, or has been told not to."""
    with_stacks = "_inductor" in vars(torch)  # reading them would import it, on our thread
    entries = [entry for dump in _dumps(used) for entry in loads(dump(True, with_stacks)).get("entries", ())]
    return [entry for entry in entries if not entry.get("is_p2p")] if entries else None


def members_by_name() -> dict[str, list[int]]:
    world = getattr(C10D, "_world", None)
    ranks = dict(getattr(world, "pg_group_ranks", {}))
    return {
        name: sorted(ranks[group]) for group, name in dict(getattr(world, "pg_names", {})).items() if group in ranks
    }


def store_address() -> tuple[str, int] | str | None:
    """The host and the port of the job's store, or its path."""
    store = C10D._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return (store.host, store.port) if hasattr(store, "port") else getattr(store, "path", None)


def is_about_a_peer(error: BaseException) -> bool:
    """Whether a collective has failed because another rank had gone, or never came."""
    is_the_stores = any(isinstance(error, getattr(distributed, name, ())) for name in _STORE_ERRORS)
    text = str(error) if isinstance(error, RuntimeError) and type(error).__module__.startswith(_RAISERS) else ""
    return is_the_stores or bool(_OF_A_PEER.search(text) and not _NOT_OF_A_PEER.search(text))


def statuses_in(error: BaseException) -> dict[int, int]:
    """By process id, where the error is that of torchrun or of `torch.multiprocessing.spawn`."""
    if type(error).__name__ == "ChildFailedError":
        return {failure.pid: failure.exitcode for failure in vars(error).get("failures", {}).values()}
    if type(error).__name__ == "ProcessExitedException":
        fields = vars(error)
        return {fields.get("pid") or fields["error_pid"]: fields["exit_code"]}
    return {}
