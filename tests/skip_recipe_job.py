"""One rank of a job that tries the recipe for skipping under DDP, with refusals in every place."""

import datetime
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import torchguard

loss_or_none = runpy.run_path(str(Path(__file__).parents[1] / "examples/skip_batch_on_all_ranks.py"))["loss_or_none"]
PLACES = "before", "in", "after"
# For a step, where each rank's refusal comes. DDP rebuilds its buckets in the second step.
CASES = [{step: (None, place)} for place in PLACES for step in (0, 1, 3)]
CASES += [{1: ("before", None), 2: ("in", "after"), 3: ("in", "before"), 4: (None, "in")}]


def train(refusals, has_buffers, validates):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    norm = nn.BatchNorm1d(8) if has_buffers else nn.Identity()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(10, 8), norm, nn.Linear(8, 4)))
    optimizer, skipped = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(6):
        place = refusals.get(step, (None, None))[rank]
        order, ids, labels = (torch.randint(4, (16,)) + 99 * (place == each) for each in PLACES)
        loss = loss_or_none(model, lambda: (ids[order], labels), nn.functional.cross_entropy)  # noqa: B023
        if loss is None:
            skipped.append(step)
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if validates:
            with torch.no_grad():
                model(ids)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    of_each = [torch.empty_like(weights) for _ in range(2)]
    dist.all_gather(of_each, weights)
    return skipped == sorted(refusals) and torch.equal(*of_each)


def waits_if_it_calls_the_model_alone():
    """The control."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2), process_group=group)
    try:
        if dist.get_rank() == 1:
            model(torch.ones(2, 2))
    except RuntimeError as error:
        sys.stdout.write(f"alone: {error}\n")
    dist.barrier()


if __name__ == "__main__":
    torchguard.enable()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    options = (False, False), (True, False), (True, True)
    wrong = [(case, each) for case in CASES for each in options if not train(case, *each)]
    sys.stdout.write(f"wrong: {wrong}\n")
    waits_if_it_calls_the_model_alone()
    dist.destroy_process_group()
    time.sleep(0.5)  # gloo's threads abort the process if they still hold a tensor when Python exits
