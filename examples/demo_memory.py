"""Part 4 of `make demo`: why the GPU ran out of memory. Run: python -m tests.drygpu examples/demo_memory.py"""

import os
import textwrap

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or torch logs each failed allocation as well as raising it

import torch
from torch import nn

import torchguard
from tests import drygpu


def validate(model, keep):
    total = 0
    for _ in range(200):
        loss = model(torch.empty(8192, 2048, device="cuda")).mean()
        total += keep(loss)
    return total


def main():
    if not torch.cuda.is_available():
        return print("\n6. The part on GPU memory is left out: there is no GPU and no stand-in.")
    where = "the STAND-IN, which runs torch's real allocator" if drygpu.is_loaded() else "a real GPU"
    print(f"\n6. A validation loop adds up its losses, on {where}.\n")
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(12))).cuda()
    try:
        with torchguard.guard():
            validate(model, keep=lambda loss: loss)
    except RuntimeError as error:
        print(f"torch's own message:\n{textwrap.fill(str(error), 118, initial_indent='  ', subsequent_indent='  ')}\n")
        print(*error.__notes__, sep="\n")
    validate(model, keep=lambda loss: loss.detach())
    print("\nWith .detach(), all 200 steps run.")


if __name__ == "__main__":
    main()
