"""How long the note on a lack of memory takes: `python -m tests.drygpu -m benchmarks.explaining`."""

import contextlib
import sys

import torch
from torch import nn

import torchguard
from torchguard import failures

from .timing import guarded, interleaved


def failing_steps(modules, corpus):
    """It fails at the end of the forward pass, so that there is a whole graph to account for."""
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(modules // 4))
    model, batch = nn.Sequential(*blocks).cuda(), torch.empty(512, 64, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    model(batch).sum().backward()
    optimizer.step()

    def step(block):
        cycle = [batch.clone()]  # garbage, so that the whole heap has to be searched
        cycle.append(cycle)
        del cycle
        failures.forget()  # or a line that fails again would get no note
        with contextlib.suppress(torch.cuda.OutOfMemoryError), block():
            output = model(batch)
            output.new_empty(2**40)
        return optimizer, corpus

    return {"plain": lambda: step(contextlib.nullcontext), "explained": lambda: step(torchguard.guard)}


def table():
    yield "| Modules | Other objects | The forward pass | With the note | The note alone |"
    yield "| --- | --- | --- | --- | --- |"
    for modules, objects in ((100, 0), (1000, 0), (10000, 0), (100, 10**6)):
        corpus = [{"tokens": [row]} for row in range(objects // 2)]
        plain, ratios = interleaved(failing_steps(modules, corpus), {"plain": guarded, "explained": guarded}, 5)
        ratio = ratios["explained"]
        yield f"| {modules:,} | {objects:,} | {plain:.3f} s | {ratio:.0f}x | {plain * (ratio - 1):.1f} s |"


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU or the stand-in.")
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
    for line in table():
        print(line, flush=True)
