"""What has to hold for the fallback of every row: any gradients may be asked for, and pieces are safe to run."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import torchguard
from torchguard.reroute import layout, table
from torchguard.reroute.known_bugs import Fallback
from torchguard.reroute.rule import rows_for_this_torch
from torchguard.runtime.tensors import tensors_in

from ..support import ON_STAND_IN, RELEASE, assert_close, raises_plainly, settle, since
from .test_fallbacks import ROWS
from .test_strides import CALLS, inputs_in_every_order

pytestmark = [pytest.mark.cuda, since(2, 4), pytest.mark.filterwarnings("ignore")]


def pivots(x):
    return torch.tensor([2, 2, 5, 4, 5], dtype=torch.int32).repeat(len(x), 1).to(x.device)


# fmt: off
WITH_VALUES = {
    **ROWS,
    **{name: CALLS[name] for name in ("cdist", "grid_sample", "solve_triangular", "a far image")},
    "layer_norm with a bias": ("layer_norm", "layer_norm: more than 2^32", 20, 3,
                               lambda x, p: F.layer_norm(x, x.shape[-1:], p(x.size(-1)), p(x.size(-1)))),
    "flattened with a bias": ("layer_norm", "layer_norm backward", 2, 4,
                              lambda x, p: F.layer_norm(x, x.shape[-2:], p(*x.shape[-2:]), p(*x.shape[-2:]))),
    "attention": ("attention", "flash: batch or heads", 2, 4,
                  lambda x, p: F.scaled_dot_product_attention(x, p(*x.shape), p(*x.shape), p(x.size(2), x.size(2)))),
    "a far image, replicated": ("replication_pad", "2-D replication padding: a view", 30, 4,
                                lambda x, p: F.pad(x[..., :3], (1, 1, 1, 1), "replicate")),
    "shared keys": ("attention", "expanded over the heads", 0, 4,
                    lambda x, p: F.scaled_dot_product_attention(x, *[p(3, 1, 5, 6).expand_as(x)] * 2, p(5, 5))),
    "another attention kernel": ("attention", "and one query", 0, 4,
                                 lambda x, p: F.scaled_dot_product_attention(x, p(*x.shape), p(*x.shape))),
    "a trained query": ("attention", "only the mask", 0, 4,
                        lambda x, p: F.scaled_dot_product_attention(x.detach(), x, x, p(5, 5))),
    "padded softmax": ("softmax", "most odd widths", 3, 3, lambda x, p: x.softmax(-1)),
    "padded log_softmax": ("softmax", "most odd widths", 3, 3, lambda x, p: x[..., None].log_softmax(2)),
    "cumprod": ("cumsum", "along an inner", 20, 3, lambda x, p: x.cumprod(1)),
    "logcumsumexp": ("cumsum", "in several rows", 20, 3, lambda x, p: x.logcumsumexp(-1)),
    "cummin": ("cummax", "along an inner", 20, 3, lambda x, p: x.cummin(1)),
    "conv3d": ("conv3d", "", 20, 5, lambda x, p: F.conv3d(x, p(2, 12, 1, 3, 3), p(2), padding="same")),
    "conv3d of one video": ("conv3d", "", 20, 4, lambda x, p: F.conv3d(x, p(2, 3, 1, 3, 3))),
    "lu_solve": ("solve", "65,536", 2, 3,
                 lambda x, p: torch.linalg.lu_solve(x[:, :5] + 9 * p(5).diag(), pivots(x), p(2, 1, 5, 2))),
    "pdist": ("pdist", "pdist: 2^31", 3, 2, lambda x, p: torch.pdist(x.t())),
    "inverse": ("inverse", "", 2, 3, lambda x, p: torch.inverse(x @ x.mT + p(12, 12).diag().diag())),
    "solve": ("solve", "65,536", 2, 3, lambda x, p: torch.linalg.solve(x @ x.mT + p(12).diag(), p(len(x), 12, 2))),
    "eigh": ("eigh", "", 2, 3, lambda x, p: torch.linalg.eigh(x.mT @ x)[0]),
    "spatial loss": ("large_cross_entropy", "reduced", 100, 4,
                     lambda x, p: F.cross_entropy(x, torch.ones_like(x[:, 0]).long())),
    "fractional pooling": ("fractional_max_pool", "", 2, 4,
                           lambda x, p: F.fractional_max_pool2d(x, 2, (2, 2), _random_samples=x.new_zeros(3, 12, 2))),
    "rnn": ("rnn", "", 2, 3, lambda x, p: torch.rnn_tanh(x, p(1, 12, 2), [p(2, 5), p(2, 2)], False, 1, 0.0, True,
                                                         False, False)),
}
# fmt: on


def test_every_rule_and_fallback_has_a_call_here():
    def row_of(rule, words, *_):
        return next(row for row in table.KNOWN_BUGS if row.rule == rule and words in f"{row.call}: {row.condition}")

    tested = {(row.rule, row.fallback) for row in itertools.starmap(row_of, WITH_VALUES.values())}
    elsewhere = {("solve", Fallback.CPU), ("interpolate", Fallback.CPU)}  # for old torch, and after a real error
    elsewhere |= {(row.rule, row.fallback) for row in table.ON_THE_CPU}
    assert tested == {(row.rule, row.fallback) for row in table.KNOWN_BUGS} - elsewhere


def gradients(call, x, device, is_trained):
    """`is_trained` says it for x, and then for each parameter. Also returns how many of those the call has."""
    leaves, flags = [], itertools.chain(is_trained, itertools.repeat(False))

    def leaf(values):
        leaves.append(values.to(device).requires_grad_(next(flags)))
        return leaves[-1]

    def parameter(*shape):
        return leaf(torch.linspace(0.5, 1.5, math.prod(shape), dtype=x.dtype).view(shape))

    result = next(tensors_in(call(leaf(x.clone()), parameter)))
    trained = [tensor for tensor in leaves if tensor.requires_grad]
    weights = torch.linspace(-1, 2, result.numel(), dtype=x.dtype).view(result.shape).to(device)
    return [result, *(torch.autograd.grad(result, trained, weights) if trained else ())], len(leaves)


@pytest.mark.parametrize("name", WITH_VALUES)
def test_with_each_subset_of_its_arguments_needing_a_gradient(name, shrink, gpu_values):
    if ON_STAND_IN and name == "rms_norm":
        pytest.skip("its fused kernel has no CPU kernel to give it values")
    rule, words, at, rank, call = WITH_VALUES[name]
    x = torch.randn([3, 12, 5, 6, 4][:rank], dtype=torch.float64)
    _, count = gradients(call, x, "cpu", ())
    shrink(rule, words, at, when=None)
    for is_trained in itertools.product([False, True], repeat=count):
        expected, _ = gradients(call, x, "cpu", is_trained)
        with torchguard.guard() as report:
            actual, _ = gradients(call, x, "cuda", is_trained)
        assert report.fallbacks or not any(is_trained)
        for mine, torchs in zip(actual, expected):
            assert_close(mine, torchs, 1e-7)


HAS_THE_NORM_FAULT = any(row.fallback is Fallback.FLATTEN for row in rows_for_this_torch())


@pytest.mark.skipif(not HAS_THE_NORM_FAULT, reason="this torch does not have the fault")
@pytest.mark.parametrize("shape", [(48,), (4, 12)])
@pytest.mark.parametrize("weight, bias", list(itertools.product(["absent", "frozen", "trained"], repeat=2)))
def test_layer_norm_is_rerouted_exactly_where_torch_fails(shape, weight, bias):
    def step(only_the_bias=False):
        x = torch.empty(65537, *shape, device="cuda", requires_grad=True)
        parameters = [
            None if state == "absent" else torch.ones(shape, device="cuda", requires_grad=state == "trained")
            for state in (weight, bias)
        ]
        result = F.layer_norm(x, shape, *parameters)
        result.backward(torch.empty_like(result), inputs=parameters[1:] if only_the_bias else None)
        settle()

    with torchguard.guard() as report:
        step()
    if not report.fallbacks:
        return
    with raises_plainly():
        step()
    with torchguard.guard():
        step(only_the_bias=bias == "trained")


SPLITS = [
    name
    for name, (rule, words, *_) in CALLS.items()
    for row in [next(row for row in table.KNOWN_BUGS if row.rule == rule and words in f"{row.call}: {row.condition}")]
    if row.fallback is Fallback.SPLIT and row.measure == "elements" and rule != "arange"
]


@pytest.mark.parametrize("name", SPLITS)
def test_no_piece_reaches_past_the_limit(name, shrink, monkeypatch):
    from torchguard.reroute.fallback_call import FallbackCall

    reaches, set_up = [], FallbackCall.__init__

    def spying(self, *arguments):
        set_up(self, *arguments)
        op = self.op
        self.op = lambda *piece: reaches.extend(map(layout.reach, tensors_in(piece))) or op(*piece)

    if name == "rms_norm" and RELEASE < (2, 9):
        pytest.skip("it has no kernel of its own, and so no limit")
    *row, at, rank, call = CALLS[name]
    shrink(*row, at)
    monkeypatch.setattr(FallbackCall, "__init__", spying)
    for x in inputs_in_every_order(rank, keeps_last=False):
        assert layout.reach(x) >= at
        with torchguard.guard():
            call(x.requires_grad_(), lambda *shape: torch.ones(shape, device="cuda"))
    assert reaches and max(reaches) < at


@pytest.mark.skipif(not ON_STAND_IN, reason="it needs much memory")
def test_the_channels_of_one_huge_channels_last_image_are_copied():
    image = torch.empty(1, 64, 6400, 6400, device="cuda", dtype=torch.bfloat16, memory_format=torch.channels_last)
    on_the_host = [torch.profiler.ProfilerActivity.CPU]
    with torchguard.guard() as report, torch.profiler.profile(activities=on_the_host) as profile:
        pooled = F.adaptive_avg_pool2d(image, 32)
    assert report.fallbacks and pooled.is_contiguous(memory_format=torch.channels_last)
    names = [event.name for event in profile.events()]
    assert names.count("aten::clone") == 3  # one for each piece


def test_pieces_and_their_gradients_are_never_joined_by_cats_fast_kernel(shrink):
    def ranks_joined(call):
        x = torch.empty(3, 12, 4, 4, device="cuda", memory_format=torch.channels_last, requires_grad=True)
        with Joins() as joins:
            result = call(x)
            result.backward(torch.empty_like(result))
        return joins.ranks

    class Joins(torch.utils._python_dispatch.TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.ranks = set()

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.cat.default:
                self.ranks.add(args[0][0].dim())
            return op(*args, **kwargs or {})

    assert ranks_joined(lambda x: torch.cat(x.split(1))) == {4}
    shrink("adaptive_pool", "channels_last input of", 100)
    with torchguard.guard():
        assert ranks_joined(lambda x: F.adaptive_avg_pool2d(x, 2)) == {6}
