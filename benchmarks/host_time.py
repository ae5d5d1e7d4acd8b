"""Host time of one small GPU call, beside an empty hook: `python -m tests.drygpu -m benchmarks.host_time`.

No kernel's time is in it, so the stand-in shows it about as a card does.
"""

import contextlib
import functools
import sys
import warnings

import torch
import torch.nn.functional as F

from torchguard.runtime import internals

from . import workloads
from .timing import finite_variants, guarded, interleaved


def calls():
    """Name: the call, and the op on which the empty hook goes."""
    x, index = torch.zeros(64, 64, device="cuda"), torch.zeros(64, dtype=torch.long).cuda()
    query, image = torch.zeros(2, 4, 8, 64, device="cuda", dtype=torch.half), torch.zeros(2, 4, 8, 8, device="cuda")
    aten = torch.ops.aten
    return {
        "embedding": (lambda: F.embedding(index, x), aten.embedding.default),
        "x[i]": (lambda: x[index], aten.index.Tensor),
        "cross_entropy": (lambda: F.cross_entropy(x, index), aten.nll_loss_forward.default),
        "attention": (
            lambda: F.scaled_dot_product_attention(query, query, query),
            aten.scaled_dot_product_attention.default,
        ),
        "layer_norm": (lambda: F.layer_norm(x, (64,)), aten.native_layer_norm.default),
        "softmax": (lambda: x.softmax(-1), aten._softmax.default),
        "avg_pool2d": (lambda: F.avg_pool2d(image, 2), aten.avg_pool2d.default),
        "interpolate": (lambda: F.interpolate(image, (9, 9), mode="bilinear"), aten.upsample_bilinear2d.default),
    }


@contextlib.contextmanager
def empty_hook(op):
    """One entry into Python that does nothing."""
    below, redispatch = (
        internals.dispatch.keys_after(internals.dispatch.DispatchKey.BackendSelect),
        internals.dispatch.redispatcher(op),
    )
    library = torch.library.Library("aten", "IMPL")
    key = "AutogradCUDA" if internals.dispatch.is_composite(op) else "BackendSelect"
    library.impl(op, lambda keys, *args, **kwargs: redispatch(keys & below, *args, **kwargs), key, with_keyset=True)
    try:
        yield
    finally:
        internals.dispatch.unregister(library)


def table(seconds):
    yield "| One small call, µs of host time | Plain | Empty hook | Not waiting | Waiting |"
    yield "| --- | --- | --- | --- | --- |"
    for name, (call, op) in calls().items():
        variants = {"plain": contextlib.nullcontext, "empty": functools.partial(empty_hook, op)}
        variants.update({"not waiting": functools.partial(guarded, wait=False), "waiting": guarded})
        plain, ratios = interleaved(call, variants, seconds, torch.cuda.synchronize)
        yield f"| {name} | " + " | ".join(f"{plain * ratio * 1e6:.1f}" for ratio in (1, *ratios.values())) + " |"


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
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}", *table(4), finite_levels(15), sep="\n")
