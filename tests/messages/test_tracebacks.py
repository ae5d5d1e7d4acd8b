"""A traceback ends at the user's line."""

import importlib.util
import traceback

import pytest
import torch

import torchguard

from ..support import output_of, python, script

PROGRAM = """
    import torch, torchguard
    torchguard.enable()
    def test_step():
        torch.nn.CrossEntropyLoss()(torch.zeros(1, 3), torch.tensor([7]))  # mine
"""


def test_out_of_a_block():
    with pytest.raises(torchguard.InvalidInputError) as caught, torchguard.guard():
        torch.nn.CrossEntropyLoss()(torch.zeros(1, 3), torch.tensor([7]))
    assert traceback.extract_tb(caught.value.__traceback__)[-1].filename == __file__
    assert traceback.format_exception_only(caught.type, caught.value)[0].startswith("torchguard.InvalidInputError: ")


@pytest.mark.slow
@pytest.mark.parametrize("start", ["test_step()", "import threading; threading.Thread(target=test_step).start()"])
def test_in_python(start, tmp_path):
    frames, _, _ = python(script(tmp_path, f"{PROGRAM}    {start}")).stderr.partition("torchguard.InvalidInputError: ")
    assert "# mine" in frames.rpartition("File ")[2]


@pytest.mark.slow
def test_in_pytest(tmp_path):
    script(tmp_path, PROGRAM, "test_it.py")
    report = python("-m", "pytest", "--tb=short", cwd=tmp_path).stdout
    assert report.partition("\nE ")[0].endswith("# mine") or "# mine" in report.partition("\nE ")[0].splitlines()[-2]
    assert "functional.py" not in report and "torchguard/" not in report


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("IPython"), reason="needs IPython")
def test_in_ipython_where_the_extension_enables_the_guard():
    code = """
        import contextlib, io, sys, traceback
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell("%load_ext torchguard\\nimport torch")
            shell.run_cell("def step():\\n    torch.nn.CrossEntropyLoss()(torch.zeros(1, 3), torch.tensor([7]))")
            shell.run_cell("step()")
        print(type(sys.last_value).__name__, traceback.extract_tb(sys.last_traceback)[-1].name)  # where %debug opens
    """
    assert output_of(code) == "InvalidInputError step"
