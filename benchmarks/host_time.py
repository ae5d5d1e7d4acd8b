"""Host time of a step under `finite`: `python -m tests.drygpu -m benchmarks.host_time`.

No kernel's time is in it, so the stand-in shows it about as a card does.
"""

import contextlib
import sys
import warnings

import torch

from . import workloads
from .timing import finite_variants, interleaved


def finite_levels(seconds):
    """The stand-in's waits are free, which favours detect_anomaly: it waits after every backward op."""
    variants = {"plain": contextlib.nullcontext, **finite_variants(wait=False)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain, ratios = interleaved(workloads.transformer("cuda"), variants, seconds, torch.cuda.synchronize)
    return f"A transformer step, {plain * 1e3:.1f} ms: " + ", ".join(f"{name} {x:.2f}x" for name, x in ratios.items())


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU or the stand-in.")
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}", finite_levels(15), sep="\n")
