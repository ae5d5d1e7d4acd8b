"""`torchguard doctor`."""

import json
import os
import subprocess
import sys

import pytest

from torchguard.cli.doctor import command as doctor
from torchguard.cli.doctor import verification
from torchguard.cli.doctor.verification import State, Trial

from ..support import RELEASE, python, script, since

pytestmark = pytest.mark.slow

COMPUTE = """
    import sys
    if len(sys.orig_argv) == 4 and "examination" in sys.orig_argv[2]:  # the subprocess that tries a card
        import torch
        from tests.drygpu import values
        values.compute()
        {}
"""


def run_doctor(*arguments, **variables):
    variables.setdefault("DRYGPU_DEVICES", "1")  # each card is tried in a process of its own
    finished = python("-m", "torchguard", "doctor", "--json", *arguments, **variables)
    result = json.loads(finished.stdout)
    assert finished.returncode == bool(result["problems"])
    assert all(problem["remedy"] for problem in result["problems"])
    return result, "\n".join(doctor._lines(result))


@pytest.fixture
def computing(tmp_path, gpu_values, stand_in):
    def site(extra=""):
        return str(script(tmp_path, COMPUTE.format(extra), "sitecustomize.py").parent)

    return site


@pytest.fixture
def prepared(tmp_path, stand_in):
    return str(script(tmp_path, "from tests.drygpu import controls", "sitecustomize.py").parent)


def test_a_healthy_machine_with_no_gpu():
    finished = python("-m", "torchguard", "doctor", CUDA_VISIBLE_DEVICES="")
    assert finished.returncode == 0
    assert "No problem found. CUDA_VISIBLE_DEVICES hides every GPU" in finished.stdout
    assert finished.stdout.splitlines()[-1].startswith("- CPU: ")  # the known-bad calls


