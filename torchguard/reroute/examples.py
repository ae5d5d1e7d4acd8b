"""Runs a row's example, and compares it with a small reference on the CPU."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..state import policy
from .known_bugs import Example

_ROWS_IN_A_REFERENCE = 4


class _Names:
    """What an example's code may use beside `torch`, `F`, `x` and `n`. The values do not depend on the device."""

    def __init__(self, x: Tensor, dtype: torch.dtype) -> None:
        self._like, self._dtype = x.new_empty(0), dtype

    def W(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(self._dtype).to(self._like)

    def P(self, *shape: int) -> Tensor:
        return self.W(*shape).requires_grad_(torch.is_grad_enabled())

    def eye(self, order: int) -> Tensor:
        return torch.eye(order).to(self._like)

    def spd(self, x: Tensor) -> Tensor:
        return x @ x.transpose(-1, -2) + self.eye(x.size(-1))

    def last(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last)

    def labels(self, x: Tensor) -> Tensor:
        return torch.zeros(len(x), *x.shape[2:], dtype=torch.long).to(x.device)

    def zero(self, loss: Tensor) -> Tensor:
        """0, with the gradient of the loss however large the batch is."""
        loss = loss.float().nan_to_num()
        return (loss - loss.detach()).to(self._like.dtype)

    def grid(self, x: Tensor) -> Tensor:
        return self.W(1, 2, 2, 2).repeat(len(x), 1, 1, 1)

    def each_row(self, x: Tensor) -> Tensor:
        return torch.arange(len(x), dtype=torch.int32)[:, None].to(x.device)

    def window(self, queries: int, keys: int) -> Tensor:
        """A mask that lets each query see the 64 keys up to its own."""
        key, query = (torch.arange(size, device=self._like.device) for size in (keys, queries))
        return (key <= query[:, None]).logical_and_(key > query[:, None] - 64)

    def gru(self, x: Tensor) -> Tensor:
        layer = torch.nn.GRU(x.size(-1), 4, batch_first=True).to(x)
        with torch.no_grad():
            for parameter in layer.parameters():
                parameter.copy_(self.W(*parameter.shape) - 0.5)
        return layer(x)[0]  # type: ignore[no-any-return]

    def update(self, optimizer: str, x: Tensor, is_fused: bool) -> Tensor:
        """What one step adds to a weight in the layout of `x`, whose gradient is contiguous."""
        weight = torch.zeros_like(x, requires_grad=True)
        weight.grad = x.detach().contiguous()
        getattr(torch.optim, optimizer)([weight], lr=0.5, fused=is_fused).step()
        return weight.detach()

    def attend(self, x: Tensor, kernel: str, keys: Tensor | None = None, **options: Any) -> Tensor:
        with contextlib.ExitStack() as undo:
            for name in ("flash", "mem_efficient", "cudnn", "math") if x.is_cuda else ():
                if switch := getattr(torch.backends.cuda, f"enable_{name}_sdp", None):
                    undo.callback(switch, getattr(torch.backends.cuda, f"{name}_sdp_enabled")())
                    switch(name.endswith(kernel))
            keys = x if keys is None else keys
            return F.scaled_dot_product_attention(x, keys, keys, **options)

    def dropout_mismatch(self, x: Tensor) -> Tensor:
        """0 if the backward pass drops the weights that the forward pass did, and otherwise about as large as `x`."""
        if not (x.is_cuda and x.requires_grad):
            return torch.zeros_like(x)
        values = x.detach().requires_grad_()
        result = self.attend(torch.zeros_like(x), "efficient", values, dropout_p=0.5)
        # With queries of 0 the result is linear in the values, so these two are equal for each sample.
        (gradient,) = torch.autograd.grad(result, values, result.detach())
        forward, backward = result.detach().square().sum((1, 2, 3)), (gradient * values.detach()).sum((1, 2, 3))
        return (1 - backward / forward).view(-1, 1, 1, 1)


def make_input(example: Example, n: int, device: str, backward: bool) -> Tensor:
    x = torch.empty(eval(example.shape, {"n": n}), dtype=getattr(torch, example.dtype), device=device)
    return x.requires_grad_(backward)


def evaluate(code: str, x: Tensor, n: int, dtype: str) -> Tensor:
    names = _Names(x, getattr(torch, dtype))
    public = {name: getattr(names, name) for name in dir(names) if not name.startswith("_")}
    with torch.set_grad_enabled(x.requires_grad):
        return eval(code, {"torch": torch, "F": F, "x": x, "n": n, **public})  # type: ignore[no-any-return]


def relative_error(example: Example, n: int, backward: bool, device: str) -> float:
    """The worst of the result and the gradient, over the first, the middle and the last two rows."""
    x = make_input(example, n, device, backward)
    with torch.no_grad():
        for part in x.view(-1).split(1 << 28):
            part.normal_()
    result = evaluate(example.code, x, n, example.dtype)
    sampled = example.reference is None and len(x) > _ROWS_IN_A_REFERENCE
    rows = [0, len(x) // 2, len(x) - 2, len(x) - 1] if sampled else None

    def pick(tensor: Tensor) -> Tensor:
        picked = torch.stack([tensor.detach()[row] for row in rows]) if rows else tensor.detach()
        return picked.cpu().to(torch.float64 if x.element_size() > 2 else torch.float32)

    few = pick(x).requires_grad_(backward)
    with policy.own_work():
        expected = evaluate(example.reference or example.code, few, n, example.dtype)
    pairs = [(pick(result), expected.detach())]
    if backward:
        shape = expected.shape[1:] if rows else expected.shape
        weights = None if example.is_reduced else torch.randn(shape).to(result.dtype)
        result.backward(_upstream(result, weights))
        expected.backward(_upstream(expected, weights))
        assert x.grad is not None and few.grad is not None
        pairs.append((pick(x.grad), few.grad))
    return max(_distance(actual, wanted, by_rows=bool(rows)) for actual, wanted in pairs)


def _upstream(result: Tensor, weights: Tensor | None) -> Tensor:
    """For a reduced loss, a single 1, so that what reaches the loss does not depend on the batch."""
    if weights is not None:
        return weights.to(result).expand_as(result)
    upstream = torch.zeros_like(result)
    upstream.view(-1)[0] = 1
    return upstream


def _distance(actual: Tensor, expected: Tensor, by_rows: bool) -> float:
    pairs = zip(actual, expected) if by_rows else [(actual, expected)]
    errors = [float((a - b).norm() / b.to(a.dtype).norm().clamp(min=1e-30)) for a, b in pairs]
    return max(error if error == error else float("inf") for error in errors)
