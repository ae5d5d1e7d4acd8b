"""Every fallback, at a small limit, against the unsplit call: values, gradients and layout."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torchguard
from torchguard.rules import attention, distance, handler_for, linalg, losses, pooling, resampling
from torchguard.runtime import internals
from torchguard.runtime.calls import make_call
from torchguard.runtime.tensors import tensors_in

from ..support import RELEASE, assert_close, refusal, since

pytestmark = pytest.mark.filterwarnings("ignore::torchguard.FallbackWarning")


@pytest.fixture
def guarded(device, monkeypatch):
    """Run an op guarded. These rows are for a GPU, so for the CPU the rule is called directly, as if on one."""
    if device == "cpu":
        monkeypatch.setattr("torchguard.runtime.device.take_pending_error", lambda *_: None)  # there is no GPU to probe

    def run(rule, name, *args, **kwargs):
        with torchguard.guard() as report:
            function = internals.names.lookup(name)
            if device == "cuda":
                result = function(*args, **kwargs)
            else:
                call = make_call(function, op_path=name, on_cpu=False, writes=False)
                result = handler_for(rule, call)(args, kwargs)
        assert report.fallbacks == {rule.name: 1}
        return result

    return run


@pytest.fixture
def data(device):
    return lambda *shape: torch.randn(*shape, dtype=torch.float64).to(device).requires_grad_()


def compare(guarded, rule, name, *args, **kwargs):
    """Backward passes run after the guard's block has ended."""
    leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
    expected = list(tensors_in(internals.names.lookup(name)(*args, **kwargs)))
    actual = list(tensors_in(guarded(rule, name, *args, **kwargs)))
    with torch.no_grad():
        without_grad = list(tensors_in(guarded(rule, name, *args, **kwargs)))
    assert len(actual) == len(without_grad) == len(expected)
    for result, reference in zip(actual + without_grad, expected * 2):
        assert result.device == reference.device
        assert_close(result, reference, 1e-9)
    weights = torch.rand(expected[0].shape, dtype=torch.float64).to(expected[0].device)
    for mine, torchs in zip(*(torch.autograd.grad(each[0], leaves, weights) for each in (actual, expected))):
        assert_close(mine, torchs, 1e-9)
    return actual[0], expected[0]


SHAPES = [((7, 3), (5, 3)), ((4, 2, 3), (4, 2, 3)), ((1, 3), (20, 3)), ((20, 3), (1, 3))]
SHAPES += [pytest.param((2, 1, 3, 2), (3, 4, 2), marks=since(1, 10))]  # older torch has no gradient for this


@pytest.mark.parametrize("shape1, shape2", SHAPES)
@pytest.mark.parametrize("p", [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, float("inf")])
def test_cdist(guarded, data, small_threshold, shape1, shape2, p):
    small_threshold("cdist", "distances", 6)
    compare(guarded, distance.cdist, "torch._VF.cdist", data(*shape1), data(*shape2), p, None)


@since(2, 0)  # older torch has no gradient for strided input
def test_cdist_keeps_the_direct_kernel_and_takes_strided_input(guarded, data, small_threshold):
    small_threshold("cdist", "distances", 300)
    x = (1e6 + data(3, 60).detach()).t()[::2].requires_grad_()  # matmul would cancel catastrophically here
    compare(guarded, distance.cdist, "torch._VF.cdist", x, x, 2.0, 2)


def test_cdist_passes_gradcheck(guarded, data, small_threshold):
    small_threshold("cdist", "distances", 4)
    inputs = data(2, 3, 2), data(3, 2)
    assert torch.autograd.gradcheck(lambda a, b: guarded(distance.cdist, "torch._VF.cdist", a, b, 1.5, None), inputs)


def test_cdist_within_a_tiny_workspace_with_one_gradient(guarded, data, small_threshold, monkeypatch):
    small_threshold("cdist", "distances", 30)
    monkeypatch.setattr(distance, "WORKSPACE_BYTES", 400)
    compare(guarded, distance.cdist, "torch._VF.cdist", data(6, 3).detach(), data(7, 3), 1.0, None)


@pytest.mark.parametrize("workspace", [100, 1000, 10**6])
@pytest.mark.parametrize("p", [0.0, 0.5, 1.0, 2.0, 3.0, float("inf")])
def test_pdist(guarded, data, small_threshold, monkeypatch, workspace, p):
    small_threshold("pdist", "distances", 6)
    monkeypatch.setattr(distance, "WORKSPACE_BYTES", workspace)
    compare(guarded, distance.pdist, "torch.pdist", data(9, 3), p)


