"""A rerouted call's results and gradients have the strides that torch's own CUDA code gives the whole call's."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import torchguard
from torchguard.runtime.tensors import tensors_in

from ..support import RELEASE, since
from .test_fallbacks import ROWS

pytestmark = [pytest.mark.cuda, since(2, 4), pytest.mark.filterwarnings("ignore")]


def attention(backend):
    def attend(x, parameter):
        from torch.nn.attention import SDPBackend, sdpa_kernel

        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(x.half(), parameter(*x.shape).half(), parameter(*x.shape).half())

    return attend


def solve(x, parameter):
    return torch.linalg.solve_triangular(parameter(len(x), x.size(1), x.size(1)), x, upper=True)


# fmt: off
CALLS = {
    **{name: row for name, row in ROWS.items() if name != "embedding_bag"},  # which needs values
    "cross_entropy": ("softmax", "", 20, 3, lambda x, p: F.cross_entropy(x, torch.zeros(x[:, 0].shape).long().cuda())),
    "flash attention": ("attention", "flash: batch or heads", 2, 4, attention("FLASH_ATTENTION")),
    "efficient attention": ("attention", "flash: batch or heads", 2, 4, attention("EFFICIENT_ATTENTION")),
    "cdist": ("cdist", "cdist: 2^31", 20, 3, lambda x, p: torch.cdist(x, p(*x.shape), p=1)),
    "fractional pooling": ("fractional_max_pool", "", 2, 4, lambda x, p: F.fractional_max_pool2d(x, 2, (2, 2))),
    "grid_sample": ("grid_sample", "", 2, 4, lambda x, p: F.grid_sample(x, p(len(x), 3, 3, 2), align_corners=True)),
    "solve_triangular": ("solve_triangular", "and two or more", 2, 3, solve),
    "a far image": ("reflection_pad", "2-D reflection padding: a view", 30, 4,
                    lambda x, p: F.pad(x[..., :3], (1, 1, 1, 1), "reflect")),
    "adaptive, on the CPU": ("adaptive_pool", "input length", 8, 4, lambda x, p: F.adaptive_avg_pool2d(x, 3)),
}
# fmt: on


def inputs_in_every_order(rank, keeps_last):
    shape = [3, 12, 4, 8, 5][:rank]
    for order in itertools.islice(itertools.permutations(range(rank)), 0, None, 1 if rank < 5 else 11):
        if order[-1] == rank - 1 or not keeps_last:
            stored = torch.empty([shape[dim] for dim in order], device="cuda")
            yield stored.permute([order.index(dim) for dim in range(rank)])


def all_strides(call, x):
    leaves = [x.detach().requires_grad_()]

    def parameter(*shape):
        leaves.append(torch.ones(shape, device="cuda", requires_grad=True))
        return leaves[-1]

    results = list(tensors_in(call(leaves[0], parameter)))
    gradients = torch.autograd.grad(results[0], leaves, torch.empty_like(results[0]))
    with torch.no_grad():
        without_gradients = list(tensors_in(call(x, parameter)))
    tensors = [*results, *gradients, *without_gradients]
    return [[stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1] for tensor in tensors]


@pytest.mark.parametrize("name", CALLS)
def test_whatever_the_layout_of_the_input(name, shrink):
    if name == "rms_norm" and RELEASE < (2, 9):
        pytest.skip("it has no kernel of its own, and so no limit")
    *row, rank, call = CALLS[name]
    inputs = list(inputs_in_every_order(rank, keeps_last="attention" in name))
    expected = [all_strides(call, x) for x in inputs]
    shrink(*row)
    with torchguard.guard() as report:
        assert [all_strides(call, x) for x in inputs] == expected
    assert report.fallbacks


@pytest.mark.parametrize("shape, window", [((2, 8, 2, 2), 4), ((2, 1, 9, 9), 3)])
def test_channels_last_with_one_pixel_or_one_channel(shape, window, shrink):
    x = torch.empty(shape, device="cuda", memory_format=torch.channels_last, requires_grad=True)
    expected = F.avg_pool2d(x, window, 1, 1).stride()
    shrink("avg_pool", "any padding", 1)
    with torchguard.guard() as report:
        assert F.avg_pool2d(x, window, 1, 1).stride() == expected
    assert report.fallbacks
