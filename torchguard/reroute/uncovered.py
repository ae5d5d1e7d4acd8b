"""Valid calls that some torch gets wrong, and that the guard leaves alone. The docs and `doctor` list them."""

from __future__ import annotations

from typing import Collection, NamedTuple

from ..runtime.releases import Release
from .known_bugs import NEVER, pytorch_issue

CUDA, ROCM, MPS, XPU = "CUDA", "ROCm", "MPS", "XPU"

_TOO_COMMON = "A hook on this op would slow every model."
_NO_BOUNDARY = "The report does not say exactly which calls fail."
_NO_FALLBACKS = "There are no fallbacks on this device."


class Uncovered(NamedTuple):
    call: str
    happens: str
    advice: str
    reason: str  # why there is no hook
    link: str
    since: Release = (0, 0)
    fixed: Release = NEVER
    device: str = CUDA


# fmt: off
UNCOVERED = (
    Uncovered(
        "cat of more than 128 channels_last tensors, along any dimension but the first", "The values are wrong.",
        "Make the inputs contiguous.", _TOO_COMMON, pytorch_issue(165023), fixed=(2, 10),
    ),
    Uncovered(
        "cat and stack with a result of more than 4 GiB", "The values can be wrong.",
        "Copy the inputs into one new tensor.", _TOO_COMMON, pytorch_issue(169163), since=(2, 9), fixed=(2, 10),
    ),
    Uncovered(
        "conv3d in half precision on cuDNN 9.8 to 9.14, below 2^30 elements", "The values may be wrong there too.",
        "Compare with channels_last_3d, or upgrade torch.", _NO_BOUNDARY, pytorch_issue(163539), since=(2, 7),
        fixed=(2, 9),
    ),
    Uncovered(
        "conv3d with TF32 on cuDNN 9.10.2 to 9.15", "The values can be wrong.",
        "Set torch.backends.cudnn.allow_tf32 to False.", _NO_BOUNDARY, pytorch_issue(167024), since=(2, 8),
        fixed=(2, 11),
    ),
    Uncovered(
        "Memory-efficient attention with a head width of 256 or more, on Ampere, Ada and consumer Blackwell cards",
        "The result sometimes holds NaN.", "Choose another attention kernel.",
        "It is rare, and another kernel would change the speed and memory of every such model.",
        pytorch_issue(198922), since=(2, 0), fixed=(2, 15),
    ),
    Uncovered(
        "bmm with an inner size of 1 and a result of more than 2^31 elements", "It writes over other memory.",
        "Split the batch.", _TOO_COMMON, pytorch_issue(196431), since=(2, 12), fixed=(2, 15),
    ),
    Uncovered(
        "embedding_bag backward with per_sample_weights, on a very large table", "The gradient is wrong.",
        "Upgrade torch.", _NO_BOUNDARY, pytorch_issue(193408), fixed=(2, 15),
    ),
    Uncovered(
        "range, linspace and logspace of more than 2^32 elements", "The last values are wrong.",
        "Make the result in parts.", "The parts would round differently from the whole.", pytorch_issue(197713),
        fixed=(2, 15),
    ),
    Uncovered(
        "bincount of a value of 2^31 or more", "The kernel goes out of bounds.", "Count on the CPU.",
        "Seeing it coming would add a sync to every bincount.", pytorch_issue(189685), fixed=(2, 15),
    ),
    Uncovered(
        "A float32 matmul of more than 524,288 rows, on gfx1201", "The values are wrong.", "Split the rows.",
        _TOO_COMMON, "https://github.com/ROCm/legacy-rocm-build/issues/6595", since=(2, 13), device=ROCM,
    ),
    Uncovered(
        "conv2d with a weight that is not contiguous", "The values are wrong.", "Make the weight contiguous.",
        _NO_FALLBACKS, pytorch_issue(192212), fixed=(2, 14), device=MPS,
    ),
    Uncovered(
        "avg_pool2d and adaptive_avg_pool2d backward, on channels_last input",
        "The gradient is wrong, or the process aborts.", "Make the input contiguous.", _NO_FALLBACKS,
        pytorch_issue(189233), device=MPS,
    ),
    Uncovered(
        "linear with a bias, and a batch dimension above 65,536", "The values are wrong.", "Split the batch.",
        _NO_FALLBACKS, pytorch_issue(189496), fixed=(2, 14), device=MPS,
    ),
    Uncovered(
        "nonzero, unique and indexing by a mask, with some drivers", "The result is cut short.",
        "Run them on the CPU, or change the driver.", _NO_FALLBACKS,
        "https://github.com/intel/torch-xpu-ops/issues/4396", since=(2, 13), device=XPU,
    ),
)
# fmt: on


def applying(release: Release, devices: Collection[str]) -> list[Uncovered]:
    return [entry for entry in UNCOVERED if entry.device in devices and entry.since <= release < entry.fixed]
