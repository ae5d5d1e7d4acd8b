"""Ratios from one interleaved run: every round times every variant, in a new order."""

import contextlib
import functools
import os
import random
import statistics
import time
from unittest import mock

import torch


def interleaved(step, variants, seconds, synchronize=lambda: None, sample_seconds=0.02):
    """The baseline's seconds per step, and each variant's median ratio to it within a round.

    `variants` maps names to context managers' factories, the baseline first. `step` may be a dict by name.
    """
    steps = step if isinstance(step, dict) else dict.fromkeys(variants, step)

    def timed(name, repeats):
        with variants[name]():
            for _ in range(1 + repeats // 4):  # installing hooks empties the CPU's caches
                steps[name]()
            synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                steps[name]()
            synchronize()
            return (time.perf_counter() - start) / repeats

    names = list(variants)
    repeats = max(1, int(sample_seconds / min(timed(names[0], 1) for _ in range(2))))
    rounds, deadline, order = [], time.monotonic() + seconds, random.Random(0)
    while len(rounds) < 7 or time.monotonic() < deadline:
        rounds.append({name: timed(name, repeats) for name in order.sample(names, len(names))})
    ratios = {name: statistics.median(each[name] / each[names[0]] for each in rounds) for name in names[1:]}
    return statistics.median(each[names[0]] for each in rounds), ratios


@contextlib.contextmanager
def guarded(front=False, skip=("mistakes",), **settings):
    """Hooks exist only inside, so the baseline has none.

    The guard starts anew in each round, and so would always be at the first steps, where it looks for mistakes.
    `speed.silent_mistakes` times that family.
    """
    import torchguard

    with mock.patch.dict(os.environ, TORCHGUARD_FRONT=str(int(front))):
        if front != ("compiled front" in str(torchguard.enable(skip=skip, **settings))):
            raise SystemExit("The compiled front is not built. Run `torchguard build` first.")
    try:
        yield
    finally:
        torchguard.uninstall()


def finite_variants(**settings):
    levels = {f'finite="{level}"': functools.partial(guarded, finite=level, **settings) for level in ("step", "op")}
    return {**levels, "detect_anomaly": torch.autograd.detect_anomaly}


def debugging_aids():
    from torch.utils._debug_mode import DebugMode
    from torch.utils._python_dispatch import TorchDispatchMode

    class EmptyMode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    return {"detect_anomaly": torch.autograd.detect_anomaly, "empty dispatch mode": EmptyMode, "DebugMode": DebugMode}
