"""Skip a bad batch under DDP. Run: torchrun --nproc-per-node 2 examples/skip_batch_on_all_ranks.py

If one rank skipped alone, its next gradients would be averaged with the others' current ones, and the ranks would
silently run a step apart. So every rank votes after the forward pass, before any gradient is exchanged.
"""

import hashlib
import sys

import torch
import torch.distributed as dist
from torch import nn

import torchguard


def loss_if_every_rank_has_one(model, inputs, labels):
    loss = None
    try:
        loss = nn.functional.cross_entropy(model(inputs), labels)
    except torchguard.InvalidInputError as error:
        print(error, file=sys.stderr)
    bad_batches = torch.tensor(int(loss is None), device=inputs.device)
    dist.all_reduce(bad_batches)
    return None if bad_batches.item() else loss


def main():
    torchguard.enable()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    # Broadcasting buffers is a collective whose timing depends on whether the last forward pass finished.
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4), broadcast_buffers=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    skipped = []
    for step in range(6):
        inputs, labels = torch.randn(16, 8), torch.randint(4, (16,))
        if (step, rank) == (2, 1):
            labels[5] = 99
        loss = loss_if_every_rank_has_one(model, inputs, labels)
        if loss is None:
            skipped.append(step)
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    weights = hashlib.sha256(repr([parameter.tolist() for parameter in model.parameters()]).encode()).hexdigest()
    sys.stdout.write(f"rank {rank} skipped {skipped}, weights {weights[:12]}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