@pytest.mark.parametrize("command", ["doctor", "rules"])
def test_a_reader_that_has_left_causes_no_traceback(command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        finished = subprocess.run(
            [sys.executable, "-m", "torchguard", command],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        )
    assert finished.returncode == 0 and b"BrokenPipeError" not in finished.stderr


@pytest.mark.cuda
def test_two_healthy_cards(computing):
    result, text = run_doctor(PYTHONPATH=computing(), DRYGPU_DEVICES="2")
    assert [[trial["outcome"] for trial in card["trials"].values()] for card in result["cards"]] == [["ok"] * 5] * 2
    assert "compute capability 8.0: torch has code for it" in text and "No problem found." in text
    assert ("cdist: 2^31 distances or more" in text) == (RELEASE < (2, 15))


@pytest.mark.cuda
def test_wrong_numbers_are_a_problem(prepared):
    result, text = run_doctor(PYTHONPATH=prepared)
    assert result["cards"][0]["trials"]["matmul"]["outcome"] == "wrong"
    assert "matmul gave wrong numbers on card 0" in text


@pytest.mark.cuda
@since(2, 11)
def test_a_wheel_with_no_code_for_a_pascal_card(computing):
    result, text = run_doctor(PYTHONPATH=computing(), DRYGPU_CAPABILITY="60")
    assert len(result["problems"]) == 1
    assert "no code for card 0 (drygpu), of compute capability 6.0" in text and "cu126" in text


@pytest.mark.cuda
def test_an_old_driver(prepared):
    result, text = run_doctor(PYTHONPATH=prepared, DRYGPU_DRIVER="9020")
    assert result["problems"][0]["problem"].startswith("The driver supports CUDA 9.2 at most")
    assert "Update the NVIDIA driver" in text


@pytest.mark.cuda
def test_a_broken_matmul_and_a_guard_that_may_not_hide_a_broken_solver(computing):
    result, text = run_doctor(PYTHONPATH=computing(), DRYGPU_BROKEN="gemm")
    trials = result["cards"][0]["trials"]
    assert [trials[name]["outcome"] for name in ("elementwise", "matmul", "matmul backward")] == [
        "ok",
        "failed",
        "failed",
    ]
    assert "CUBLAS_STATUS_EXECUTION_FAILED" in text and "Reinstall torch" in text
    result, _ = run_doctor(PYTHONPATH=computing(), DRYGPU_BROKEN="getrf", TORCHGUARD="1")
    assert result["cards"][0]["trials"]["inverse"]["outcome"] == "failed"


@pytest.mark.cuda
@pytest.mark.parametrize(
    "mishap, fault", [("crashed", "__import__('os').abort()"), ("hung", "__import__('time').sleep(600)")]
)
def test_a_crash_or_a_hang_is_a_finding(mishap, fault, computing):
    sabotage = f"torch.inverse = lambda x: {fault} if x.is_cuda else x"
    result, _ = run_doctor("--timeout", "25" if mishap == "hung" else "120", PYTHONPATH=computing(sabotage))
    assert [trial["outcome"] for trial in result["cards"][0]["trials"].values()] == [
        "ok",
        "ok",
        "ok",
        mishap,
        "not run",
    ]


def test_a_torch_that_does_not_import(tmp_path):
    script(tmp_path, "raise ImportError('libcudnn.so.9: cannot open shared object file')", "torch.py")
    _, text = run_doctor(PYTHONPATH=str(tmp_path))
    assert "Importing torch crashed: ImportError: libcudnn.so.9" in text


@pytest.mark.parametrize(
    "plain, guarded, expected",
    [
        ("right wrong", "right right", "confirmed"),
        ("right failed", "right refused", "confirmed"),
        ("right no_memory", "right right", "confirmed"),
        ("right right", "right right", "not reproduced"),
        ("right wrong", "right wrong", "still wrong under the guard"),
        ("right right", "failed right", "still wrong under the guard"),
        ("right failed", "right no_memory", "skipped"),
        ("failed failed", "failed failed", "skipped"),
    ],
)
def test_the_verdict_on_a_row(plain, guarded, expected):
    sides = ([Trial(State[name.upper()]) for name in side.split()] for side in (plain, guarded))
    assert verification.verdict_on(*sides)[0].value == expected


@since(2, 4)
def test_verifying_needs_no_gpu():
    finished = python("-m", "torchguard", "doctor", "--verify", "--json", CUDA_VISIBLE_DEVICES="")
    verified = json.loads(finished.stdout)["verified"]
    assert finished.returncode == 0 and len(verified) >= 3
    assert {(row["device"], row["verdict"]) for row in verified} == {("CPU", "confirmed")}


def test_a_row_that_is_still_wrong_exits_1(monkeypatch, capsys):
    result = doctor.examine(120)
    row = {"call": "it", "condition": "always", "verdict": "still wrong under the guard", "detail": "relative error 1"}
    monkeypatch.setattr(doctor, "examine", lambda _: dict(result, cards=[{"free_gib": 1}]))
    monkeypatch.setattr(doctor, "verify", lambda *_: [row])
    assert doctor.doctor(True, 1, verifies=True) == 1 and json.loads(capsys.readouterr().out)["verified"] == [row]


@pytest.mark.cuda
def test_rows_are_tried_in_processes_of_their_own(tmp_path, gpu_values, stand_in):
    site = """
        import sys
        if "forkserver" in " ".join(sys.orig_argv):
            import os
            from tests.drygpu import values
            os.register_at_fork(after_in_child=values.compute)
    """
    code = """
        import dataclasses, json
        from torchguard.cli.doctor.verification import verify
        from torchguard.reroute.table import KNOWN_BUGS
        if __name__ == "__main__":
            pool, right_here, huge = (next(row for row in KNOWN_BUGS if row.rule == name) for name in NAMES)
            doubled = pool.example._replace(code="x * (1 + x.is_cuda * (n > 65535))")
            never_right = dataclasses.replace(pool, example=doubled)
            print(json.dumps([row["verdict"] for row in verify([pool, right_here, huge, never_right], 8, 100)]))
    """.replace("NAMES", str(["fractional_max_pool", "avg_pool", "cummax"]))
    finished = python(script(tmp_path, code), PYTHONPATH=str(script(tmp_path, site, "site/sitecustomize.py").parent))
    assert json.loads(finished.stdout) == ["confirmed", "not reproduced", "skipped", "still wrong under the guard"]
    assert "[4/4]" in finished.stderr
