"""Each row's own fallback, with its limit shrunk, on seeded random shapes: values, gradients, dtype and layout."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F

import torchguard
from torchguard.runtime import internals
from torchguard.runtime.tensors import tensors_in

from ..support import ON_STAND_IN, assert_close, fallback_warnings, since

pytestmark = [
    pytest.mark.cuda,
    since(2, 4),
    pytest.mark.usefixtures("gpu_values"),
    pytest.mark.filterwarnings("ignore"),
]


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def norm(function, dims):
    return lambda x, p: function(x, x.shape[-dims:], p(*x.shape[-dims:]))


# (rule, words of the row's condition or call, the shrunk limit, the rank of x, the call)
# fmt: off
ROWS = {
    "avg_pool2d": ("avg_pool", "any padding", 1, 4, lambda x, p: F.avg_pool2d(last(x), 3, 2, 1)),
    "avg_pool3d": ("avg_pool", "overlapping", 700, 5, lambda x, p: F.avg_pool3d(x, 3, 1)),
    "adaptive, long": ("adaptive_pool", "input length", 8, 3, lambda x, p: F.adaptive_avg_pool1d(x, 3)),
    "adaptive, transposed": ("adaptive_pool", "6,000", 8, 3, lambda x, p: F.adaptive_avg_pool1d(x.mT, 2)),
    "adaptive avg": ("adaptive_pool", "channels_last input of", 100, 4, lambda x, p: F.adaptive_avg_pool2d(last(x), 3)),
    "adaptive max": ("adaptive_pool", "adaptive_max", 100, 4, lambda x, p: F.adaptive_max_pool2d(x, 3, True)),
    "bilinear": ("interpolate", "interpolate backward", 400, 4,
                 lambda x, p: F.interpolate(last(x), scale_factor=1.7, mode="bilinear")),
    "nearest": ("interpolate", "1-D nearest", 30, 3, lambda x, p: F.interpolate(x, scale_factor=2)),
    "reflect": ("reflection_pad", "2-D reflection padding: 2^31", 200, 4,
                lambda x, p: F.pad(x, (1, 2, 2, 1), "reflect")),
    "a far view": ("reflection_pad", "1-D reflection padding: a view", 30, 3,
                   lambda x, p: F.pad(x[..., :3], (1, 1), "reflect")),
    "replicate": ("replication_pad", "3-D replication padding backward: 2^31", 1500, 5,
                  lambda x, p: F.pad(x, (1,) * 6, "replicate")),
    "layer_norm": ("layer_norm", "layer_norm: more than 2^32", 20, 3, norm(F.layer_norm, 1)),
    "rms_norm": ("layer_norm", "rms_norm: more than 2^32", 100, 4, norm(getattr(F, "rms_norm", None), 2)),
    "layer_norm, flattened": ("layer_norm", "layer_norm backward", 2, 4, norm(F.layer_norm, 2)),
    "a bias alone": ("layer_norm", "layer_norm backward", 2, 3,
                     lambda x, p: F.layer_norm(x, x.shape[-1:], None, p(x.size(-1)))),
    "softmax": ("softmax", "", 20, 4, lambda x, p: x.softmax(1)),
    "cross_entropy": ("softmax", "", 20, 3, lambda x, p: F.cross_entropy(x, x.detach().argmax(1))),
    "cumsum": ("cumsum", "", 20, 3, lambda x, p: x.cumsum(1)),
    "cummax": ("cummax", "", 20, 3, lambda x, p: x.cummax(-1)),
    "arange": ("arange", "", 4, 3, lambda x, p: x.flatten()[:11] * torch.arange(40, 7, -3, device=x.device)),
    "arange of floats": ("arange", "", 4, 3,
                         lambda x, p: x.flatten()[:10] * torch.arange(0, 1, 0.1, out=x.new_empty(0))),
    "embedding_bag": ("large_embedding_bag", "", 4, 2,
                      lambda x, p: F.embedding_bag(torch.tensor([[0, 1]]).int().to(x.device), x, mode="max")),
    "triangular_solve": ("solve_triangular", "triangular_solve:", 4, 3,
                         lambda x, p: torch.triangular_solve(x.repeat(2, 1, 1), p(x.size(1), x.size(1)) + 3)),
    "a long mask": ("attention", "a mask", 12, 4,
                    lambda x, p: F.scaled_dot_product_attention(x, x, x, p(x.size(2), x.size(2)))),
}
# fmt: on


def outcome(call, x, device):
    leaves = [x.detach().to(device).requires_grad_()]

    def parameter(*shape):
        leaves.append(
            torch.linspace(0.5, 1.5, torch.Size(shape).numel(), dtype=x.dtype).view(shape).to(device).requires_grad_()
        )
        return leaves[-1]

    results = list(tensors_in(call(leaves[0], parameter)))
    weights = torch.linspace(-1, 2, results[0].numel(), dtype=results[0].dtype).view(results[0].shape).to(device)
    return results, torch.autograd.grad(results[0], leaves, weights)


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("seed", range(3))
def test_the_fallback_matches_the_cpu_and_keeps_the_layout(name, seed, shrink):
    if ON_STAND_IN and name == "rms_norm":
        pytest.skip("its fused kernel has no CPU kernel to give it values")
    *row, rank, call = ROWS[name]
    draw = random.Random(seed)
    batch = 1 if seed == 0 and rank > 2 else draw.randint(2, 4)  # one long video has to be split along its channels
    x = torch.randn(batch, draw.randint(12, 14), *(draw.randint(4, 6) for _ in range(rank - 2)), dtype=torch.float64)
    expected, whole = outcome(call, x, "cpu"), call(x.cuda(), lambda *shape: x.new_ones(shape).cuda())
    shrink(*row)
    with torchguard.guard() as report:
        results, gradients = outcome(call, x, "cuda")
    assert report.fallbacks == {row[0]: 1}
    for actual, wanted in zip([*results, *gradients], [*expected[0], *expected[1]]):
        assert_close(actual, wanted, 1e-9)
    like = next(tensors_in(whole))
    assert [stride for stride, size in zip(results[0].stride(), like.shape) if size > 1] == [
        stride for stride, size in zip(like.stride(), like.shape) if size > 1
    ]


@pytest.mark.parametrize("name", ["avg_pool2d", "adaptive, long", "layer_norm", "softmax", "bilinear"])
def test_autocast_gives_the_dtype_of_the_whole_call(name, shrink):
    *row, rank, call = ROWS[name]
    x = torch.randn(3, 12, *[5] * (rank - 2)).half().cuda().requires_grad_()
    shrink(*row)
    with torch.autocast("cuda"):
        whole = call(x, lambda *shape: torch.ones(shape).cuda())
        with torchguard.guard() as report:
            assert_close(call(x, lambda *shape: torch.ones(shape).cuda()), whole, 1e-2)
    assert report.fallbacks


def test_with_no_axis_left_it_uses_the_cpu_or_refuses(shrink):
    x = torch.randn(1, 1, 9, 8).cuda()
    shrink("reflection_pad", "2-D reflection padding: 2^31", 20)
    with fallback_warnings() as warned, torchguard.guard():
        assert_close(F.pad(x, (1,) * 4, "reflect"), F.pad(x.cpu(), (1,) * 4, "reflect"))
    assert "running on the CPU" in str(warned[0].message)
    torchguard.uninstall()
    shrink("attention", "backward, cuDNN: 2^31", 20)
    with torchguard.guard() as report, pytest.raises(torchguard.UnsafeCallError, match="it has no fallback"):
        F.scaled_dot_product_attention(x.requires_grad_(), x, x, is_causal=True)
    assert report.errors == {"attention": 1}


def test_a_clean_error_brings_the_fallback_and_an_earlier_kernels_error_does_not(stand_in):
    def shrunk(x):
        return F.interpolate(x, (8, 8), mode="bicubic", antialias=True)

    x = torch.rand(1, 1, 1600, 1600)
    on_gpu, report = x.cuda(), torchguard.enable()
    assert_close(shrunk(on_gpu), shrunk(x))
    assert report.fallbacks == {"interpolate": 1}
    with pytest.raises(RuntimeError, match="invalid"):
        stand_in.launch_bad_kernel()
        shrunk(on_gpu[..., :80, :80])
    assert report.fallbacks == {"interpolate": 1}


def test_a_recurrence_runs_without_cudnn_and_leaves_it_on(shrink, monkeypatch):
    layer, x, seen = torch.nn.RNN(2, 3, batch_first=True).double(), torch.randn(2, 7, 2).double(), []
    expected, layer, was_enabled = layer(x), layer.cuda(), torch.backends.cudnn.enabled
    shrink("rnn", "", 7, when=None)
    switch = internals.cuda.set_cudnn_enabled
    monkeypatch.setattr(internals.cuda, "set_cudnn_enabled", lambda on: (seen.append(on), switch(on)))
    with torchguard.guard() as report:
        layer(x[:, :6].cuda())
        assert not report.fallbacks
        assert_close(layer(x.cuda())[0], expected[0], 1e-9)
    assert seen == [False, was_enabled] and report.fallbacks == {"rnn": 1}


def test_a_mode_does_not_turn_the_fallback_off(shrink):
    from torch.utils.flop_counter import FlopCounterMode

    shrink(*ROWS["avg_pool2d"][:3])
    with torchguard.guard() as report, FlopCounterMode(display=False):
        F.avg_pool2d(last(torch.randn(2, 3, 5, 5).cuda()).requires_grad_(), 3, 1, 1)
    assert report.fallbacks == {"avg_pool": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["avg_pool2d", "avg_pool3d", "adaptive avg", "adaptive max"])
def test_compiled_code_that_calls_the_backward_kernel(name, shrink, fresh_compiler):
    *row, rank, call = ROWS[name]
    x = torch.randn(3, 12, *[5] * (rank - 2), dtype=torch.float64)
    shrink(*row, backward=True)
    report = torchguard.enable()
    _, (gradient,) = outcome(torch.compile(call, backend="aot_eager"), x, "cuda")
    assert_close(gradient, outcome(call, x, "cpu")[1][0], 1e-9)
    assert report.fallbacks == {row[0]: 1}


def _spd(x):
    return x @ x.mT + torch.eye(x.size(-1), device=x.device)


INNER_KERNELS = {
    "pdist": ("distances", lambda x: torch.pdist(x.flatten(1), 1)),
    "eigh": ("batch", lambda x: torch.linalg.eigh(_spd(x))[1].square()),
    "eigh, values alone": ("batch", lambda x: torch.ops.aten._linalg_eigh(_spd(x.detach()), "L", False)[0] * x.sum()),
    "solve": ("batch", lambda x: torch.linalg.solve(_spd(x), x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INNER_KERNELS)
def test_compiled_code_that_calls_an_inner_op(name, small_threshold, gpu_values, fresh_compiler):
    (measure, call), rule_name = INNER_KERNELS[name], name.partition(",")[0]
    x = torch.randn(6, 7, 3, 3, dtype=torch.float64)
    small_threshold(rule_name, measure, 4)
    report = torchguard.enable()
    (result,), (gradient,) = outcome(lambda x, _: torch.compile(call, backend="aot_eager")(x), x, "cuda")
    (expected,), (expected_gradient,) = outcome(lambda x, _: call(x), x, "cpu")
    assert_close(result, expected, 1e-9)
    assert_close(gradient, expected_gradient, 1e-9)
    assert result.stride() == expected.stride() and report.fallbacks[rule_name]


ESCAPES = {
    "softmax": ("softmax", "not along the last", lambda x: x.softmax(1)),
    "cumsum": ("cumsum", "not along the last", lambda x: x.cumsum(1)),
    "layer_norm": ("layer_norm", "more than 2^32", lambda x: F.layer_norm(x, x.shape[-1:])),
}
ROADS = {
    "func": lambda call: torch.func.grad(lambda x: call(x).sum()),
    "aot_eager": lambda call: torch.compile(call, backend="aot_eager", dynamic=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("name", ESCAPES)
def test_a_call_that_reaches_its_kernel_past_the_hook_is_warned_about(name, road, shrink, fresh_compiler):
    *row, call = ESCAPES[name]
    shrink(*row, 100)
    for rows, is_beyond in ((2, False), (9, True)):
        torch._dynamo.reset()
        with fallback_warnings() as warned, torchguard.guard() as report:
            ROADS[road](call)(torch.randn(rows, 4, 5).cuda().requires_grad_())
        assert bool(report.unchecked) == is_beyond
        assert any("To have it rerouted" in str(each.message) for each in warned) == is_beyond


def test_that_warning_can_be_made_an_error(shrink):
    shrink(*ESCAPES["softmax"][:2], 100)
    with warnings.catch_warnings(), torchguard.guard(), pytest.raises(torchguard.FallbackWarning) as caught:
        warnings.simplefilter("error")
        ROADS["func"](ESCAPES["softmax"][2])(torch.randn(9, 4, 5).cuda())
    assert str(caught.value).startswith("softmax: running as it is") and "float32[9, 4, 5]" in str(caught.value)


@pytest.mark.slow
def test_inductors_own_kernel_gets_no_such_warning(shrink, fresh_compiler, monkeypatch):
    from torch._inductor import graph

    def stop(*_):
        raise SystemExit  # the stand-in runs no Triton

    shrink(*ESCAPES["softmax"][:2], 100)
    monkeypatch.setattr(graph.GraphLowering, "run", stop)
    with torchguard.guard() as report, pytest.raises(SystemExit):
        torch.compile(ESCAPES["softmax"][2])(torch.randn(9, 4, 5).cuda().requires_grad_())
    assert not report.unchecked


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_compiled_attention_is_split_or_refused(kernel, shrink, fresh_compiler):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    if ON_STAND_IN and kernel == "CUDNN_ATTENTION":
        pytest.skip("the stand-in has no cuDNN")

    def gradient(attend, **options):
        x = torch.linspace(-1, 1, 5 * 16 * 4 * 32).sin().view(5, 16, 4, 32).half().cuda().requires_grad_()
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return torch.autograd.grad(attend(*[x.transpose(1, 2)] * 3, **options).square().sum(), x)[0]

    expected = gradient(F.scaled_dot_product_attention)
    shrink("attention", "flash: batch or heads", 4)
    report = torchguard.enable()
    compiled = torch.compile(
        lambda *args, **options: F.scaled_dot_product_attention(*args, **options),
        backend="aot_eager" if ON_STAND_IN else "inductor",
    )
    actual = gradient(compiled)
    assert report.fallbacks == {"attention": 1 if kernel == "CUDNN_ATTENTION" else 2}
    assert actual.stride() == expected.stride()
    if not ON_STAND_IN:  # its fused attention has no values
        assert_close(actual, expected, 1e-2)
    with pytest.raises(torchguard.UnsafeCallError, match="no fallback"):
        gradient(compiled, dropout_p=0.1)
