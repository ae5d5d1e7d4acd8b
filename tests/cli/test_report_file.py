"""The record that `--report-file` leaves, however the run ends."""

import json
import signal
import textwrap
from unittest import mock

import pytest
import torch

import torchguard

from ..support import WITH_FRONT, python, script, since

pytestmark = pytest.mark.slow

START = """
import atexit, contextlib, functools, json, os, pickle, signal, subprocess, sys, threading, time
import torch
from torch.utils.data import DataLoader, TensorDataset

def train(device="cpu"):
    labels = torch.tensor([0, 1, 2, 1, 0, 7, 1, 2])
    for (batch,) in DataLoader(TensorDataset(labels), 4):
        loss = torch.nn.functional.cross_entropy(torch.zeros(4, 3, device=device), batch.to(device))
    return loss

def die_of(number):
    os.kill(os.getpid(), number)
    time.sleep(60)
"""


def run(folder, code, *flags, name="r.json", **variables):
    path = script(folder, START + textwrap.dedent(code))
    finished = python("-m", "torchguard", "run", "--report-file", "r.json", *flags, path, cwd=folder, **variables)
    return finished, json.loads((folder / name).read_text())


def test_a_healthy_run(tmp_path):
    finished, record = run(tmp_path, "print(open('r.json').read())")
    (progress,) = record.pop("progress")["processes"]
    assert (progress["name"], progress["steps"]) == ("the program", 0) and progress["memory"] > 10**7
    running = {**record, "outcome": "running", "exit_status": None, "progress": mock.ANY}
    assert json.loads(finished.stdout) == running
    versions = {"torchguard": torchguard.__version__, "torch": torch.__version__, "cuda": torch.version.cuda}
    assert record == {
        **torchguard.Report().as_dict(),
        **{
            "version": 1,
            "rank": None,
            "outcome": "finished",
            "failure": None,
            "exit_status": 0,
            "verdict": None,
            "front": WITH_FRONT,
            "versions": {**versions, "card": None},
        },
    }


