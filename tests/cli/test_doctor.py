"""`torchguard doctor`."""

import json

import pytest

from torchguard.cli import diagnosis, doctor, verification
from torchguard.cli.verification import State, Trial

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
    assert finished.stdout.splitlines()[-1].startswith(("- ", "No known-bad call"))  # the known-bad calls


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
    "capability, architectures, expected",
    [
        ((8, 6), "sm_80", "binary"),
        ((8, 0), "sm_86", None),
        ((8, 7), "sm_80 sm_86", None),
        ((8, 7), "sm_87", "binary"),
        ((8, 9), "sm_87", None),
        ((9, 0), "sm_80 sm_86", None),
        ((9, 0), "sm_86 compute_86", "ptx"),
        ((7, 5), "compute_80", None),
        ((12, 0), "sm_90 sm_100", None),
        ((12, 1), "sm_120 compute_120", "binary"),
        ((9, 0), "sm_90a", "binary"),
        ((10, 3), "sm_100a compute_90a", None),
        ((10, 3), "sm_100f", "binary"),
        ((12, 0), "compute_100f", None),
    ],
)
def test_binary_and_ptx_compatibility(capability, architectures, expected):
    assert diagnosis.code_for(capability, architectures.split()) == expected


def facts(**changes):
    driver = {"cuda": [12, 2], "status": 0, "cards": [{"name": "Titan X"}]}
    usual = {"cuda": "12.8", "rocm": None, "driver": driver, "available": True, "complaints": []}
    return {**usual, "system": "Linux", "visible_devices": None, **changes}


@pytest.mark.parametrize(
    "installation, expected",
    [
        (facts(), None),
        (facts(cuda="13.0"), "needs CUDA 13.0"),
        (facts(cuda="10.2", driver={"cuda": [10, 1], "status": 0, "cards": []}), "needs CUDA 10.2"),
        (facts(cuda=None, available=False), "CPU-only torch, so it cannot use the Titan X"),
        (facts(cuda=None, available=False, driver=None), None),
        (facts(available=False, driver=None), None),
        (facts(available=False, complaints=["Error 804"]), "torch cannot use it: Error 804"),
        (facts(cuda=None, rocm="6.2", driver=None), None),
    ],
)
def test_installation_problems(installation, expected):
    problems = [problem for problem, _ in diagnosis.installation_problems(installation)]
    assert [expected in problem for problem in problems] == ([True] if expected else [])


def test_ptx_needs_a_driver_as_new_as_the_wheel_and_rocm_needs_its_target():
    def problems(card, **changes):
        installation = facts(**changes)
        card = {"gfx": None, "capability": [9, 0], **card}
        return list(
            diagnosis.code_problems("it", {**card, "code": diagnosis.card_code(card, installation)}, installation)
        )

    assert "cannot compile it" in problems({}, architectures=["compute_86"])[0].problem
    assert not problems({}, architectures=["compute_86"], cuda="12.1")
    assert "lists gfx1031" in problems({"gfx": "gfx1031"}, architectures=["gfx90a"])[0].remedy
    assert not problems({"gfx": "gfx90a"}, architectures=["gfx90a"])


def test_a_machine_with_no_gpu_is_told_why():
    assert "macOS has no CUDA" in diagnosis.why_no_gpu(facts(system="Darwin", cuda=None))
    assert "no GPU" in diagnosis.why_no_gpu(facts()) and "CPU-only" in diagnosis.why_no_gpu(facts(cuda=None))


@pytest.mark.parametrize(
    "toolkit, driver, capability, advice, not_advised",
    [
        ("13.0", [12, 2], [8, 6], "any CUDA 12.x, such as cu126", "12.2 or older"),
        ("13.0", [12, 2], [6, 1], "No driver makes CUDA 13 run", "Update the NVIDIA driver"),
        ("13.0", [12, 8], [7, 0], "cu126", "Update the NVIDIA driver"),
        ("13.0", [12, 6], [8, 7], "NVIDIA's own build", "pytorch.org"),
        (None, [12, 6], [8, 7], "NVIDIA's own build", "pytorch.org"),
        (None, [13, 0], [11, 0], "CUDA 13.0 or newer", "12.8"),
    ],
)
def test_the_advice_suits_the_card(toolkit, driver, capability, advice, not_advised):
    installed = {"cuda": driver, "status": 0, "cards": [{"name": "it", "capability": capability}]}
    ((_, remedy),) = diagnosis.installation_problems(facts(cuda=toolkit, driver=installed))
    assert advice in remedy and not_advised not in remedy


def test_from_cuda_13_2_orin_runs_a_discrete_cards_code():
    assert diagnosis.code_for((8, 7), ["sm_80"], (13, 2)) == "binary"


def test_an_xpu_build_is_not_cpu_only():
    xpu = facts(cuda=None, xpu="20250101", available=False)
    assert not list(diagnosis.installation_problems(xpu)) and "Intel GPUs" in diagnosis.why_no_gpu(xpu)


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


def test_verifying_needs_a_gpu_and_a_row_that_is_still_wrong_exits_1(monkeypatch, capsys):
    result = doctor.examine(120)
    monkeypatch.setattr(doctor, "examine", lambda _: dict(result, cards=[]))
    assert doctor.doctor(False, 1, verifies=True) == 0 and "Nothing was verified" in capsys.readouterr().out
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
        from torchguard.cli.verification import verify
        from torchguard.reroute.table import LIMITS
        if __name__ == "__main__":
            pool, right_here, huge = (next(row for row in LIMITS if row.rule == name) for name in NAMES)
            doubled = pool.example._replace(code="x * (1 + x.is_cuda * (n > 65535))")
            never_right = dataclasses.replace(pool, example=doubled)
            print(json.dumps([row["verdict"] for row in verify([pool, right_here, huge, never_right], 8, 100)]))
    """.replace("NAMES", str(["fractional_max_pool", "avg_pool", "cummax"]))
    finished = python(script(tmp_path, code), PYTHONPATH=str(script(tmp_path, site, "site/sitecustomize.py").parent))
    assert json.loads(finished.stdout) == ["confirmed", "not reproduced", "skipped", "still wrong under the guard"]
    assert "[4/4]" in finished.stderr
