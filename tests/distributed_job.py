"""One rank of a two-rank job. Usage: distributed_job.py (compare | finite | ddp | fsdp)"""

import collections
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import torchguard


def sharded(model):
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh

    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def column_parallel(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


WRAPPERS = {"ddp": nn.parallel.DistributedDataParallel, "dtensor": column_parallel}
if torch.__version__ >= (2, 9):  # on 2.6, FSDP itself fails on the CPU
    WRAPPERS["fsdp"] = sharded


def train(wrap, bad_label=None, spoils_loss=False):
    """The weights after a few steps, and the collectives that it took."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    torch.manual_seed(0 if wrap is column_parallel else dist.get_rank())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for step in range(3):
            ids, labels = torch.randint(10, (6,)), torch.randint(4, (6,))
            if bad_label and (step, dist.get_rank()) == (1, 1):
                labels[3] = bad_label
            loss = nn.functional.cross_entropy(model(ids), labels)
            (loss / 0 if spoils_loss and (step, dist.get_rank()) == (1, 1) else loss).backward()
            optimizer.step()
    collectives = collections.Counter(event.name for event in profile.events() if event.name.startswith("c10d::"))
    return [getattr(weight, "to_local", weight.detach)().tolist() for weight in model.parameters()], collectives


dist.init_process_group("gloo")
if sys.argv[1] == "compare":
    for name, wrap in WRAPPERS.items():
        plain = train(wrap)
        with torchguard.guard() as report:
            assert train(wrap) == plain and plain[1]
        assert report.checks["cross_entropy"] == report.checks["embedding"] == 3
        sys.stdout.write(f"{name} identical\n")
elif sys.argv[1] == "finite":
    for level in ("step", "op"):
        for wrap in WRAPPERS.values():
            expected = train(wrap)[0]
            with torchguard.guard(finite=level):
                assert train(wrap)[0] == expected
                try:
                    train(wrap, spoils_loss=True)
                except torchguard.NonFiniteError as error:
                    assert str(error).count(" of 2") == 1  # the rank
                    sys.stdout.write(f"stopped at step {2 if 'at step 2' in str(error) else error}\n")
    for name in sorted({"ddp", "fsdp"} & set(WRAPPERS)):
        model = WRAPPERS[name](nn.Sequential(nn.Linear(4, 4)))
        try:
            with torchguard.guard(finite="op"):
                (model(torch.ones(2, 4)).abs() * (1 - dist.get_rank())).sqrt().sum().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                torch.optim.SGD(model.parameters(), 0.1).step()
        except torchguard.NonFiniteError as error:
            sys.stdout.write(f"rank {dist.get_rank()} blames {error.op or str(error).splitlines()[1]}\n")
    try:
        with torchguard.skipping():
            nn.functional.cross_entropy(torch.zeros(1, 1), torch.tensor([7]))
    except torchguard.InvalidInputError as error:
        sys.stdout.write(f"{error.__notes__}\n")
else:
    train(WRAPPERS[sys.argv[1]], bad_label=99)  # guarded from outside, by `torchguard run`
dist.destroy_process_group()
time.sleep(0.5)  # gloo's threads abort the process if they still hold a tensor when Python exits
