"""What `torchguard doctor` makes of an installation."""

import pytest

from torchguard.cli.doctor import command, diagnosis
from torchguard.cli.doctor.diagnosis import code_for, has_code_for_amd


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
        ((11, 0), "sm_101", "binary"),
        ((10, 1), "sm_110", "binary"),
        ((10, 1), "sm_100", None),
        ((10, 3), "sm_101", None),
    ],
)
def test_binary_and_ptx_compatibility(capability, architectures, expected):
    assert code_for(capability, architectures.split()) == expected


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
        (None, [13, 2], [8, 7], "ordinary aarch64 wheel", "NVIDIA's own"),
        ("12.6", [11, 8], [9, 0], "11.x from 11.8", "cu126"),
        ("12.6", [11, 4], [8, 0], "any CUDA 11.x (", "11.8"),
        ("13.0", [12, 8], [12, 1], "12.x from 12.9", "cu126"),
        ("12.8", [11, 8], [12, 0], "Update the NVIDIA driver", "install a torch"),
        (None, [11, 4], [3, 7], "old build", "No wheel"),
        (None, [11, 4], [3, 5], "No wheel", "old build"),
    ],
)
def test_the_advice_suits_the_card(toolkit, driver, capability, advice, not_advised):
    installed = {"cuda": driver, "status": 0, "cards": [{"name": "it", "capability": capability}]}
    ((_, remedy),) = diagnosis.installation_problems(facts(cuda=toolkit, driver=installed))
    assert advice in remedy and not_advised not in remedy


def test_from_cuda_13_2_orin_runs_a_discrete_cards_code():
    assert code_for((8, 7), ["sm_80"], (13, 2)) == "binary"


def test_an_xpu_build_is_not_cpu_only():
    xpu = facts(cuda=None, xpu="20250101", available=False)
    assert not list(diagnosis.installation_problems(xpu)) and "Intel GPUs" in diagnosis.why_no_gpu(xpu)


@pytest.mark.parametrize("machine, advice", [("aarch64", "TORCH_CUDA_ARCH_LIST=7.5"), ("x86_64", "a current torch")])
def test_no_arm_wheel_has_code_for_turing(machine, advice):
    card = {"gfx": None, "capability": [7, 5], "code": None}
    ((_, remedy),) = diagnosis.code_problems("it", card, facts(machine=machine, architectures=["sm_80"]))
    assert advice in remedy


@pytest.mark.parametrize(
    "processor, target, expected",
    [
        ("gfx90a", "gfx90a:xnack-", True),
        ("gfx90a", "gfx9-generic", False),
        ("gfx906", "gfx9-generic", True),
        ("gfx950", "gfx9-4-generic", True),
        ("gfx1031", "gfx10-3-generic", True),
        ("gfx1031", "gfx1030", False),
        ("gfx1151", "gfx11-generic", True),
        ("gfx1201", "gfx11-generic", False),
    ],
)
def test_amd_targets(processor, target, expected):
    assert has_code_for_amd(processor, ["gfx803", target]) == expected


@pytest.mark.parametrize(
    "build, mentioned, left_out",
    [
        ({"torch": "2.9.1", "cuda": "12.8"}, "cat of more than 128", "gfx1201"),
        ({"torch": "2.14.1", "cuda": "13.0"}, "bmm with an inner size", "cat of more than 128"),
        ({"torch": "2.13.0", "rocm": "7.2"}, "gfx1201", "bmm with an inner size"),
        ({"torch": "2.13.0", "mps": True}, "no fallbacks on MPS", "CUDA:"),
        ({"torch": "2.13.0", "xpu": "20250101"}, "nonzero, unique", "conv2d"),
        ({"torch": "2.13.0"}, "CPU: fused SGD", "GPU:"),
        ({"torch": "2.14.1", "cuda": "13.0", "driver": None}, "CPU: group_norm", "CUDA:"),
        ({"torch": "2.14.1", "cuda": "13.0", "driver": None}, "CPU: instance_norm", "GPU:"),
        ({"torch": "2.14.1", "cuda": "13.0"}, "GPU: cdist", "fused SGD"),
    ],
)
def test_doctor_mentions_what_is_not_covered_on_this_build(build, mentioned, left_out, monkeypatch):
    found = {**facts(cuda=None, available=False), **build}
    monkeypatch.setattr(command, "_examine", lambda _: command._Examined([found], None, ""))
    text = "\n".join(command._lines(command.examine(1)))
    assert mentioned in text and left_out not in text
