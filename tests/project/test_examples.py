"""The programs in examples/, and the demo."""

import re
import runpy

import pytest
import torch

from ..support import ON_STAND_IN, ROOT, before, python, since

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


def printed_by(name):
    finished = python(EXAMPLES / name)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_the_server_answers_the_request_after_a_bad_one(device, capsys, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert runpy.run_path(str(EXAMPLES / "serving.py"), run_name="__main__")["DEVICE"] == device
    first, second, third = capsys.readouterr().out.splitlines()
    assert second == "400 token 4200 at position 2 is not in the vocabulary"
    assert first.startswith("200 class") and third.startswith("200 class")


def test_the_demo_explains_a_narrow_head_then_skips_a_batch_and_learns():
    output = printed_by("demo_labels.py")
    assert re.search(r"PLAIN TORCH +\| WITH TORCHGUARD\n\w+Error: .*\| InvalidInputError: cross_entropy", output)
    assert "Model.fc" in output and output.count("skipped a batch: cross_entropy: target[3] is 9999") == 1
    assert "dataset[1603][1]" in output and "3,897 of 3,904 rows are left" in output
    losses = [float(loss) for loss in re.findall(r"loss (\d\.\d+)", output)]
    assert losses[-1] < losses[0] / 10


@since(2, 4)
def test_the_demo_traces_a_nan():
    output = printed_by("demo_nan.py")
    assert "plain torch: loss nan" in output and "the backward pass of sqrt" in output
    assert "weights are finite" in output


@pytest.mark.cuda
@since(2, 9)
@before(2, 15)
def test_the_demo_shows_each_fallback_and_says_where_it_ran():
    output = printed_by("demo_fallbacks.py")
    assert ("STAND-IN" in output) == ON_STAND_IN != ("a real GPU" in output)
    if ON_STAND_IN:
        assert "works here" not in output and "Tried to allocate 128.00 GiB" in output
        assert output.count("cdist: running in tiles") == 2 and "inverse: running on the CPU" in output


@pytest.mark.cuda
@since(2, 4)
def test_the_demo_explains_a_lack_of_memory():
    output = printed_by("demo_memory.py")
    assert "`total` holds the graphs of" in output and "all 200 steps run" in output
