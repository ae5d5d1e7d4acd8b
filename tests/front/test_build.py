"""`torchguard build`, and which binaries are loaded."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import torchguard
from torchguard.cli.build import command as build
from torchguard.cli.doctor import examination
from torchguard.front import binary

from ..support import ROOT, before, python, script, since
from .sides import needs_front

pytestmark = pytest.mark.front

PROGRAM = """
    import atexit, torch
    atexit.register(lambda: torch.ones(2)[torch.tensor([1])])
    import torchguard
    report = torchguard.enable()
    print(torch.arange(3)[torch.tensor([2])].item(), report.checks, "compiled front" in str(report))
"""


def printed(tmp_path, **variables):
    finished = python(script(tmp_path, PROGRAM), **{"TORCHGUARD_FRONT": "", **variables})
    assert finished.returncode == 0
    return (finished.stdout + finished.stderr).strip()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "torchguard"


@since(2, 4)
@needs_front
@pytest.mark.slow
def test_two_ranks_build_at_once_with_no_warning_and_from_then_on_it_is_loaded(cache, tmp_path):
    assert printed(tmp_path) == "2 {'index': 1} False" and not cache.exists()
    command = [sys.executable, "-m", "torchguard", "build"]
    ranks = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)]
    assert [(rank.communicate()[1], rank.returncode) for rank in ranks] == [(b"", 0)] * 2
    assert all(path.suffix == ".so" for path in cache.iterdir())
    assert printed(tmp_path) == "2 {'index': 1} True"
    assert printed(tmp_path, TORCHGUARD_FRONT="0") == "2 {'index': 1} False"
    assert json.loads(python("-m", "torchguard", "doctor", "--json").stdout)["front"].startswith("built, as")


@pytest.fixture
def copy(request):
    built = binary.find()
    cache = request.getfixturevalue("cache")
    cache.mkdir(parents=True)
    shutil.copy(built, cache)
    assert binary.find() == cache / built.name
    return binary.find()


@needs_front
def test_half_a_binary_is_not_found(copy):
    copy.write_bytes(copy.read_bytes()[:100_000])
    assert binary.find() is None


@needs_front
@pytest.mark.parametrize(
    "owner, name", [(torch, "__version__"), (torch.version, "git_version"), (binary, "__version__")]
)
def test_one_for_another_release_is_not_found(owner, name, copy, monkeypatch):
    monkeypatch.setattr(owner, name, "another")
    assert binary.find() is None


@needs_front
def test_one_from_other_source_is_not_found(copy, tmp_path, monkeypatch):
    monkeypatch.setattr(binary, "SOURCE", shutil.copytree(binary.SOURCE, tmp_path / "source"))
    assert binary.find()
    (binary.SOURCE / "ring.h").write_text("")
    assert binary.find() is None


@since(2, 4)
@pytest.mark.slow
def test_one_that_cannot_be_loaded_is_reported_and_the_guard_works(cache, tmp_path):
    cache.mkdir(parents=True)
    binary.path_for(b"no code").write_bytes(b"no code")
    said = printed(tmp_path)
    assert said.startswith("2 {'index': 1} False") and "failed while loading the compiled front" in said
    assert "cannot be loaded" in json.loads(python("-m", "torchguard", "doctor", "--json").stdout)["front"]


@needs_front
@pytest.mark.slow
def test_one_that_cannot_be_loaded_does_not_hide_a_good_one(copy, tmp_path):
    foreign = next(code for code in map(b"no code %d".__mod__, itertools.count()) if binary.path_for(code) < copy)
    binary.path_for(foreign).write_bytes(foreign)
    assert binary.find() != copy
    assert printed(tmp_path) == "2 {'index': 1} True"
    assert json.loads(python("-m", "torchguard", "doctor", "--json").stdout)["front"] == f"built, as {copy}"


@since(2, 4)
def test_a_free_threaded_python_neither_builds_nor_loads_one(cache, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(binary.sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
        assert "this Python is free-threaded" in failure(capsys, cache)
        cache.mkdir(parents=True)
        binary.path_for(b"code").write_bytes(b"code")
        assert binary.find() is None and "free-threaded" in examination._front()
    assert binary.find()


def failure(capsys, cache):
    assert build.build() == 1 and not (cache.is_dir() and list(cache.iterdir()))
    said = capsys.readouterr().err
    assert said.endswith("the guard works as before.\n")
    return said


@since(2, 4)
@pytest.mark.parametrize(
    "compiler, complaint",
    [
        ("no-such-c++", "there is no C++ compiler called 'no-such-c++'"),
        ('c++ "', "CXX cannot be read as a command"),
        ("sh -c 'echo out of memory >&2; exit 4'", "the compiler failed, with status 4:\nout of memory"),
        pytest.param("""sh -c 'for last; do :; done; echo > "$last"'""", "failed its trial", marks=pytest.mark.slow),
    ],
)
def test_a_compiler_that_is_missing_or_broken(compiler, complaint, cache, capsys, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    assert complaint in failure(capsys, cache)


@since(2, 4)
@pytest.mark.slow
def test_a_build_that_is_terminated_leaves_nothing(cache):
    finished = python("-m", "torchguard", "build", CXX="sh -c 'kill $PPID; exec sleep 60'")
    assert finished.returncode == 143 and not list(cache.iterdir())


@since(2, 4)
def test_missing_headers(cache, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "_TORCH", tmp_path)
    assert "torch's headers are not in" in failure(capsys, cache)
    monkeypatch.setattr(build.sysconfig, "get_path", lambda name: str(tmp_path))
    assert "there is no Python.h" in failure(capsys, cache)


@since(2, 4)
def test_a_cache_that_cannot_be_written(cache, capsys):
    cache.parent.write_text("")
    assert "Set XDG_CACHE_HOME" in failure(capsys, cache) and binary.find() is None


@before(2, 4)
def test_old_torch(cache, capsys):
    assert "needs torch 2.4 or later" in failure(capsys, cache)


@since(2, 4)
def test_a_bad_setting_lists_the_valid_ones(monkeypatch):
    monkeypatch.setitem(os.environ, "TORCHGUARD_FRONT", "maybe")
    with pytest.raises(ValueError, match="TORCHGUARD_FRONT is 'maybe'. Valid values: 1"):
        torchguard.enable()
