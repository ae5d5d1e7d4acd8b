"""Skip a bad batch under DDP. Run: torchrun --nproc-per-node 2 examples/skip_batch_on_all_ranks.py

If one rank skipped alone, its next gradients would be averaged with the others' current ones, and the ranks would
silently run a step apart. So the ranks vote before each part of the step in which DDP communicates.
"""

import hashlib
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import torchguard


def if_every_rank_can(work, device):
    """The result of `work()`, or None on all ranks if it was refused on any."""
    result = None
    try:
        result = work()
    except torchguard.InvalidInputError as error:
        print(error, file=sys.stderr)
    refusals = torch.tensor(int(result is None), device=device)
    dist.all_reduce(refusals)
    return None if refusals.item() else result


def loss_or_none(model, next_batch, loss_of):
    """`next_batch()` gives the inputs and the labels, and does all that comes before the model is called."""
    batch = if_every_rank_can(next_batch, model.device)
    if batch is None:
        return None
    inputs, labels = batch
    loss = if_every_rank_can(lambda: loss_of(model(inputs), labels), model.device)
    if loss is None:
        model.require_forward_param_sync = True  # DDP sets this only on the ranks whose forward pass finished
    return loss


def batches(rank):
    for step in range(6):
        inputs, labels = torch.randn(16, 8), torch.randint(4, (16,))
        if (step, rank) == (2, 1):
            labels[5] = 99
        yield inputs, labels


def main():
    torchguard.enable()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    skipped, loader = [], batches(rank)
    for step in range(6):
        loss = loss_or_none(model, lambda: next(loader), nn.functional.cross_entropy)
        if loss is None:
            skipped.append(step)
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    weights = hashlib.sha256(repr([parameter.tolist() for parameter in model.parameters()]).encode()).hexdigest()
    sys.stdout.write(f"rank {rank} skipped {skipped}, weights {weights[:12]}\n")
    dist.destroy_process_group()
    time.sleep(0.5)  # gloo's threads abort the process if they still hold a tensor when Python exits


if __name__ == "__main__":
    main()
