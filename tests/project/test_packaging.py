"""A built wheel and a git URL both install, and work outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from ..support import ROOT, script

pytestmark = pytest.mark.slow

FRONTS_SOURCE = "torchguard/front/source"
PROGRAM = """
    import sys, torch, torchguard
    assert torchguard.__file__.startswith(sys.argv[1]), torchguard.__file__
    torch.nn.functional.cross_entropy(torch.zeros(1, 3), torch.tensor([7]))
"""


def pip(*arguments):
    offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *offline], check=True)


def as_wheel(source):
    pip("wheel", source, "--wheel-dir", source / "dist")
    (wheel,) = (source / "dist").glob("torchguard_runtime-*-py3-none-any.whl")
    return wheel


def as_git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_guards_a_script(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("torchguard", "tests"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip("install", package(source), "--target", site)
    shutil.rmtree(source)

    assert (site / "torchguard" / "py.typed").exists() and not (site / "tests").exists()
    assert sorted(os.listdir(site / FRONTS_SOURCE)) == sorted(os.listdir(ROOT / FRONTS_SOURCE))
    (metadata,) = site.glob("*.dist-info/METADATA")
    required = [line for line in metadata.read_text().splitlines() if line.startswith("Requires-Dist")]
    assert [line.split()[1].partition(">")[0] for line in required if "extra" not in line] == ["torch", "wrapt"]

    command = [site / "bin" / "torchguard", "run", script(tmp_path, PROGRAM), site]
    environment = {**os.environ, "PYTHONPATH": str(site)}
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "InvalidInputError: cross_entropy: target[0] is 7" in finished.stderr
