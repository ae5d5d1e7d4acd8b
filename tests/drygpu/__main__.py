"""Usage: python -m tests.drygpu [ARG ...]

Runs `python ARG ...` on a real GPU if there is one, otherwise on the stand-in, otherwise as it is.
"""

import os
import subprocess
import sys
from pathlib import Path

from . import build

ROOT = Path(__file__).resolve().parents[2]
HAS_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"

environment = dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])))
if subprocess.run([sys.executable, "-W", "ignore", "-c", HAS_GPU]).returncode:
    try:
        environment["LD_PRELOAD"] = str(build.library())
        environment["TORCH_DISABLE_NATIVE_JIT"] = "1"  # recent torch has Triton kernels, which need a real driver
        environment["TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC"] = "0"  # sharing them would ask NVML
    except build.Unavailable as reason:
        environment["DRYGPU_UNAVAILABLE"] = str(reason)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
