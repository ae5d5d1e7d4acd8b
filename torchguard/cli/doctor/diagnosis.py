"""From the facts of an installation to its problems, each with what to do. No torch."""

from __future__ import annotations

import enum
import re
from typing import Any, Dict, Iterator, NamedTuple, Sequence

from ...runtime.releases import Release, dotted, parse_release

Facts = Dict[str, Any]

_GET_TORCH = "https://pytorch.org/get-started/locally/"
_OLDER_TORCH = "https://pytorch.org/get-started/previous-versions/"
_DRIVER_FOR_CUDA = {10: 440, 11: 450, 12: 525, 13: 580}
_JETSON_TORCH = "https://docs.nvidia.com/deeplearning/frameworks/install-pytorch-jetson-platform/"
_ORIN = (8, 7)
_OLDEST_IN_A_WHEEL = (3, 7)
_OLDEST_ON_ARM = (8, 0)
_OLDEST_FOR_CUDA_13 = (7, 5)
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


class Problem(NamedTuple):
    problem: str
    remedy: str


def driver_suffices(driver: Release, toolkit: Release) -> bool:
    """From CUDA 11 on, any driver of the same major version will do."""
    return driver[0] >= toolkit[0] if toolkit[0] >= 11 else driver >= toolkit


def _first_toolkit_for(capability: Release) -> Release:
    """Of the toolkits that torch has had wheels for, the oldest that has code for a card from Turing on."""
    if capability < (10, 0):
        return (11, 8) if capability >= (8, 9) else (11, 0)
    return {(10, 3): (12, 9), (11, 0): (13, 0), (12, 1): (12, 9)}.get(capability, (12, 8))


def _special_build_for(capability: Release, facts: Facts) -> str | None:
    """For a card that the usual wheels leave out, whatever the driver."""
    if capability == _ORIN and _driver_release(facts) >= JETSON_UNIFIED:
        return f"Install the ordinary aarch64 wheel of torch, built for CUDA 13.2 or newer ({_GET_TORCH})."
    if capability in JETSONS:
        return f"This is a Jetson, which needs NVIDIA's own build of torch for its JetPack ({_JETSON_TORCH})."
    from_source = f"Build torch from source with TORCH_CUDA_ARCH_LIST={dotted(capability)}."
    if capability < _OLDEST_IN_A_WHEEL:
        return "No wheel of torch 1.5 or later has code for this card. Use the CPU, or a newer card."
    if facts.get("machine") == "aarch64" and capability < _OLDEST_ON_ARM:
        return f"No aarch64 wheel of torch has code for this card. {from_source}"
    return None


def _wheel_for(capability: Release, facts: Facts) -> str:
    if special := _special_build_for(capability, facts):
        return special
    if capability < (5, 0):
        return f"Current torch has dropped this card. Install an old build for CUDA 10.2 or 11 ({_OLDER_TORCH})."
    if capability < _OLDEST_FOR_CUDA_13:
        return f"Install a torch built for CUDA 12.6 or older (cu126), which still covers this card ({_OLDER_TORCH})."
    needed = max(_first_toolkit_for(capability), (11, 8))
    return f"Install a current torch built for CUDA {dotted(needed)} or newer ({_GET_TORCH})."


def _driver_release(facts: Facts) -> Release:
    major, minor = (facts.get("driver") or {}).get("cuda") or (0, 0)
    return major, minor


def _older_toolkit(driver: Release, capabilities: Sequence[Release]) -> str | None:
    """A build that both the driver and the cards can use, if there is one."""
    needed = max((_first_toolkit_for(each) for each in capabilities if each >= (8, 0)), default=(0, 0))
    if not driver_suffices(driver, needed):
        return None
    if driver[0] < 11:
        return f"CUDA {dotted(driver)} or older"
    if driver[0] == 12 and any(capability < _OLDEST_FOR_CUDA_13 for capability in capabilities):
        return "CUDA 12.6 (cu126)"
    if needed > (driver[0], 0):
        return f"any CUDA {driver[0]}.x from {dotted(needed)}"
    return f"any CUDA {driver[0]}.x" + (", such as cu126" if driver[0] == 12 else "")


def _update_driver(facts: Facts, capabilities: Sequence[Release]) -> str:
    toolkit = parse_release(facts["cuda"])
    for capability in capabilities:
        if special := _special_build_for(capability, facts):
            return special
        if toolkit[0] >= 13 and capability < _OLDEST_FOR_CUDA_13:
            return f"No driver makes CUDA 13 run on this card. {_wheel_for(capability, facts)}"
    update = f"Update the NVIDIA driver to one for CUDA {dotted(toolkit)}"
    if series := _DRIVER_FOR_CUDA.get(toolkit[0]):
        update += f" (series {series} or later)"
    older = _older_toolkit(_driver_release(facts), capabilities)
    return f"{update}, or install a torch built for {older} ({_OLDER_TORCH})." if older else f"{update}."


def installation_problems(facts: Facts) -> Iterator[Problem]:
    driver = facts.get("driver") or {}
    names = ", ".join(card["name"] for card in driver.get("cards", ()))
    capabilities = [tuple(card["capability"]) for card in driver.get("cards", ()) if "capability" in card]
    if not facts["cuda"] and not facts["rocm"]:
        if names and not facts.get("xpu"):
            remedy = _wheel_for(capabilities[0], facts) if capabilities else f"Install a CUDA build ({_GET_TORCH})."
            yield Problem(f"This is a CPU-only torch, so it cannot use the {names}.", remedy)
        return
    if facts["cuda"] and driver.get("cuda") and driver["status"] != _NO_DEVICE:
        supported, toolkit = tuple(driver["cuda"]), parse_release(facts["cuda"])
        if not driver_suffices(supported, toolkit):
            problem = (
                f"The driver supports CUDA {dotted(supported)} at most, and this torch needs CUDA {dotted(toolkit)}."
            )
            yield Problem(problem, _update_driver(facts, capabilities))
            return
    if not facts["available"] and (names or driver.get("status", 0) not in (0, _NO_DEVICE)):
        reason = next(iter(facts["complaints"]), f"the driver's status is {driver['status']}")
        remedy = "Check that nvidia-smi works. Reboot after a driver update; start a container with `--gpus all`."
        yield Problem(f"There is an NVIDIA driver, but torch cannot use it: {reason}", remedy)