@pytest.mark.cuda
class TestCdistOnTheGpu:
    @pytest.fixture(autouse=True)
    def bug(self, gpu_values, small_threshold):
        small_threshold("cdist", "distances", 6)

    @pytest.fixture
    def x(self):
        return torch.randn(2, 5, 3).cuda().requires_grad_()

    def check(self, function, x, fallbacks=1):
        expected = function(x)
        with torchguard.guard() as report:
            actual = function(x)
        assert report.fallbacks.get("cdist", 0) == fallbacks
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (actual, expected)))

    @pytest.mark.parametrize("mode, rows", [("use_mm_for_euclid_dist", 5), ("use_mm_for_euclid_dist_if_necessary", 26)])
    def test_the_matmul_path_is_untouched(self, x, mode, rows):
        other = torch.randn(rows, 3).cuda()
        self.check(lambda x: torch.cdist(x, other, compute_mode=mode), x, fallbacks=0)

    def test_autocast(self, x):
        self.check(torch.autocast("cuda")(lambda x: torch.cdist(x.half(), x + 1, p=1)), x)

    def test_vmap(self, x):
        self.check(torch.vmap(lambda x: torch.cdist(x, x + 1, p=1)), x)

    def test_activation_checkpointing_with_the_rerun_outside_the_block(self, x):
        self.check(lambda x: checkpoint(lambda x: torch.cdist(x, x + 1, p=1).exp(), x, use_reentrant=False), x)

    def test_func_grad(self, x):
        gradient = torch.func.grad(lambda x: torch.cdist(x, x + 1, p=1).sum())
        expected = gradient(x)
        report = torchguard.enable()
        assert_close(gradient(x), expected)
        assert report.fallbacks == {"cdist": 3}  # the forward pass, and a backward pass for each input

    def test_inference_mode(self, x):
        with torch.inference_mode():
            expected = torch.cdist(x, x, p=1)
            with torchguard.guard() as report:
                assert_close(torch.cdist(x, x, p=1), expected)
        assert report.fallbacks == {"cdist": 1}


@since(1, 10)
@pytest.mark.parametrize("shape", [(9, 4), (3, 4, 5), (1, 4, 3, 5)])
@pytest.mark.parametrize("reduction", range(3))
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("targets", ["labels", "probabilities"])
def test_cross_entropy(guarded, data, device, small_threshold, shape, reduction, weighted, smoothing, targets):
    if RELEASE < (1, 13) and smoothing and targets == "labels":
        pytest.skip("torch's own mean with smoothing and ignored targets was wrong before 1.13")
    if device == "cuda" and RELEASE >= (2, 4):
        pytest.skip("from torch 2.4 the hook is on the spatial nll_loss, which the next test takes")
    small_threshold("large_cross_entropy", "elements", 8)
    target = torch.randint(4, (shape[0], *shape[2:])).to(device)
    target.view(-1)[:3] = -100  # so that one piece is ignored entirely
    if targets == "probabilities":
        target = data(*shape).detach().softmax(1)
    weight = data(4).detach().abs() if weighted else None
    arguments = data(*shape), target, weight, reduction, -100, smoothing
    compare(guarded, losses.large_cross_entropy, "torch._C._nn.cross_entropy_loss", *arguments)


@pytest.mark.parametrize("reduction", range(3))
def test_nll_loss(guarded, data, device, small_threshold, reduction):
    small_threshold("large_cross_entropy", "elements", 8)
    name = "torch._C._nn.nll_loss2d"
    target = torch.randint(4, (2, 3, 2)).to(device)
    compare(guarded, losses.large_cross_entropy, name, data(2, 4, 3, 2), target, data(4).detach().abs(), reduction, 1)


@since(1, 10)
def test_a_bad_label_in_a_split_loss_keeps_its_position(guarded, data, device, small_threshold):
    small_threshold("large_cross_entropy", "elements", 8)
    arguments = data(9, 4, 1, 1), torch.tensor([0] * 8 + [4]).view(9, 1, 1).to(device), None, 1, -100
    assert refusal(guarded, losses.large_cross_entropy, "torch._C._nn.nll_loss2d", *arguments).position == (8, 0, 0)


ATTENTION = "torch.nn.functional.scaled_dot_product_attention"


@since(2, 0)
@pytest.mark.parametrize("mask_shape", [None, "causal", (3, 3), (4, 3, 3), (5, 1, 3, 3), (1, 4, 1, 3), (5, 4, 3, 3)])
def test_attention(guarded, data, small_threshold, mask_shape):
    small_threshold("attention", "planes", 3)
    mask = data(*mask_shape) if isinstance(mask_shape, tuple) else None
    arguments = data(5, 4, 3, 2), data(5, 4, 3, 2), data(5, 4, 3, 6), mask, 0.0, mask_shape == "causal"
    compare(guarded, attention.attention, ATTENTION, *arguments)


