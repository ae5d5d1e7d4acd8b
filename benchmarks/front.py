"""Host time over plain torch, with the compiled front and without: `python -m tests.drygpu -m benchmarks.front`.

No kernel's time is in it on the stand-in, so a step's figure is that of a step which the host limits.
"""

import contextlib
import functools
import importlib.util
import sys
import warnings

import torch
import torch.nn.functional as F

from tests import drygpu

from . import workloads
from .models import MODELS, Scale
from .timing import guarded, interleaved

VARIANTS = {
    "Plain": contextlib.nullcontext,
    "Python, waiting": guarded,
    "Python, not waiting": functools.partial(guarded, wait=False),
    "Front, waiting": functools.partial(guarded, front=True),
    "Front, not waiting": functools.partial(guarded, front=True, wait=False),
}


def calls():
    x, index = torch.zeros(64, 64, device="cuda"), torch.zeros(64, dtype=torch.long).cuda()
    query, image = torch.zeros(2, 4, 8, 64, device="cuda", dtype=torch.half), torch.zeros(2, 4, 8, 8, device="cuda")
    yield "embedding", lambda: F.embedding(index, x)
    yield "x[i]", lambda: x[index]
    yield "cross_entropy", lambda: F.cross_entropy(x, index)
    yield "attention", lambda: F.scaled_dot_product_attention(query, query, query)
    yield "layer_norm", lambda: F.layer_norm(x, (64,))
    yield "softmax", lambda: x.softmax(-1)
    yield "interpolate", lambda: F.interpolate(image, (9, 9), mode="bilinear")
    yield "cross_entropy on the CPU", workloads.cross_entropy("cpu")


def steps():
    for name, (make, library) in MODELS.items():
        if name.startswith(("MLP", "GPT-2, four beams", "Recommender")) and importlib.util.find_spec(library):
            yield name, make(Scale("cuda"))


def table(rows, seconds):
    yield f"| Host time | {' | '.join(VARIANTS)} |\n" + "| --- " * (1 + len(VARIANTS)) + "|"
    for name, step in rows:
        plain, ratios = interleaved(step, VARIANTS, seconds, torch.cuda.synchronize)
        time = f"{plain * 1e3:.1f} ms" if plain > 1e-4 else f"{plain * 1e6:.1f} µs"
        yield f"| {name} | {time} | " + " | ".join(f"{ratio:.2f}x" for ratio in ratios.values()) + " |"


def device_keeping_up():
    """As a card does when the host is the limit."""
    if not drygpu.is_loaded():
        return contextlib.nullcontext()
    from tests.drygpu import controls

    return controls.lagging(False)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU or the stand-in.")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
    with device_keeping_up():
        for rows, seconds in ((calls(), 8), (steps(), 30)):
            for line in table(rows, seconds):
                print(line, flush=True)
