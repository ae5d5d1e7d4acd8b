"""Time against plain torch, on one CPU thread. --chart writes docs/speed.svg."""

import collections
import compileall
import contextlib
import functools
import os
import platform
import statistics
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import torch

import torchguard
from torchguard.reroute.cdist import Tiling, tiled_cdist

from . import chart, workloads
from .timing import debugging_aids, finite_variants, guarded, interleaved

WORKLOADS = {  # name: (builder, budget, seconds to measure for)
    "An op with no rule": (workloads.unguarded_op, 1.00, 15),
    "One cross_entropy on (64, 10)": (workloads.cross_entropy, 1.6, 15),
    "One x[i] = v, 16 indices": (workloads.assignment, None, 10),
    "One multinomial on (4, 100)": (workloads.multinomial, None, 10),
    "MLP training step": (workloads.mlp, 1.03, 40),
    "Transformer training step": (workloads.transformer, 1.01, 90),
    "ResNet-18 training step, batch 8": (workloads.resnet18, 1.01, 60),
    "Message passing, 1 million edges": (functools.partial(workloads.message_passing, edges=10**6), 1.05, 40),
    "Message passing, 10 million edges": (functools.partial(workloads.message_passing, edges=10**7), 1.05, 0),
}
ROOT = Path(__file__).parents[1]
PLAIN = {"plain": contextlib.nullcontext}


def row(name, budget, seconds, ratios):
    cells = "  ".join(f"{variant} {ratio:.3f}x" for variant, ratio in ratios.items())
    print(f"{name:<37}{seconds * 1e3:>10.4f} ms  {f'(budget {budget:g}x)' if budget else '':<14}  {cells}", flush=True)


def compiled_transformer(device):
    def compile_afresh(model):
        """Dynamo caches by code object, and each variant needs a graph of its own."""
        namespace = {"model": model}
        exec("def forward(*args): return model(*args)", namespace)
        return torch.compile(namespace["forward"], fullgraph=True)

    variants, steps = {**PLAIN, "torchguard": guarded}, {}
    for name, variant in variants.items():
        with variant():
            steps[name] = workloads.transformer(device, compile_afresh)
            steps[name]()
    row("Transformer training step, compiled", 1.01, *interleaved(steps, variants, 60))


def overheads(device):
    variants, results = {**PLAIN, "torchguard": guarded, **debugging_aids()}, {}
    for name, (build, budget, seconds) in WORKLOADS.items():
        baseline, results[name] = interleaved(build(device), variants, seconds)
        row(name, budget, baseline, results[name])
    compiled_transformer(device)
    return results


def tiled_against_untiled():
    x = torch.randn(1024, 128, requires_grad=True)
    tiling = Tiling(1.0, lambda *_: True, workspace_bytes=64 << 20)  # nine tiles in each backward pass
    forms = {"plain": lambda: torch.cdist(x, x, p=1), "tiled": lambda: tiled_cdist(x, x, tiling)}
    steps = {name: lambda form=form: torch.autograd.grad(form().sum(), x) for name, form in forms.items()}
    row(
        "Tiled cdist, forward and backward", 1.15, *interleaved(steps, dict.fromkeys(steps, contextlib.nullcontext), 10)
    )


def large_fused_index():
    """Its guarded graph must not store the index, which would take 800 MiB."""
    table, positions = torch.rand(257), torch.arange(10240)
    variants, steps = {**PLAIN, "torchguard": guarded}, {}
    for name, variant in variants.items():
        namespace = {}  # Dynamo caches by code object
        exec("def bias(table, pos): return table[(pos[:, None] - pos).clamp(-128, 128) + 128].sum(1)", namespace)
        steps[name] = functools.partial(torch.compile(namespace["bias"]), table, positions)
        with variant():
            steps[name]()
    row("A compiled bias table, 10,240 positions", 1.1, *interleaved(steps, variants, 10))


def remembering_a_batch():
    """The batches are made beforehand, so that the loader's own time is small beside the difference."""
    batches = {
        "8 x 1,024 ids, mask and labels": {name: torch.ones(8, 1024).long() for name in ("ids", "mask", "labels")},
        "64 images and labels": (torch.ones(64, 3, 224, 224), torch.ones(64).long()),
    }
    for name, batch in batches.items():
        loader = iter(torch.utils.data.DataLoader(range(10**9), 8, collate_fn=lambda _, batch=batch: batch))
        seconds, ratios = interleaved(functools.partial(next, loader), {**PLAIN, "torchguard": guarded}, 5)
        print(f"A batch of {name}: {seconds * (ratios['torchguard'] - 1) * 1e6:.0f} us more  (budget 20 us)")


def quick_scan():
    model = torch.nn.Linear(8, 4)
    rows = [{"x": torch.randn(8), "label": row % 4} for row in range(100_000)]
    loader = torch.utils.data.DataLoader(rows, 64, shuffle=True)

    def scan():
        torchguard.scan(
            loader, lambda batch: torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]), quick=True
        )

    steps = {"plain": lambda: collections.deque(loader, maxlen=0), "scan": scan}
    row("A quick scan of 100,000 rows", 1.5, *interleaved(steps, {**PLAIN, "scan": guarded}, 20))


def finite_levels():
    variants = {**PLAIN, **finite_variants()}
    for name in ("MLP training step", "Transformer training step"):
        row(name, None, *interleaved(WORKLOADS[name][0]("cpu"), variants, 15))


def silent_mistakes():
    """Each round turns the guard on anew, so it first takes 20 steps."""

    @contextlib.contextmanager
    def past_the_first_steps(step, skip):
        with guarded(skip=skip):
            for _ in range(20):
                step()
            yield

    for name, budget, seconds in (("MLP training step", 1.005, 90), ("One cross_entropy on (64, 10)", None, 10)):
        step = WORKLOADS[name][0]("cpu")
        skips = {"without": ["mistakes"], "with mistakes": []}
        variants = {variant: functools.partial(past_the_first_steps, step, skip) for variant, skip in skips.items()}
        row(name, budget, *interleaved(step, variants, seconds, sample_seconds=0.1))


def import_time():
    compileall.compile_dir(ROOT / "torchguard", quiet=1)  # as pip does when it installs
    code = (
        "import time, torch; start = time.perf_counter(); "
        "import torchguard; torchguard.enable(); print(time.perf_counter() - start)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)]
    print(f"import torchguard; enable(): {statistics.median(times) * 1e3:.0f} ms  (budget 50 ms)")


def memory_growth():
    step = workloads.cross_entropy("cpu")

    def held_after(calls):
        for _ in range(calls):
            step()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return tracemalloc.get_traced_memory()[0], resident

    with guarded():
        tracemalloc.start()
        before, after = held_after(2000), held_after(200_000)
        tracemalloc.stop()
    print(f"Growth over 200,000 calls: Python heap {after[0] - before[0]} bytes, resident {after[1] - before[1]} bytes")


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, one CPU thread")
    import_time()
    results = overheads("cpu")
    tiled_against_untiled()
    large_fused_index()
    remembering_a_batch()
    quick_scan()
    finite_levels()
    silent_mistakes()
    if sys.platform == "linux":
        memory_growth()
    if "--chart" in sys.argv:
        ROOT.joinpath("docs", "speed.svg").write_text(chart.draw(results))


if __name__ == "__main__":
    main()
