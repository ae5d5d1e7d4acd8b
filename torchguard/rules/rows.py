"""Ops that work along rows: norms, softmax, scans and recurrences."""

from __future__ import annotations

import math
from typing import Any, Callable, ClassVar, Sequence

import torch
from torch import Tensor

from ..reroute import layout
from ..reroute.rule import reroutes
from ..reroute.sizes import ELEMENTS, AlongOneDim, Factor, Of, Sizes, UpperBounds, numbers, product, sizes
from ..reroute.split import Axis, plan
from ..runtime.tensors import needs_grad


class _Norm(Sizes):
    upper_bounds: ClassVar[UpperBounds] = {"elements": [ELEMENTS], "rows": [product(sizes("input", stop=-1))]}

    def __init__(self, input: Tensor, normalized_shape: Sequence[int], *_: Any) -> None:
        self.input, self.row_shape, self.elements = input, normalized_shape, input.numel()

    elements = 0

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @property
    def rows(self) -> int:
        return self.elements // (self.width or 1)

    @property
    def parameters(self) -> list[Tensor | None]:
        """The weight and the bias."""
        return [value if isinstance(value, Tensor) else None for value in (*self.args, None, None)[2:4]]

    @property
    def has_odd_parameters(self) -> bool:
        """torch sizes its partial sums by the last dimension of the weight's gradient."""
        trains_weight, trains_bias = (needs_grad(parameter) for parameter in self.parameters)
        return len(self.row_shape) > 1 if trains_weight else trains_bias

    @property
    def is_narrow(self) -> bool:
        """Too narrow to occupy half of the card, so that torch sums the parameters' gradients in two steps."""
        return self.width // 32 < torch.cuda.get_device_properties(self.input.device).multi_processor_count // 2

    def is_valid(self) -> bool:
        shapes = [
            self.input.shape[-len(self.row_shape) :],
            *(parameter.shape for parameter in self.parameters if parameter is not None),
        ]
        return all(list(shape) == list(self.row_shape) for shape in shapes)

    def axes(self) -> Sequence[Axis]:
        return [Axis(size, [dim], dim) for dim, size in enumerate(self.input.shape[: -len(self.row_shape)])]

    def rearranged(self, op: Callable[..., Any]) -> Any:
        rest = [value.flatten() if isinstance(value, Tensor) else value for value in self.args[2:]]
        if needs_grad(self.parameters[1]):
            weight, bias = rest[:2]
            weight = torch.ones_like(bias) if weight is None else weight
            # The same values, but now whoever asks for the bias's gradient asks for the weight's too.
            rest[0] = torch.where(torch.ones_like(bias, dtype=torch.bool), weight, bias)
        return op(self.input.flatten(-len(self.row_shape)), [self.width], *rest).view(self.input.shape)


@reroutes("layer_norm", "layer_norm", escapes_in_graphs=True)
class layer_norm(_Norm):
    """`layer_norm`, `rms_norm`: split by rows, or with the normalized dimensions flattened."""

    form = "layer_norm"


@reroutes("layer_norm", "rms_norm", escapes_in_graphs=True)
class rms_norm(_Norm):
    form = "rms_norm"


@reroutes("batch_norm", "native_batch_norm_backward batch_norm_backward", inner=True)
class batch_norm(Sizes):
    """`batch_norm` and `instance_norm`, backward: on a gradient in the input's layout."""

    is_backward_kernel = True
    upper_bounds: ClassVar[UpperBounds] = {"mixes_layouts": [product(Factor(Of.HAS_A_SIZE_OF_1, "input"))]}

    def __init__(self, gradient: Tensor, input: Tensor, *_: Any) -> None:
        self.gradient, self.input = gradient, input

    def facts(self) -> list[tuple[str, str]]:
        return [
            ("strides", f"{list(self.gradient.stride())} for the gradient, {list(self.input.stride())} for the input")
        ]

    @property
    def mixes_layouts(self) -> bool:
        """torch compares the two by the order of their strides, which a size of 1 upsets, and then reads both alike."""
        if 1 not in self.input.shape or self.input.dim() not in (4, 5) or self.gradient.shape != self.input.shape:
            return False
        pair = self.input, self.gradient
        ones, others = (_dense_layouts_of(tensor) for tensor in pair)
        return (
            bool(ones and others) and not ones & others and len(set(map(layout.is_taken_for_channels_last, pair))) == 1
        )

    def rearranged(self, op: Callable[..., Any]) -> Any:
        return op(torch.empty_like(self.input, dtype=self.gradient.dtype).copy_(self.gradient), *self.args[1:])


