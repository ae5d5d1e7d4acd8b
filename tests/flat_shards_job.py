"""One rank of a two-rank job whose optimizer owns a plain shard, as DeepSpeed's and Megatron's do."""

import sys

import torch
import torch.distributed as dist

import torchguard
from torchguard.debug.finite import meeting


def train(spoilt_ranks, steps=4):
    """Each group takes a step of its own, and then the ranks gather their shards."""
    shards = [torch.nn.Parameter(torch.zeros(4)) for _ in range(2)]
    optimizer = torch.optim.AdamW([{"params": [shard]} for shard in shards])
    groups = optimizer.param_groups
    try:
        for step in range(1, steps + 1):
            for group, shard in zip(groups, shards):
                is_spoilt = (step, shard is shards[1]) == (2, True) and dist.get_rank() in spoilt_ranks
                gradient = shard.grad = torch.full((4,), float("nan") if is_spoilt else 1.0)
                optimizer.param_groups = [group]
                optimizer.step()
                assert shard.grad is gradient
            dist.all_gather([torch.empty(8), torch.empty(8)], torch.cat(shards).detach())
        outcome = "finished"
    except torchguard.NonFiniteError as error:
        outcome = f"stopped in {step}: {str(error).splitlines()[0]}"
    dist.barrier()  # as a program does that saves a checkpoint
    assert all(shard.isfinite().all() for shard in shards)
    sys.stdout.write(f"{spoilt_ranks} rank {dist.get_rank()} {outcome}\n")


def step_on_one_rank():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], 0.1)
    for value in (1.0, float("nan"), 1.0, 1.0, 1.0):
        weight.grad = torch.tensor([value])
        optimizer.step()


dist.init_process_group("gloo")
torchguard.enable(finite="step")
for ranks in ((), (1,), (0, 1), ()):
    train(ranks)
if dist.get_rank() == 0:
    meeting._FIRST_WAIT_SECONDS = 0.01
    try:
        step_on_one_rank()
    except torchguard.NonFiniteError as error:
        sys.stdout.write(f"alone: {str(error).splitlines()[0]}\n")
dist.barrier()
dist.destroy_process_group()
