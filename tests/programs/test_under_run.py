"""`torchguard run` has hooks of its own, on loaders, optimizers and process groups. The programs run with them too."""

import pytest

from ..support import ROOT, python

FILES = [f"tests/programs/test_{name}.py" for name in ("loading", "optimizers", "distributed")]


@pytest.mark.slow
def test_the_programs_and_the_naming_of_samples_are_as_without_it():
    tests = [*FILES, "tests/samples/test_collating.py", "tests/samples/test_other_errors.py"]
    options = ["-q", "--tb=short", "-m", "not cuda and not slow", "-p", "no:cacheprovider"]
    finished = python("-m", "torchguard", "run", "-m", "pytest", *options, *tests, cwd=ROOT)
    assert finished.returncode == 0 and "torchguard" not in finished.stderr, finished.stdout + finished.stderr
