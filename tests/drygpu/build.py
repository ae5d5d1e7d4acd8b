"""Builds the stand-in for the installed torch, without importing it."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = sorted(Path(__file__).with_name("runtime").glob("*.[ch]"))
REPLACED = re.compile(r"(__cuda[A-Z]|cuda[A-Z]|cu[A-Z]|cublas[A-Z]|cusolverDn|cusparse[A-Z])\w*")


class Unavailable(Exception):
    """The stand-in cannot run here; the message says why."""


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _no_op(name):
    can_fail = name.startswith(("cublas", "cusolver")) and "Destroy" not in name
    status = "drygpu_library_status(__func__)" if can_fail else "0"
    return f"__attribute__((weak)) int {name}(void) {{ return {status}; }}\n"


def library():
    """The path of the library to preload."""
    if sys.platform != "linux" or not (shutil.which("gcc") and shutil.which("nm")):
        raise Unavailable("the stand-in needs Linux, gcc and nm")
    torch_dir = Path(importlib.util.find_spec("torch").submodule_search_locations[0])
    version = (torch_dir / "version.py").read_text()
    cuda = re.search(r"^cuda\b.*= '(\d+)\.(\d+)", version, re.M)
    if not cuda:
        raise Unavailable("the stand-in needs a CUDA build of torch")
    recipe = version + "".join(path.read_text() for path in (*SOURCES, Path(__file__)))
    key = hashlib.sha256(recipe.encode()).hexdigest()[:16]
    built = Path(tempfile.gettempdir(), f"drygpu-{os.getuid()}", key, "libcuda.so.1")
    if built.exists():
        return built
    built.parent.mkdir(parents=True, exist_ok=True)
    listing = _output("nm", "-D", *(torch_dir / "lib").glob("lib[ct]*.so"))
    symbols = {line.split()[-1].split("@")[0] for line in listing.splitlines() if line}
    no_ops = "int drygpu_library_status(const char *);\n" + "".join(map(_no_op, filter(REPLACED.fullmatch, symbols)))
    major, minor = map(int, cuda.groups())
    flags = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    flags += [f"-DCUDA_MAJOR={major}", f"-DCUDA_VERSION={1000 * major + 10 * minor}"]
    with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
        Path(scratch, "no_ops.c").write_text(no_ops)
        units = [path for path in SOURCES if path.suffix == ".c"]
        _output("gcc", *flags, *units, f"{scratch}/no_ops.c", "-o", f"{scratch}/built", "-ldl", "-lpthread")
        os.replace(f"{scratch}/built", built)
    return built
