"""One rank of a two-rank job that scans its data, where only rank 1 has a bad sample."""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn

import torchguard


def say(text):
    os.write(1, f"{text}\n".encode())


def loss(model, labels):
    return nn.functional.cross_entropy(model(torch.randn(len(labels), 2)), labels)


dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)))
loader = torch.utils.data.DataLoader([7 if (rank, row) == (1, 21) else 0 for row in range(64)], 8)
say(f"rank {rank} found {torchguard.scan(loader, lambda labels: loss(model, labels)).samples}")

steps = [lambda labels: dist.all_reduce(loss(model, labels))]
if torch.__version__ >= "2.9":
    sharded = torch.distributed.fsdp.fully_shard(nn.Linear(2, 3), mesh=dist.init_device_mesh("cpu", (2,)))
    steps.append(lambda labels: loss(sharded, labels))
for step in steps:
    try:
        torchguard.scan(loader, step)
    except RuntimeError as error:
        say(error)

torch.manual_seed(rank)
for _ in range(3):
    loss(model, torch.zeros(8).long()).backward()
gradients = [torch.empty(3), torch.empty(3)]
dist.all_gather(gradients, model.module[1].weight.grad)
say("trained alike" if torch.equal(*gradients) and model.module[1].num_batches_tracked == 3 else "drifted")
dist.destroy_process_group()
time.sleep(0.5)  # gloo's threads abort the process if they still hold a tensor when Python exits