ENDINGS = {
    "an error": ("{}['label']", 1, "failed", "KeyError"),
    "the program's own hook": ("sys.excepthook = lambda *_: None; {}['label']", 1, "failed", "KeyError"),
    "a hang after the error": ("atexit.register(die_of, signal.SIGKILL); {}[0]", -signal.SIGKILL, "failed", "KeyError"),
    "SIGTERM after the error": ("atexit.register(die_of, 15); {}[0]", -signal.SIGTERM, "failed", "KeyError"),
    "an exit for an error": ("try: {}[0]\nexcept KeyError: sys.exit(1)", 1, "failed", "KeyError"),
    "a status": ("sys.exit(3)", 3, "failed", "SystemExit"),
    "a complaint": ("exit('no data')", 1, "failed", "SystemExit"),
    "status 0": ("sys.exit(0)", 0, "finished", None),
    "a caught exit": ("with contextlib.suppress(SystemExit): sys.exit(2)\nraise SystemExit(0)", 0, "finished", None),
    "a kept exit": ("try: sys.exit(2)\nexcept SystemExit as error: kept = error", 0, "finished", None),
    "a thread's error": ("threading.Thread(target=train).start()", 0, "finished", None),
    "an error that is shown": ("try: train()\nexcept Exception: sys.excepthook(*sys.exc_info())", 0, "finished", None),
    "Ctrl-C": ("raise KeyboardInterrupt", -signal.SIGINT, "terminated", None),
    "SIGTERM": ("die_of(signal.SIGTERM)", -signal.SIGTERM, "terminated", None),
    "a handler of SIGTERM": ("signal.signal(15, lambda *_: sys.exit(0)); die_of(15)", 0, "terminated", None),
    "a partial handler": (
        "signal.signal(15, functools.partial(lambda status, *_: sys.exit(status), 0)); die_of(15)",
        *(0, "terminated", None),
    ),
    "exit in a class": (
        "type('App', (), {'quit': pickle.loads(pickle.dumps(sys.exit))})().quit(0)",
        0,
        "finished",
        None,
    ),
    "SIGKILL": ("die_of(signal.SIGKILL)", -signal.SIGKILL, "failed", "SIGKILL"),
    "a crash": ("import ctypes; ctypes.string_at(0)", -signal.SIGSEGV, "failed", "SIGSEGV"),
    "a raised exit": ("raise SystemExit(3)", 3, "failed", "SystemExit"),
    "an exit without Python's": ("os._exit(4)", 4, "failed", "SystemExit"),
    "the same with status 0": ("os._exit(0)", 0, "finished", None),
    "a status that wraps to 0": ("sys.exit(256)", 0, "finished", None),
    "SLURM's warning": ("die_of(signal.SIGUSR1)", -signal.SIGUSR1, "terminated", None),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_outcome(ending, tmp_path):
    code, status, outcome, kind = ENDINGS[ending]
    finished, record = run(tmp_path, code)
    assert (finished.returncode, record["exit_status"], record["outcome"]) == (status, status, outcome), finished.stderr
    assert (record["failure"] and record["failure"]["type"]) == kind and "torchguard failed" not in finished.stderr


def test_a_refusal_with_its_whole_message_and_its_sample(tmp_path):
    finished, record = run(tmp_path, "train()")
    failure = record["failure"]
    assert (failure["type"], failure["note"], failure["samples"]) == ("InvalidInputError", None, [5])
    assert finished.stderr.endswith(f"InvalidInputError: {failure['message']}\n") and "dataset[5]" in failure["message"]


def test_another_error_with_its_note_and_its_sample(tmp_path):
    failure = run(tmp_path, "list(DataLoader([torch.ones(n) for n in (2, 2, 3, 2)], 4))")[1]["failure"]
    assert "stack expects" in failure["message"] and "dataset[2]" in failure["note"] and failure["samples"] == [2]


def test_the_programs_text_stays_text(tmp_path):
    assert run(tmp_path, r"raise OSError('\"}\n\udc80')")[1]["failure"]["message"] == '"}\n\udc80'


@since(2, 9)  # from which the stand-in computes values
@pytest.mark.cuda
@pytest.mark.parametrize("then", ["torch.cuda.synchronize()", "pass", "controls.catch_up(); os.abort()"])
def test_a_bad_label_that_nothing_waited_for(then, stand_in, tmp_path):
    code = f"""
        from tests.drygpu import controls, values
        values.compute()
        train("cuda")
        {then}
    """
    record = run(tmp_path, code, "--no-wait")[1]
    failure = record["failure"]
    assert (record["outcome"], record["errors"], failure["samples"]) == ("failed", {}, [5])
    assert "target[1] is 7" in f"{failure['message']} {failure['note']}"
    assert record["versions"]["card"] == torch.cuda.get_device_name()


def test_an_earlier_record_does_not_pass_for_that_of_a_run_that_dies_at_once(tmp_path):
    run(tmp_path, "")
    python("-m", "torchguard", "run", "--report-file", "r.json", script(tmp_path, "import nothing"), cwd=tmp_path)
    assert not (tmp_path / "r.json").exists()


def test_a_ranks_children_leave_its_file_alone(tmp_path):
    code = "subprocess.run([sys.executable, '-c', 'import torch']); die_of(signal.SIGKILL)"
    assert run(tmp_path, code, name="r.rank3.json", RANK="3")[1]["failure"]["type"] == "SIGKILL"


def test_no_file_stays_running_when_the_process_gains_a_rank(tmp_path):
    code = "torch.distributed.init_process_group('gloo', f'file://{os.getcwd()}/store', rank=0, world_size=1)"
    assert run(tmp_path, code)[1] == json.loads((tmp_path / "r.rank0.json").read_text())


def test_the_error_of_a_spawned_rank(tmp_path):
    code = """
        def work(rank):
            os.environ["RANK"] = str(rank)
            train()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work)
    """
    failure = run(tmp_path, code, name="r.rank0.json")[1]["failure"]
    assert (failure["type"], failure["samples"]) == ("InvalidInputError", [5])
    assert json.loads((tmp_path / "r.json").read_text())["outcome"] == "failed"
