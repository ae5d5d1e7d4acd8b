"""The recipe for skipping a batch under DDP."""

import re

import pytest

from ..support import ROOT, since
from .test_distributed import torchrun

pytestmark = [since(2, 4), pytest.mark.slow]


def test_no_rank_hangs_wherever_the_error_comes():
    finished = torchrun(ROOT / "tests" / "skip_recipe_job.py")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("wrong: []") == 2, finished.stdout
    assert re.search("alone:.*(Timed out|timeout)", finished.stdout), finished.stdout  # gloo has several wordings