def card_code(card: Facts, facts: Facts) -> Code | None:
    if card["gfx"] is None:
        return code_for(tuple(card["capability"]), facts["architectures"], parse_release(facts["cuda"]))
    return Code.BINARY if not card["gfx"] or has_code_for_amd(card["gfx"], facts["architectures"]) else None


def code_problems(label: str, card: Facts, facts: Facts) -> Iterator[Problem]:
    capability, built_for = tuple(card["capability"]), ", ".join(facts["architectures"])
    supported = tuple((facts.get("driver") or {}).get("cuda") or ())
    if card["code"] is None and built_for:
        for_amd = f"Install a ROCm build that lists {card['gfx']} ({_GET_TORCH})."
        remedy = for_amd if card["gfx"] else _wheel_for(capability, facts)
        target = card["gfx"] or f"compute capability {dotted(capability)}"
        yield Problem(f"This torch has no code for {label}, of {target}. It was built for {built_for}.", remedy)
    elif card["code"] is Code.PTX and supported and supported < parse_release(facts["cuda"]):
        problem = (
            f"This torch has only PTX for {label}, and a driver older than CUDA {facts['cuda']} cannot compile it."
        )
        yield Problem(problem, f"Update the NVIDIA driver. Or: {_wheel_for(capability, facts)}")


def trial_problems(label: str, card: Facts, has_known_cause: bool) -> Iterator[Problem]:
    reinstall = (
        "Reinstall torch in a new virtual environment, and clear LD_LIBRARY_PATH so that it loads its own CUDA "
        "libraries. If that fails too, update the driver."
    )
    hardware = "Stop other jobs on the card, look for Xid errors in `dmesg`, and update the driver. Suspect the card."
    for name, trial in card["trials"].items():
        outcome, detail = trial["outcome"], trial["detail"]
        if outcome in ("ok", "not run"):
            continue
        if has_known_cause:
            remedy = "Fix the problem above first."
        elif "out of memory" in detail:
            remedy = "The card is full. Find what is using it with `nvidia-smi`."
        else:
            remedy = hardware if outcome in ("wrong", "hung") else reinstall
        happened = "gave wrong numbers" if outcome == "wrong" else outcome
        yield Problem(f"{name} {happened} on {label}: {detail}", remedy)


def why_no_gpu(facts: Facts) -> str:
    if facts["system"] == "Darwin":
        return "macOS has no CUDA, and a source build cannot add it. On Apple silicon, use the mps device."
    if facts.get("xpu"):
        return "This torch is built for Intel GPUs (XPU), which doctor does not examine."
    if facts["visible_devices"] in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU from torch, which will run on the CPU."
    build = "" if facts["cuda"] or facts["rocm"] else " This is a CPU-only torch, which suits it."
    return f"This machine has no GPU that torch can see, so torch runs on the CPU.{build}"


JETSONS = ((5, 3), (6, 2), (7, 2), (8, 7))  # Nano, TX2, Xavier and Orin
JETSON_UNIFIED = (13, 2)  # from this CUDA on, a Jetson runs the binaries of discrete cards

# LLVM's generic targets for AMD cards, and the processors that each one runs on.
_GENERIC_TARGETS = {
    "gfx9-generic": "gfx90[02469c]",
    "gfx9-4-generic": "gfx94[012]|gfx950",
    "gfx10-1-generic": "gfx101.",
    "gfx10-3-generic": "gfx103.",
    "gfx11-generic": "gfx11[05].",
    "gfx12-generic": "gfx120.",
}


class Code(str, enum.Enum):
    BINARY = "binary"
    PTX = "ptx"


def _todays_name(capability: Release) -> Release:
    """CUDA 13 renamed Thor's sm_101 to sm_110."""
    return (11, 0) if capability == (10, 1) else capability


def code_for(capability: Release, architectures: Sequence[str], toolkit: Release = (0, 0)) -> Code | None:
    """The best code that a build has for a card.

    A binary runs on later minor versions of its own major version, and PTX on every later card. The suffix "a"
    ties either to exactly one version, and "f" to one major version. Before CUDA 13.2, a Jetson runs only binaries
    made for it.
    """
    capability = _todays_name(capability)
    found = set()
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(architectures)):
        built = _todays_name((int(major), int(minor)))
        is_for_one_board = built in JETSONS or (capability in JETSONS and toolkit < JETSON_UNIFIED)
        if suffix == "a" or (kind == "sm" and is_for_one_board):
            runs = built == capability
        else:
            runs = built <= capability and (built[0] == capability[0] or (kind == "compute" and not suffix))
        if runs:
            found.add(Code.BINARY if kind == "sm" else Code.PTX)
    return min(found, default=None)


def has_code_for_amd(processor: str, architectures: Sequence[str]) -> bool:
    """A target may carry features, as in gfx90a:xnack-. Whether they suit the card is left to the trials."""
    targets = (architecture.partition(":")[0] for architecture in architectures)
    return any(re.fullmatch(_GENERIC_TARGETS.get(target, re.escape(target)), processor) for target in targets)
