"""Part 3 of `make demo`: valid calls that fail on a GPU. Run: python -m tests.drygpu examples/demo_fallbacks.py"""

import os
import textwrap
import warnings

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or torch logs each failed allocation as well as raising it

import torch

import torchguard
from tests import drygpu

GIB = 2**30


def show(label, text):
    print(f"  {label:<9}" + textwrap.indent(text, " " * 11).lstrip())


def compare(title, call):
    print(title)
    try:
        show("plain", f"works here: {call()}")
    except RuntimeError as error:
        show("plain", f"{type(error).__name__}: {textwrap.shorten(str(error).splitlines()[0], 100)}")
    with torchguard.guard(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torchguard.FallbackWarning)
        show("guarded", call())
    for warning in caught:
        show("warning", str(warning.message))
    print()


def many_distances():
    points = torch.empty(46341, 3, device="cuda").uniform_()
    return f"a result of shape {tuple(torch.cdist(points, points, p=1).shape)}"


def distances_with_gradients():
    points = torch.empty(8192, 512, device="cuda").uniform_().requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    torch.cdist(points, points, p=1).sum().backward()
    return f"gradients, at a peak of {torch.cuda.max_memory_allocated() / GIB:.1f} GiB"


def inverse():
    matrices = (torch.rand(1, 14400, 3, 3) + 3 * torch.eye(3)).cuda()
    result = torch.inverse(matrices)
    error = (result.cpu() @ matrices.cpu() - torch.eye(3)).abs().max()
    return f"a result on {result.device}, with a largest error of {error:.0e}"


def main():
    if not torch.cuda.is_available():
        print(f"5. The GPU part is left out: no GPU, and {os.environ.get('DRYGPU_UNAVAILABLE', 'no stand-in')}.")
        return
    if drygpu.is_loaded():
        print("5. No GPU was found, so this part uses the STAND-IN. torch's real CUDA host code runs on it and meets")
        print("   a GPU's launch and memory limits, but no kernel runs.\n")
    else:
        print(f"5. This part uses a real GPU: {torch.cuda.get_device_name()}.\n")

    if torch.cuda.get_device_properties(0).total_memory > 12 * GIB:  # the result alone takes 8
        compare("cdist of 46,341 points with themselves, p=1", many_distances)
    compare("cdist of two 16 MiB inputs, p=1, forward and backward", distances_with_gradients)
    if drygpu.is_loaded():
        os.environ["DRYGPU_BROKEN"] = "getrf"
        compare("inverse of (1, 14400, 3, 3), with the stand-in's LU routine set to fail", inverse)
    else:
        compare("inverse of (1, 14400, 3, 3), which fails only on some installations", inverse)


if __name__ == "__main__":
    main()
