"""Valid calls that some torch gets wrong, and that the guard leaves alone. The docs and `doctor` list them."""

from __future__ import annotations

from typing import Collection, NamedTuple

from ..runtime.releases import Release
from .known_bugs import NEVER, pytorch_issue, pytorch_source

CPU, CUDA, ROCM, MPS, XPU = "CPU", "CUDA", "ROCm", "MPS", "XPU"

_TOO_COMMON = "A hook on this op would slow every model."
_NO_BOUNDARY = "The report does not say exactly which calls fail."
_RARE = "Few programs make this call."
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
        "range, linspace and logspace of more than 2^32 elements", "The last values are wrong.",
        "Make the result in parts.", "The parts would round differently from the whole.", pytorch_issue(197713),
        fixed=(2, 15),
    ),
    Uncovered(
        "bincount of a value of 2^31 or more", "The kernel goes out of bounds.", "Count on the CPU.",
        "Seeing it coming would add a sync to every bincount.", pytorch_issue(189685), fixed=(2, 15),
    ),
    Uncovered(
        "torch's own batch norm backward in half precision, as SyncBatchNorm uses", "Partial sums can overflow.",
        "Run the norm in float32.", "It depends on values within the kernel.", pytorch_issue(195701), fixed=(2, 15),
    ),
    Uncovered(
        "Attention with causal_lower_right and more queries than keys", "The values are wrong.",
        "Pass the mask as a tensor.", _RARE, pytorch_issue(193632), since=(2, 2), fixed=(2, 15),
    ),
    Uncovered(
        "ctc_loss with zero_infinity on cuDNN", "Infinite losses stay infinite.", "Pass int64 targets, to avoid cuDNN.",
        _NO_BOUNDARY, pytorch_issue(176911), fixed=(2, 14),
    ),
    Uncovered(
        "RNN backward on cuDNN, if the saved output has been laid out anew", "The gradient is wrong.",
        "Use no saved-tensor hook that changes strides.", _NO_BOUNDARY, pytorch_issue(198773), fixed=(2, 15),
    ),
    Uncovered(
        "layer_norm of very many rows, other than those that are rerouted", "Rows are wrong, or are not written.",
        "Split the batch.", _NO_BOUNDARY, pytorch_issue(199438), fixed=(2, 15), device=ROCM,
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
    Uncovered(
        "group_norm on channels_last input whose mean is far larger than its spread",
        "The values lose their precision.", "Make the input contiguous.",
        "Seeing it coming would take a pass over the values.", pytorch_source("cpu/group_norm_kernel.cpp"), device=CPU,
    ),
    Uncovered(
        "Attention with a NaN in the query", "The row is 0, which hides the NaN.", "Test the query for NaN.",
        "The call was not valid to begin with.", pytorch_issue(141128), since=(2, 5), device=CPU,
    ),
    Uncovered(
        "A direct call of the private flash attention op, on input whose last stride is not 1", "The values are wrong.",
        "Call scaled_dot_product_attention.", _RARE, pytorch_source("cpu/FlashAttentionKernel.cpp"), device=CPU,
    ),
    Uncovered(
        "fmax backward, probably on any device", "An operand that is NaN gets a gradient too.", "Use torch.where.",
        _RARE, pytorch_issue(193035), since=(2, 14), fixed=(2, 15), device=CPU,
    ),
    Uncovered(
        "ldexp backward with a negative integer exponent, probably on any device", "The gradient is 0.",
        "Pass the exponent as a float.", _RARE, pytorch_issue(186566), since=(2, 11), fixed=(2, 14), device=CPU,
    ),
    Uncovered(
        "Muon with nesterov=False in bfloat16, probably on any device", "It overwrites its momentum.",
        "Keep the weights in float32.", "The bug is in Python, and not in an op.", pytorch_issue(194664), since=(2, 9),
        fixed=(2, 15), device=CPU,
    ),
    Uncovered(
        "jacfwd of jacfwd of det, probably on any device", "The values are wrong.", "Use jacrev.", _RARE,
        pytorch_issue(192667), fixed=(2, 15), device=CPU,
    ),
    Uncovered(
        "matrix_exp of one small float32 matrix, probably on any device", "It can be off by 2e-5.", "Use float64.",
        "The error is small.", pytorch_issue(196592), fixed=(2, 15), device=CPU,
    ),
)
# fmt: on


def applying(release: Release, devices: Collection[str]) -> list[Uncovered]:
    return [entry for entry in UNCOVERED if entry.device in devices and entry.since <= release < entry.fixed]
