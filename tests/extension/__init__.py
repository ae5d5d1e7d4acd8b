"""Small C++ extensions that the tests compile."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from ..support import RELEASE


def build(name, folder):
    """Compile `name`.cpp against the installed torch, and return the library's path."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    home, built = Path(torch.__file__).parent, folder / f"{name}.so"
    standard = "c++20" if RELEASE >= (2, 10) else "c++17" if RELEASE >= (2, 0) else "c++14"
    includes = [home / "include", sysconfig.get_path("include")]
    command = ["g++", f"-std={standard}", "-w", "-shared", "-fPIC", *(f"-I{each}" for each in includes)]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", "-o", built]
    command += [Path(__file__).with_name(f"{name}.cpp"), f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, check=True)
    return built
