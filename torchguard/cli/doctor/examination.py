"""The part of `torchguard doctor` that touches torch and the GPU. It runs in a subprocess, which may crash or hang.

With no argument it reports the installation; with a card's index, it tries ops on that card. One JSON object a line.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import platform
import re
import sys
import warnings
from typing import Any, Callable

from ...state.internal_errors import unless_it_fails

_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76  # CUdevice_attribute


def _integer(function: Any, *arguments: int) -> int:
    value = ctypes.c_int(0)
    return 0 if function(ctypes.byref(value), *arguments) else value.value


def ask_driver() -> dict[str, Any] | None:
    """The newest CUDA that NVIDIA's driver supports, and its cards. A CPU-only or too new torch could not say."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        version = _integer(driver.cuDriverGetVersion)
        status = driver.cuInit(0)
        cards = []
        for index in range(0 if status else _integer(driver.cuDeviceGetCount)):
            card, name = _integer(driver.cuDeviceGet, index), ctypes.create_string_buffer(256)
            driver.cuDeviceGetName(name, len(name), card)
            capability = [_integer(driver.cuDeviceGetAttribute, key, card) for key in (_COMPUTE_MAJOR, _COMPUTE_MINOR)]
            cards.append({"name": name.value.decode(errors="replace"), "capability": capability})
    except (OSError, AttributeError):
        return None
    return {"cuda": [version // 1000, version % 1000 // 10] if version else None, "status": status, "cards": cards}


MARK = "torchguard-doctor "  # libraries print to stdout too
TRIALS = ("elementwise", "matmul", "matmul backward", "inverse", "convolution")


def _emit(**record: Any) -> None:
    print(MARK + json.dumps(record), flush=True)


def _installation() -> None:
    _emit(python=platform.python_version(), system=platform.system(), machine=platform.machine())
    _emit(visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"), driver=ask_driver())
    import torch

    _emit(torch=str(torch.__version__), cuda=torch.version.cuda, rocm=getattr(torch.version, "hip", None))
    _emit(front=_front())
    _emit(xpu=getattr(torch.version, "xpu", None))
    _emit(mps=hasattr(torch.backends, "mps") and torch.backends.mps.is_built())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
        _emit(available=available, complaints=[str(warning.message).strip() for warning in caught])
        if not available:
            return
        if hasattr(torch.cuda, "get_arch_list"):
            _emit(architectures=torch.cuda.get_arch_list())
        else:
            _emit(architectures=re.findall(r"code=(\w+)", torch.__config__.show()))
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        _emit(cards=[_card(properties, bool(getattr(torch.version, "hip", None))) for properties in cards])


def _front() -> str:
    from ...front import binary, front
    from ...runtime.installed import HAS_DISPATCHER_HOOKS
    from ...state import flags

    if not HAS_DISPATCHER_HOOKS:
        return "needs torch 2.4 or later"
    if binary.is_free_threaded():
        return binary.NEEDS_THE_GIL
    if (loaded := unless_it_fails(front.load_any)) is None:
        return "not built for this installation; `torchguard build` makes guarded calls faster"
    if isinstance(loaded, Exception):
        return f"built, but it cannot be loaded: {loaded}"
    is_wanted = unless_it_fails(flags.wants_the_front) is True
    return f"built, as {loaded}" if is_wanted else f"built, but left out by {flags.FRONT_VARIABLE}"


def _card(properties: Any, is_amd: bool) -> dict[str, Any]:
    return {
        "name": properties.name,
        "capability": [properties.major, properties.minor],
        "gfx": getattr(properties, "gcnArchName", "").partition(":")[0] if is_amd else None,
        "memory_gib": round(properties.total_memory / 2**30, 1),
    }


def _try_card(index: int) -> None:
    import torch

    from ...messages.text import first_line

    def matmul_backward(a: torch.Tensor, b: torch.Tensor) -> Any:
        a = a.clone().requires_grad_()
        return torch.autograd.grad(a @ b, a, b)[0]

    torch.manual_seed(0)
    a, b = torch.randn(2, 64, 64)
    trials: tuple[Callable[..., Any], ...] = (
        lambda a, b: a * b + a,
        torch.matmul,
        matmul_backward,
        lambda a, b: torch.inverse(a.view(-1, 4, 4) + 10 * torch.eye(4).to(a.device)),
        lambda a, b: torch.nn.functional.conv2d(a.view(4, 4, 16, 16), b.view(-1)[:288].view(8, 4, 3, 3)),
    )
    for name, trial in zip(TRIALS, trials):
        expected = trial(a, b)
        _emit(trial=name, outcome="started")
        try:
            result = trial(a.to(f"cuda:{index}"), b.to(f"cuda:{index}")) * 1  # `* 1` is a checked launch
            error = float((result.cpu() - expected).abs().max() / expected.abs().max())
        except Exception as failure:
            _emit(trial=name, outcome="failed", detail=first_line(failure))
        else:  # TF32 is good to about 1e-3
            _emit(trial=name, outcome="ok" if error < 1e-2 else "wrong", detail=f"relative error {error:.1e}")
    if hasattr(torch.cuda, "mem_get_info"):
        with contextlib.suppress(RuntimeError):  # a trial has already said what is wrong
            _emit(free_gib=round(torch.cuda.mem_get_info(index)[0] / 2**30, 1))


if __name__ == "__main__":
    _try_card(int(sys.argv[1])) if sys.argv[1:] else _installation()
