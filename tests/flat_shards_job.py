"""One rank of a two-rank job whose optimizer owns a plain shard, as DeepSpeed's and Megatron's do."""

import os

import torch
import torch.distributed as dist

import torchguard


def train(spoilt_rank):
    """Each group takes a step of its own, and then the ranks gather their shards."""
    shards = [torch.nn.Parameter(torch.zeros(4)) for _ in range(2)]
    optimizer = torch.optim.AdamW([{"params": [shard]} for shard in shards])
    groups = optimizer.param_groups
    for step in range(1, 5):
        for group, shard in zip(groups, shards):
            is_spoilt = (step, shard is shards[1], dist.get_rank()) == (2, True, spoilt_rank)
            shard.grad = torch.full((4,), float("nan") if is_spoilt else 1.0)
            optimizer.param_groups = [group]
            optimizer.step()
        if spoilt_rank is not None:
            os.write(1, f"rank {dist.get_rank()} has taken step {step}\n".encode())
        dist.all_gather([torch.empty(8), torch.empty(8)], torch.cat(shards).detach())
    os.write(1, b"finished\n")


dist.init_process_group("gloo")
torchguard.enable(finite="step")
train(None)
train(1)
