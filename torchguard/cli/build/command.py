"""`torchguard build`: compiles the front, tries it in another process, and only then puts it in the cache."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

from ...front import binary
from ...runtime.installed import BUILD, HAS_DISPATCHER_HOOKS
from ...state.flags import FRONT_VARIABLE, RUN_VARIABLE
from .. import say
from . import trial

_TORCH = Path(torch.__file__).parent
_LONGEST_TRIAL = 300  # seconds
_LINES_OF_OUTPUT = 20


class BuildError(Exception):
    """Its text says what is missing, or what went wrong."""


def build() -> int:
    try:
        say(_build())
    except BuildError as failure:
        say(f"torchguard build: {failure}\nNothing was kept, and the guard works as before.", sys.stderr)
        return 1
    return 0


def _build() -> str:
    if not HAS_DISPATCHER_HOOKS:
        raise BuildError(f"the front needs torch 2.4 or later, and this is torch {torch.__version__}.")
    if sys.platform != "linux":
        raise BuildError("the front can be built only on Linux.")
    if binary.is_free_threaded():
        raise BuildError(f"the front {binary.NEEDS_THE_GIL}.")
    command, folder = compiler_command(), binary.cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Each process builds for itself, and the finished file takes its name in one step.
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as scratch:
            say(f"Compiling the front for torch {torch.__version__}. That takes about half a minute.")
            built = Path(scratch, "front.so")
            _run([*command, "-o", str(built)], "the compiler failed")
            devices = _try_out(built)
            kept = built.replace(binary.path_for(built.read_bytes()))
    except OSError as error:
        advice = "Set XDG_CACHE_HOME to a folder that can be written to, for this command and for your program."
        raise BuildError(f"cannot write to {folder}: {error.strerror}. {advice}") from error
    return f"It works on {devices}, and is kept as {kept}\nThe guard loads it from now on, unless {FRONT_VARIABLE}=0."


def compiler_command() -> list[str]:
    try:
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise BuildError(f"CXX cannot be read as a command: {error}.") from error
    python_headers = sysconfig.get_path("include")
    if shutil.which(compiler[0]) is None:
        raise BuildError(f"there is no C++ compiler called {compiler[0]!r}. Install g++ or clang++, or set CXX.")
    if not Path(python_headers, "Python.h").is_file():
        raise BuildError(
            f"there is no Python.h in {python_headers}. Install this Python's headers, such as python3-dev."
        )
    if not (_TORCH / "include" / "torch" / "library.h").is_file():
        raise BuildError(f"torch's headers are not in {_TORCH / 'include'}. Reinstall torch from its wheel.")
    return [
        *compiler,
        f"-std=c++{20 if BUILD.release >= (2, 11) else 17}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-O2", "-DNDEBUG", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden"),
        *("-isystem", str(_TORCH / "include"), "-isystem", python_headers),
        str(binary.SOURCE / "front.cpp"),
        *("-L", str(_TORCH / "lib"), "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]


def _try_out(built: Path) -> str:
    settings = ("TORCHGUARD", RUN_VARIABLE, FRONT_VARIABLE)
    environment = {name: value for name, value in os.environ.items() if name not in settings}
    command = [sys.executable, "-m", trial.__name__, str(built)]
    return _run(command, "the front failed its trial", environment, _LONGEST_TRIAL).splitlines()[-1]


def _run(command: list[str], mishap: str, variables: dict[str, str] | None = None, seconds: int | None = None) -> str:
    try:
        finished = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=variables, timeout=seconds
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{mishap}: {error}") from error
    complaints = "\n".join(finished.stderr.splitlines()[-_LINES_OF_OUTPUT:])
    if finished.returncode:
        raise BuildError(f"{mishap}, with status {finished.returncode}:\n{complaints}")
    if complaints:
        say(complaints, sys.stderr)
    return finished.stdout