def _dense_layouts_of(tensor: Tensor) -> set[torch.memory_format]:
    last = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    return {each for each in (torch.contiguous_format, last) if tensor.is_contiguous(memory_format=each)}


@reroutes("softmax", "_softmax _log_softmax", escapes_in_graphs=True)
class softmax(AlongOneDim):
    """`softmax`, `log_softmax`: split along the other dimensions, or with one column of padding."""

    upper_bounds: ClassVar[UpperBounds] = {
        **AlongOneDim.upper_bounds,
        "odd_float64_width": [product(sizes("input"), Factor(Of.IS_FLOAT64, "input"))],
    }

    @property
    def odd_float64_width(self) -> int:
        """0 unless the rows are the innermost, and every second one starts between two vector loads."""
        if self.input.dtype != torch.float64 or not self.is_valid():
            return 0
        width, *inner = self.input.shape[self.dim :]
        return width if width % 2 and width < 1024 and math.prod(inner) == 1 and self.elements > width else 0

    def rearranged(self, op: Callable[..., Any]) -> Any:
        column = torch.full_like(self.input.narrow(self.dim, 0, 1), -math.inf)
        rows = self.input.view_as(self.input)
        if rows.requires_grad:
            rows.register_hook(layout.contiguous)  # `cat` hands back a view, with the padded rows' strides
        padded = op(torch.cat([rows, column], self.dim), *self.args[1:])
        return padded.narrow(self.dim, 0, self.input.size(self.dim)).clone(memory_format=torch.contiguous_format)


@reroutes("cumsum", "cumsum", escapes_in_graphs=True)
class cumsum(AlongOneDim):
    """`cumsum`, `cumprod`, `logcumsumexp`: likewise."""

    form = "cumsum"


@reroutes("cumsum", "cumprod logcumsumexp")
class other_scans(AlongOneDim):
    pass


@reroutes("cummax", "cummax cummax.out cummin cummin.out")
class cummax(AlongOneDim):
    """`cummax`, `cummin`: likewise."""


@reroutes("arange", "arange.start_out", inner=True)
class arange(Sizes):
    """`arange`: filled a stretch at a time."""

    writes_out_itself = True
    upper_bounds: ClassVar[UpperBounds] = {
        "elements": [product(numbers("start"), numbers("end"), Factor(Of.INVERSE, "step"))]
    }

    def __init__(self, start: Any, end: Any, step: Any = 1, *, out: Tensor) -> None:
        self.input, self.start, self.end, self.step = out, start, end, step

    @property
    def elements(self) -> int:
        is_real = complex not in (type(self.start), type(self.end), type(self.step))
        count = -((self.start - self.end) // self.step) if is_real and self.step else 0
        return int(count) if abs(count) < 2**63 else 0

    def split(self, op: Any, fits: Any) -> Any:
        start, step, out = self.start, self.step, self.input
        count = len(torch.arange(start, self.end, step, dtype=out.dtype, device="meta"))
        flat = out.resize_(count) if out.numel() != count else out.view(-1)
        (most,) = plan([count], lambda piece: fits(0, piece[0]))
        for at in range(0, count, most):
            stretch = flat[at : at + most]
            # Ending half a step early keeps rounding from changing a stretch's length.
            end = start + (at + len(stretch) - (0.5 if isinstance(step + start, float) else 0)) * step
            op(start + at * step, end, step, out=stretch)
        return out


@reroutes("rnn", "lstm.input gru.input rnn_tanh.input rnn_relu.input lstm.data gru.data rnn_tanh.data rnn_relu.data")
class rnn(Sizes):
    """`LSTM`, `GRU`, `RNN`: without cuDNN."""

    def __init__(self, input: Tensor, hx: Any, *rest: Any) -> None:
        self.input = input
        if isinstance(hx, Tensor) and not hx.is_floating_point():  # the batch sizes of a packed sequence
            self.steps = hx.numel()
        else:
            self.steps = input.size(1 if rest[-1] else 0) if input.dim() == 3 else 0

    @property
    def uses_cudnn(self) -> bool:
        return bool(torch.backends.cudnn.is_acceptable(self.input))
