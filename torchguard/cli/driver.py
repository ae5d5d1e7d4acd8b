"""What NVIDIA's driver says. It is asked directly, because a CPU-only torch, or one that is too new for it, cannot."""

from __future__ import annotations

import ctypes
import os
from typing import Any

_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76  # CUdevice_attribute


def _integer(function: Any, *arguments: int) -> int:
    value = ctypes.c_int(0)
    return 0 if function(ctypes.byref(value), *arguments) else value.value


def ask_driver() -> dict[str, Any] | None:
    """The newest CUDA that the driver supports, and its cards; None if there is no driver."""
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
