"""What an error costs a program that goes on: `python -m benchmarks.going_on`."""

import contextlib
import functools
import io
import logging
import statistics
import time
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchguard

from .timing import guarded, interleaved

SECONDS = 3


@contextlib.contextmanager
def after_64_batches(loader, latest, mode):
    with mode():
        batches = iter(loader)
        for _ in range(64):
            latest[:] = [next(batches)]
        yield


def caught(step, loader):
    """The step is given the latest batch, and fails."""
    latest = []

    def catching():
        with contextlib.suppress(IndexError):
            step(*latest)

    modes = {"plain": contextlib.nullcontext, "guarded": guarded}
    return catching, {name: functools.partial(after_64_batches, loader, latest, mode) for name, mode in modes.items()}


def rows():
    model, table = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)), torch.zeros(5)
    data = [(torch.randn(64), 7 if row == 6390 else row % 3) for row in range(6400)]
    loader, skip = DataLoader(data, 100), torchguard.skipping(limit=10**9)

    def train(batch):
        F.cross_entropy(model(batch[0]), batch[1]).backward()

    def skipped(batch):
        with skip if torchguard.state.policy.default else contextlib.nullcontext():
            model(batch[0]).sum().backward()
            train(batch)

    yield "caught, an index that is in no batch", caught(lambda _: table[torch.tensor([7])], loader)
    yield "caught, a label whose sample is named", caught(train, loader)
    yield "skipped, after one backward pass", caught(skipped, loader)


def table():
    yield "| The step's error | Other objects | Plain torch, with `except` | Guarded | Added |"
    yield "| --- | --- | --- | --- | --- |"
    for count in (0, 5_000_000):
        corpus = [[row] for row in range(count)]
        for name, (step, variants) in rows():
            plain, ratios = interleaved(step, variants, SECONDS)
            ratio = ratios["guarded"]
            added = plain * (ratio - 1)
            yield f"| {name} | {len(corpus):,} | {plain * 1e3:.2f} ms | {ratio:.0f}x | {added * 1e3:.1f} ms |"


def logged(times=10_000):
    """Each run is whole, since the first few notes take all the time that a line is given."""
    model, logger = nn.Sequential(nn.Linear(64, 3)), logging.Logger("steps")
    logger.addHandler(logging.StreamHandler(io.StringIO()))

    def run(mode):
        with mode():
            start = time.perf_counter()
            batch = next(iter(DataLoader(torch.zeros(8, 5), 4)))
            for _ in range(times):
                try:
                    model(batch)
                except RuntimeError:
                    logger.exception("a step failed")
            return time.perf_counter() - start

    rounds = [(run(contextlib.nullcontext), run(guarded)) for _ in range(5)]
    plain, added = (statistics.median(each) for each in zip(*((one, other - one) for one, other in rounds)))
    return f"Logging a mismatch {times:,} times takes {plain:.1f} s, and the guard adds {added:.2f} s."


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__}", *table(), logged(), sep="\n")
