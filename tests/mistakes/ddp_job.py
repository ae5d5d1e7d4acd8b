"""One rank of a two-rank job that uses DDP rightly and wrongly."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import torchguard


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.spare, self.used = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x, with_spare=True):
        return self.used(self.spare(x) if with_spare else x)


def train(through_ddp, averages=False, with_spare=True, freezes=False):
    ddp = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
    ddp.module.spare.requires_grad_(not freezes)
    for _ in range(5):
        optimizer.zero_grad()
        (ddp if through_ddp else ddp.module)(torch.randn(3, 4), with_spare).sum().backward()
        for weight in ddp.module.used.parameters() if averages else ():
            dist.all_reduce(weight.grad, group=OTHER_GROUP)
        optimizer.step()


dist.init_process_group("gloo")
OTHER_GROUP = dist.new_group()
RUNS = {
    "right": {"through_ddp": True},
    "by hand": {"through_ddp": False, "averages": True},
    "bypassed": {"through_ddp": False},
    "unused": {"through_ddp": True, "with_spare": False},
    "frozen": {"through_ddp": True, "freezes": True},
}
for name, options in RUNS.items():
    try:
        with torchguard.guard() as report:
            train(**options)
        said = report.mistakes
    except RuntimeError as error:
        said = " ".join(" ".join(error.__notes__).split())
    sys.stdout.write(f"{name}: {said}\n")
dist.destroy_process_group()
time.sleep(0.5)  # gloo's threads abort the process if they still hold a tensor when Python exits
