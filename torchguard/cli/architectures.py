"""Whether a build of torch has code for a card. No torch."""

from __future__ import annotations

import enum
import re
from typing import Sequence

from ..runtime.releases import Release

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
