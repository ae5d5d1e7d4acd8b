"""What gives a CUDA kernel its values: the CPU kernel, corrected where the two accept different input."""

import re

import torch

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU) if hasattr(torch._C, "DispatchKeySet") else None

# An assert is about values. A complaint about a dtype or an option only shows a gap in the CPU kernel, because the
# CUDA host code has already accepted the call.
_ABOUT_DTYPES_OR_OPTIONS = re.compile(
    r"(?i)not (yet |currently )?(implemented|supported)|unsupported|(does not|doesn't|only) support"
    r"|dtype|scalar ?type|same type"
)


class FailedAssert(Exception):
    """The CUDA kernel would assert on these values."""


class NoCpuKernel(Exception):
    """The CPU cannot compute this call."""


def run(op, arguments):
    """The result of `op` for CPU arguments, named and in order. It may replace them by wider ones."""
    kernel = _CORRECTED.get(op._opname, call_cpu_kernel)
    try:
        return _with_verdict(kernel, op, arguments)
    except NoCpuKernel:
        arguments.update({name: _widened(value) for name, value in arguments.items()})
        if "half_to_float" in arguments:
            arguments["half_to_float"] = False  # the input is float32 by now
        return _with_verdict(kernel, op, arguments)


def call_cpu_kernel(op, arguments):
    keywords = {argument.name for argument in op._schema.arguments if argument.kwarg_only}
    positional = [value for name, value in arguments.items() if name not in keywords]
    return op.redispatch(_CPU, *positional, **{name: arguments[name] for name in keywords & arguments.keys()})


def _with_verdict(kernel, op, arguments):
    try:
        return kernel(op, arguments)
    except (IndexError, RuntimeError) as error:
        is_gap = isinstance(error, NotImplementedError) or _ABOUT_DTYPES_OR_OPTIONS.search(str(error))
        raise (NoCpuKernel if is_gap else FailedAssert)(str(error)) from None


def _widened(value):
    if isinstance(value, list):
        return [_widened(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.to(_widened(value.dtype))
    if isinstance(value, torch.dtype) and value.is_floating_point and value.itemsize < 4:
        return torch.float32
    return torch.complex64 if value is torch.complex32 else value


def _embedding_bag(op, arguments):
    """As in EmbeddingBag.cu, the first bag begins at 0 and the last ends with the ids, whatever the offsets say."""
    offsets, has_last = arguments["offsets"], arguments.get("include_last_offset", False)
    bags = len(offsets) - has_last
    if not bags:
        raise NoCpuKernel("there is no bag to compute")
    bounds = offsets.new_tensor([0, *offsets[1:bags].tolist(), len(arguments["indices"])])
    if (bounds.diff() < 0).any():
        raise FailedAssert("a bag ends before it begins")
    output, _, sizes, maxima = call_cpu_kernel(op, {**arguments, "offsets": bounds if has_last else bounds[:-1]})
    # The CPU's fast path leaves out the bag of each id, which CUDA's backward pass reads.
    bag_of_each_id = torch.repeat_interleave(bounds.diff())
    return output, bag_of_each_id, torch.cat([sizes, sizes.new_zeros(len(offsets) - len(sizes))]), maxima


def _assert_on_groups(a, b, offsets):
    """The asserts of prepare_grouped_gemm_data in ATen/native/cuda/GroupMMCommon.cuh."""
    a_is_row_major, b_is_row_major = a.stride(-1) == 1, b.stride(-1) == 1
    # A group must be aligned wherever it divides an operand, or the row-major output, along its contiguous dimension.
    if b.dim() == 3:
        extent, needs_alignment = a.size(0), not a_is_row_major
    elif a.dim() == 3:
        extent, needs_alignment = b.size(1), True
    else:
        extent, needs_alignment = min(a.size(1), b.size(0)), a_is_row_major or not b_is_row_major
    ends = offsets.tolist()
    groups = [end - start for start, end in zip([0, *ends], ends)]
    if any(size < 0 for size in groups) or any(end > extent for end in ends):
        raise FailedAssert("a group lies outside the tensor")
    if needs_alignment and any(size * a.element_size() % 16 for size in groups[:-1]):
        raise FailedAssert("a group does not begin at a multiple of 16 bytes")


def _grouped_mm(op, arguments):
    """Other cards and dtypes multiply one group at a time, as the CPU does."""
    a, b, offsets = arguments["self"], arguments["mat2"], arguments.get("offs")
    is_fused = a.dtype == b.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
    if is_fused and offsets is not None:
        _assert_on_groups(a, b, offsets)
    return call_cpu_kernel(op, arguments)


def _log_sigmoid_backward(op, arguments):
    """CUDA's forward pass leaves empty the buffer that the CPU's backward pass reads."""
    return call_cpu_kernel(op, {**arguments, "buffer": arguments["self"].abs().neg().exp()})


def _multilabel_margin_loss(op, arguments):
    """CUDA stops reading a row at its first -1, whereas the CPU checks the rest too."""
    target = arguments["target"]
    return call_cpu_kernel(op, {**arguments, "target": target.masked_fill((target == -1).cumsum(-1) > 0, -1)})


_CORRECTED = {
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
    "_grouped_mm": _grouped_mm,
    "log_sigmoid_backward": _log_sigmoid_backward,
    "multilabel_margin_loss_forward": _multilabel_margin_loss,
    "multilabel_margin_loss_backward": _multilabel_margin_loss,
}
