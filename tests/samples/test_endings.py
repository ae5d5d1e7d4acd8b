"""Samples are loaded again when the error ends the program or the cell, and at no other time."""

import json

import pytest

from ..support import python, script

pytestmark = pytest.mark.slow

START = """
import atexit, sys, threading, time, traceback
import torch, torchguard

torchguard.enable()


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        print(f"loading {index}.", flush=True)
        return 7 * (index == 21)


def train(**options):
    for labels in torch.utils.data.DataLoader(Data(), 8, collate_fn=lambda rows: torch.tensor(rows), **options):
        torch.nn.functional.cross_entropy(torch.zeros(8, 3), labels)


def handled(then):
    try:
        train()
    except Exception:
        traceback.print_exc()
        then()


def leave():
    raise SystemExit(1)


def goes_on(step):
    try:
        step()
    except SystemExit:
        pass


"""
ENDED = {
    "uncaught": "train()",
    "with workers": "train(num_workers=1)",
    "as Hydra does": "handled(lambda: sys.exit(1))",
    "a raise of SystemExit": "handled(leave)",
    "a finally that validates": "try: train()\nfinally: list(torch.utils.data.DataLoader(range(4)))",
    "a forked rank": "torch.multiprocessing.start_processes(lambda _: train(), start_method='fork')",
    "a hook of its own": "sys.excepthook = lambda *_: None; train()",
    "with a thread": "threading.Thread(target=lambda: (time.sleep(1), print('thread ends'))).start(); train()",
}
NOT_ENDED = {
    "caught": "handled(int)",
    "an exit with 0": "handled(lambda: sys.exit(0))",
    "a raise of SystemExit with 0": "def stop(): raise SystemExit(0)\nhandled(stop)",
    "an exit that is caught": "goes_on(lambda: handled(lambda: sys.exit(1)))",
    "a raise of SystemExit that is caught": "goes_on(lambda: handled(leave))",
    "the program calls the hook": "handled(lambda: sys.excepthook(*sys.exc_info()))",
    "it ends another thread": "threading.Thread(target=train).start()",
}


@pytest.mark.parametrize("name", ENDED)
def test_an_error_that_ends_the_program_names_its_sample(name, tmp_path):
    finished = python(script(tmp_path, START + ENDED[name]))
    assert finished.returncode == 1 and finished.stderr.count("sample  dataset[21], in batch 3") == 1, finished.stderr
    assert finished.stdout.partition("thread ends")[0].count("loading 21.") == 1 or "thread" not in name


@pytest.mark.parametrize("name", NOT_ENDED)
def test_any_other_loads_nothing(name, tmp_path):
    finished = python(script(tmp_path, START + NOT_ENDED[name]))
    assert finished.returncode == 0 and "with the samples 16 to 23" in finished.stderr
    assert finished.stdout.count("loading 21.") == 1


@pytest.mark.parametrize("name", ["uncaught", "as Hydra does"])
def test_the_report_file_has_the_sample(name, tmp_path):
    finished = python(
        "-m", "torchguard", "run", "--report-file", tmp_path / "r.json", script(tmp_path, START + ENDED[name])
    )
    failure = json.loads((tmp_path / "r.json").read_text())["failure"]
    assert failure["samples"] == [21] and "dataset[21]" in failure["note"] and finished.stderr.count("dataset[21]") == 1


def test_in_a_notebook_only_an_error_that_ends_its_cell(tmp_path):
    pytest.importorskip("IPython")
    code = f"""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance(colors="nocolor")
        for cell in ({START!r}, "handled(get_ipython().showtraceback)", "print('next cell')", "train()"):
            shell.run_cell(cell)
    """
    first, second = python(script(tmp_path, code), IPYTHONDIR=str(tmp_path)).stdout.split("next cell")
    assert first.count("loading 21.") == 1 and "dataset[21]" not in first and "dataset[21]" in second