@since(2, 0)
def test_attention_without_a_batch_dimension(guarded, data, small_threshold):
    small_threshold("attention", "heads", 3)
    compare(guarded, attention.attention, ATTENTION, data(7, 3, 2), data(7, 3, 2), data(7, 3, 6), data(7, 3, 3))


@since(2, 5)
@pytest.mark.parametrize("key_heads", [1, 3])
def test_attention_with_grouped_heads(guarded, data, small_threshold, key_heads):
    small_threshold("attention", "heads", 4)
    arguments = data(2, 6, 3, 2), data(2, key_heads, 3, 2), data(2, key_heads, 3, 2), data(6, 3, 3)
    compare(guarded, attention.attention, ATTENTION, *arguments, scale=0.3, enable_gqa=True)


@since(2, 0)
def test_attention_drops_independently_in_each_piece(guarded, device, small_threshold):
    small_threshold("attention", "batch", 1)
    ones = torch.ones(2, 1, 200, 1).to(device)
    result = guarded(attention.attention, ATTENTION, ones, ones, ones, None, 0.5)
    assert not torch.equal(result[0], result[1])
    assert result.mean().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("shape", [(5, 4, 6), (5, 6)])
def test_reflection_pad(guarded, data, small_threshold, shape):
    small_threshold("reflection_pad", "planes", 2)
    compare(guarded, resampling.reflection_pad1d, "torch._C._nn.reflection_pad1d", data(*shape), (2, 3))


@pytest.mark.parametrize("dims, leading", [(2, (5, 3)), (3, (3, 3)), pytest.param(2, (5,), marks=since(1, 10))])
def test_fractional_max_pool(guarded, data, small_threshold, dims, leading):
    small_threshold("fractional_max_pool", "planes", 2)
    samples = data(*(1, *leading)[-2:], dims).detach().sigmoid()
    arguments = data(*leading, *[7] * dims), [2] * dims, [3] * dims, samples
    compare(guarded, pooling.fractional_max_pool, f"torch._C._nn.fractional_max_pool{dims}d", *arguments)


def test_grid_sample(guarded, data, small_threshold):
    small_threshold("grid_sample", "batch", 2)
    compare(guarded, resampling.grid_sample, "torch.grid_sampler", data(5, 2, 4, 4), data(5, 3, 3, 2), 0, 0, True)


@pytest.fixture
def matrices(data):
    def make(*batch):
        a = data(*batch, 3, 3).detach()
        return (a @ a.transpose(-1, -2) + torch.eye(3, dtype=a.dtype).to(a.device)).requires_grad_()

    return make


@pytest.mark.parametrize(
    "rule, name",
    [
        (linalg.inverse, "torch.inverse"),
        pytest.param(linalg.inverse, "torch.linalg.inv_ex", marks=since(1, 10)),
        pytest.param(linalg.eigh, "torch.linalg.eigvalsh", marks=since(1, 10)),
        pytest.param(linalg.eigh, "torch.linalg.eigh", marks=since(1, 10)),
    ],
)
def test_solvers_by_batch(guarded, matrices, small_threshold, rule, name):
    small_threshold(rule.name, "batch", 2)
    actual, expected = compare(guarded, rule, name, matrices(2, 5))
    assert actual.stride() == expected.stride()


@since(2, 0)
def test_a_singular_matrix_in_a_split_batch_keeps_its_number(guarded, matrices, small_threshold):
    small_threshold("inverse", "batch", 2)
    batch = matrices(5).detach()
    batch[4] = 0
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 4"):
        guarded(linalg.inverse, "torch.linalg.inv_ex", batch, check_errors=True)


@since(2, 0)
@pytest.mark.parametrize("a_batch, b_shape", [((5,), (5, 3, 2)), ((5,), (5, 3)), ((5,), (3,)), ((1,), (2, 5, 3, 2))])
def test_solve(guarded, matrices, data, small_threshold, a_batch, b_shape):
    small_threshold("solve", "batch", 2)
    compare(guarded, linalg.solve, "torch.linalg.solve_ex", matrices(*a_batch), data(*b_shape))


@since(1, 10)
def test_solve_goes_to_the_cpu_when_no_piece_is_small_enough(guarded, matrices, data, small_threshold):
    small_threshold("solve", "batched_size", 2)
    compare(guarded, linalg.solve, "torch.linalg.solve", matrices(2), data(2, 3, 2))


@since(1, 11)
@pytest.mark.parametrize("left", [True, False])
def test_solve_triangular(guarded, matrices, data, small_threshold, left):
    small_threshold("solve_triangular", "right_hand_sides", 3)
    b = data(2, 3, 8) if left else data(8, 3)
    compare(guarded, linalg.solve_triangular, "torch.linalg.solve_triangular", matrices(2), b, upper=True, left=left)
