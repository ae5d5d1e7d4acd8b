"""From the facts of an installation to its problems, each with what to do. No torch."""

from __future__ import annotations

import re
from typing import Any, Dict, Iterator, NamedTuple, Sequence

from ..releases import Release, dotted, parse_release

Facts = Dict[str, Any]

_GET_TORCH = "https://pytorch.org/get-started/locally/"
_OLDER_TORCH = "https://pytorch.org/get-started/previous-versions/"
_DRIVER_FOR_CUDA = {10: 440, 11: 450, 12: 525, 13: 580}
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


class Problem(NamedTuple):
    problem: str
    remedy: str


def code_for(capability: Release, architectures: Sequence[str]) -> str | None:
    """ "binary", "ptx" or None.

    A binary runs on later minor versions of its own major version, and PTX on every later card. The suffix "a"
    ties either to exactly one version, and "f" to one major version.
    """
    found = set()
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(architectures)):
        built = int(major), int(minor)
        if suffix == "a":
            runs = built == capability
        else:
            runs = built <= capability and (built[0] == capability[0] or (kind == "compute" and not suffix))
        if runs:
            found.add("binary" if kind == "sm" else "ptx")
    return min(found, default=None)


def driver_suffices(driver: Release, toolkit: Release) -> bool:
    """From CUDA 11 on, any driver of the same major version will do."""
    return driver[0] >= toolkit[0] if toolkit[0] >= 11 else driver >= toolkit


def _wheel_for(capability: Release) -> str:
    if capability < (5, 0):
        return f"Current torch has dropped this card. Install an old build for CUDA 10.2 or 11 ({_OLDER_TORCH})."
    if capability < (7, 5):
        return f"Install a torch built for CUDA 12.6 or older (cu126), which still covers this card ({_OLDER_TORCH})."
    needed = "12.8" if capability >= (10, 0) else "11.8"
    return f"Install a current torch built for CUDA {needed} or newer ({_GET_TORCH})."


def _update_driver(toolkit: Release, driver: Release) -> str:
    series = _DRIVER_FOR_CUDA.get(toolkit[0])
    update = f"Update the NVIDIA driver to one for CUDA {dotted(toolkit)}" + (
        f" (series {series} or later)" if series else ""
    )
    return f"{update}, or install a torch built for CUDA {dotted(driver)} or older ({_OLDER_TORCH})."


def installation_problems(facts: Facts) -> Iterator[Problem]:
    driver = facts.get("driver") or {}
    names = ", ".join(card["name"] for card in driver.get("cards", ()))
    if not facts["cuda"] and not facts["rocm"]:
        if names:
            yield Problem(
                f"This is a CPU-only torch, so it cannot use the {names}.", f"Install a CUDA build ({_GET_TORCH})."
            )
        return
    if facts["cuda"] and driver.get("cuda") and driver["status"] != _NO_DEVICE:
        supported, toolkit = tuple(driver["cuda"]), parse_release(facts["cuda"])
        if not driver_suffices(supported, toolkit):
            problem = (
                f"The driver supports CUDA {dotted(supported)} at most, and this torch needs CUDA {dotted(toolkit)}."
            )
            yield Problem(problem, _update_driver(toolkit, supported))
            return
    if not facts["available"] and (names or driver.get("status", 0) not in (0, _NO_DEVICE)):
        reason = next(iter(facts["complaints"]), f"the driver's status is {driver['status']}")
        remedy = "Check that nvidia-smi works. Reboot after a driver update; start a container with `--gpus all`."
        yield Problem(f"There is an NVIDIA driver, but torch cannot use it: {reason}", remedy)


def card_code(card: Facts, facts: Facts) -> str | None:
    if card["gfx"] is None:
        return code_for(tuple(card["capability"]), facts["architectures"])
    return "binary" if not card["gfx"] or card["gfx"] in facts["architectures"] else None


def code_problems(label: str, card: Facts, facts: Facts) -> Iterator[Problem]:
    capability, built_for = tuple(card["capability"]), ", ".join(facts["architectures"])
    supported = tuple((facts.get("driver") or {}).get("cuda") or ())
    if card["code"] is None and built_for:
        remedy = (
            f"Install a ROCm build that lists {card['gfx']} ({_GET_TORCH})." if card["gfx"] else _wheel_for(capability)
        )
        target = card["gfx"] or f"compute capability {dotted(capability)}"
        yield Problem(f"This torch has no code for {label}, of {target}. It was built for {built_for}.", remedy)
    elif card["code"] == "ptx" and supported and supported < parse_release(facts["cuda"]):
        problem = (
            f"This torch has only PTX for {label}, and a driver older than CUDA {facts['cuda']} cannot compile it."
        )
        yield Problem(problem, f"Update the NVIDIA driver. Or: {_wheel_for(capability)}")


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
    if facts["visible_devices"] in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU from torch, which will run on the CPU."
    build = "" if facts["cuda"] or facts["rocm"] else " This is a CPU-only torch, which suits it."
    return f"This machine has no GPU that torch can see, so torch runs on the CPU.{build}"
