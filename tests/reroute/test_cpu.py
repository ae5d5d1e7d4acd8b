"""The rows for the CPU, with real values: plain torch is wrong exactly where the guard acts, and the guard is right."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchguard
from torchguard.reroute import examples
from torchguard.reroute.rule import rows_for_this_torch
from torchguard.reroute.table import ON_THE_CPU

from ..support import RELEASE, fallback_warnings, refusal, since

pytestmark = [since(2, 4), pytest.mark.filterwarnings("ignore")]
LAST = torch.channels_last


def is_close(results, expected, tolerance):
    pairs = zip(results, expected)
    return all((result.double() - wanted).norm() <= tolerance * wanted.norm() + 1e-6 for result, wanted in pairs)


def was_wrong(run, expected, tolerance=1e-3):
    """Whether plain torch was. A call that it gets right has to stay the same, and any other has to be refused."""
    plain = run()
    with torchguard.guard() as report:
        guarded = run()
    assert is_close(guarded, expected, tolerance) and not report.unchecked
    assert [(each.dtype, each.stride()) for each in guarded] == [(each.dtype, each.stride()) for each in plain]
    is_wrong = not is_close(plain, expected, tolerance)
    assert bool(report.fallbacks) == is_wrong
    if is_wrong:
        with torchguard.guard(strict=True), pytest.raises(torchguard.UnsafeCallError):
            run()
    else:
        assert all(map(torch.equal, guarded, plain))
    return is_wrong


@pytest.mark.parametrize("row", ON_THE_CPU, ids=lambda row: row.call)
def test_the_example_is_wrong_in_plain_torch_just_on_the_releases_of_its_row(row):
    def error(n):
        torch.manual_seed(0)
        return examples.relative_error(row.example, n, row.backward, "cpu")

    applies = any(each.call == row.call and each.on_cpu for each in rows_for_this_torch())
    assert error(row.example.within) < 0.02 and (error(row.example.beyond) > 0.2) == applies
    with fallback_warnings() as warned, torchguard.guard():
        assert error(row.example.within) < 0.02 and error(row.example.beyond) < 0.02
    assert [row.condition in str(each.message) for each in warned] == [True] * applies


def in_each_layout(tensor):
    """Contiguous, transposed and channels_last, and the last also with another stride for each size of 1."""
    last = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    yield from (tensor, tensor.mT.contiguous().mT, last)
    for dim in (dim for dim, size in enumerate(tensor.shape) if size == 1):
        yield last.as_strided(last.shape, [*last.stride()[:dim], 1, *last.stride()[dim + 1 :]])


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.instance_norm(x),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.batch_norm(x, x.new_zeros(x.size(1)), x.new_ones(x.size(1))),
    ],
    ids=["instance", "batch", "batch in eval mode"],
)
def test_norms(norm, dtype, tolerance):
    def gradient(x, incoming):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(norm(x), x, incoming)

    wrong = set()
    for shape in [(1, 4, 9), (1, 4, 3, 5), (2, 4, 3, 5), (2, 1, 3, 5), (2, 4, 1, 9), (1, 4, 2, 3, 2)]:
        x, incoming = torch.randn(2, *shape).to(dtype)
        expected = gradient(x.double(), incoming.double())
        for pair in itertools.product(in_each_layout(x), in_each_layout(incoming)):
            if was_wrong(lambda pair=pair: gradient(*pair), expected, tolerance):
                wrong.add(shape)
    assert {(1, 4, 3, 5), (1, 4, 2, 3, 2)} <= wrong <= {(1, 4, 3, 5), (2, 4, 1, 9), (1, 4, 2, 3, 2)}


LOSSES = {  # the number of targets, the options, and whether plain torch is wrong
    "few": (1000, {}, False),
    "just few enough": (20000, {}, False),
    "the sum overflows": (30000, {}, True),
    "the count overflows": (70000, {}, True),
    "nearly all are ignored": (70000, {"ignore_index": 0}, False),
    "heavy classes": (1000, {"weight": torch.full((10,), 100.0)}, True),
    "smoothed, few": (1000, {"label_smoothing": 0.1}, False),
    "smoothed": (9000, {"label_smoothing": 0.1}, True),
    "probabilities": (30000, {"is_soft": True}, True),
    "pixels": (70000, {"is_spatial": True}, True),
    "nll_loss": (70000, {"is_nll": True}, True),
    "every other one is ignored": (20000, {"gaps": 2}, True),
    "and they are summed": (20000, {"gaps": 2, "reduction": "sum"}, True),
    "or weighted pixels": (20000, {"gaps": 16, "is_spatial": True, "weight": torch.linspace(0.5, 1, 10)}, True),
    "not reduced": (70000, {"reduction": "none"}, False),
}


def float16_loss(
    count, dtype, device="cpu", is_soft=False, is_spatial=False, is_nll=False, weight=None, gaps=0, **options
):
    """The loss, and the gradient under a scale such as GradScaler's."""
    torch.manual_seed(0)
    logits, labels = torch.randn(count, 10).half().to(dtype), torch.randint(10, (count,))
    labels = labels * (torch.arange(count) < 99) if options.get("ignore_index") == 0 else labels
    labels = labels.masked_fill(torch.arange(count) % gaps == 0, -100) if gaps else labels
    labels = F.one_hot(labels).to(dtype) if is_soft else labels
    logits, labels = (logits.t()[None].contiguous(), labels[None]) if is_spatial else (logits, labels)
    logits, weight = logits.to(device).requires_grad_(), None if weight is None else weight.to(device, dtype)
    loss = (
        F.nll_loss(logits - 3, labels.to(device))
        if is_nll
        else F.cross_entropy(logits, labels.to(device), weight, **options)
    )
    return loss.detach().cpu(), torch.autograd.grad(loss, logits, torch.full_like(loss, 256))[0].cpu()


@pytest.mark.parametrize("name", LOSSES)
def test_float16_losses(name):
    count, options, is_wrong = LOSSES[name]
    expected = float16_loss(count, torch.float64, **options)
    assert was_wrong(lambda: float16_loss(count, torch.float16, **options), expected, 0.02) == is_wrong


@pytest.mark.parametrize("count, gaps, is_wrong", [(70000, 0, False), (64, 2, False), (8192, 2, True)])
def test_bfloat16_losses(count, gaps, is_wrong):
    expected = float16_loss(count, torch.float64, gaps=gaps)
    assert was_wrong(lambda: float16_loss(count, torch.bfloat16, gaps=gaps), expected, 0.05) == is_wrong


def test_in_inference_mode_too():
    logits, labels = torch.zeros(70000, 2).half(), torch.zeros(70000).long()
    with torch.inference_mode():
        assert was_wrong(lambda: [F.cross_entropy(logits, labels)], [torch.tensor(2.0).double().log()])


def test_the_advice_on_norms_works_in_a_model_that_never_asked_for_channels_last():
    def gradient(is_mended):
        torch.manual_seed(0)
        x, weights = torch.randn(1, 4, 3, 5, requires_grad=True), torch.randn(1, 3, 5, 4)
        output = F.instance_norm(x.contiguous())
        if is_mended:
            output.register_hook(torch.Tensor.contiguous)
        return torch.autograd.grad((output.permute(0, 2, 3, 1).contiguous() * weights).sum(), x)[0]

    with torchguard.guard(strict=True):
        with pytest.raises(torchguard.UnsafeCallError, match=r"(?s)strides .*register_hook\(torch.Tensor.contiguous\)"):
            gradient(False)
        mended = gradient(True)
    with torchguard.guard():
        assert gradient(False).allclose(mended)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "name, wait, is_rerouted",
    [
        ("few", True, False),
        ("pixels", True, True),
        ("nearly all are ignored", True, False),
        ("nearly all are ignored", False, False),
    ],
)
def test_float16_losses_on_a_gpu(name, wait, is_rerouted, gpu_values):
    count, options, _ = LOSSES[name]
    with torchguard.guard(wait=wait) as report:
        results = float16_loss(count, torch.float16, "cuda", **options)
    assert is_close(results, float16_loss(count, torch.float64, **options), 0.02)
    assert bool(report.fallbacks) == is_rerouted and bool(report.wait_sites) == wait != bool(report.unchecked)


@pytest.mark.cuda
def test_autocast_widens_the_loss_itself(gpu_values):
    with torchguard.guard() as report, torch.autocast("cuda"):
        assert float16_loss(70000, torch.float16, "cuda")[0].dtype == torch.float32
    assert not report.fallbacks and len(report.wait_sites) == 1


def test_a_loss_that_is_truly_infinite_or_has_a_bad_label_is_not_mended():
    logits, labels = torch.zeros(70000, 2).half(), torch.zeros(70000).long()
    logits[5, 0] = -math.inf
    with torchguard.guard(strict=True):
        assert not F.cross_entropy(logits, labels).isfinite()
    labels[9] = 2
    assert refusal(F.cross_entropy, logits, labels).position == (9,)


def trained(kind, dtype, case, is_fused):
    """The memory around two weights, of which the second is always in order."""
    torch.manual_seed(0)
    start, *gradients = torch.randn(4, 4, 6, 3, 3).bfloat16().to(dtype)
    memory = start.clone(memory_format=LAST if "last weight" in case else torch.contiguous_format)
    weights = [nn.Parameter(memory[:, :3] if case == "gaps" else memory), nn.Parameter(start[0, 0, 0].clone())]
    optimizer = kind(weights, lr=0.5, fused=is_fused, **{"momentum": 0.9} if kind is torch.optim.SGD else {})
    for gradient in gradients:
        weights[0].grad = gradient[:, : weights[0].size(1)].clone(
            memory_format=LAST if "last gradient" in case else torch.contiguous_format
        )
        weights[1].grad = gradient[0, 0, 0].clone()
        optimizer.step()
        if case == "converted later":
            weights[0].data = weights[0].data.contiguous(memory_format=LAST)
    return [memory if case == "gaps" else weights[0].detach(), weights[1].detach()]


CASES = {
    "in order": False,
    "last weight, last gradient": False,
    "last weight": True,
    "last gradient": True,
    "converted later": True,
    "gaps": True,
}


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SGD])
def test_fused_optimizers(kind, case, dtype, tolerance):
    if (kind, case) == (torch.optim.Adagrad, "converted later"):
        pytest.skip("it looks just like the model of the next test")
    skips_halves = kind is torch.optim.SGD and dtype == torch.bfloat16 and RELEASE < (2, 14)
    expected = trained(kind, torch.float64, case, False)
    assert was_wrong(lambda: trained(kind, dtype, case, True), expected, tolerance) == (CASES[case] or skips_halves)


def test_adagrad_that_was_made_before_the_model_was_converted_is_right():
    def run(dtype, is_fused):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.ones(4, 6, 3, 3, dtype=dtype))
        optimizer = torch.optim.Adagrad([weight], 0.5, fused=is_fused)
        weight.data = weight.data.contiguous(memory_format=LAST)
        for gradient in torch.randn(3, 4, 6, 3, 3):
            weight.grad = gradient.to(dtype, memory_format=LAST)
            optimizer.step()
        return [weight.detach()]

    assert not was_wrong(lambda: run(torch.float32, True), run(torch.float64, False))


def test_a_soft_loss_that_rounds_to_0_is_left_alone():
    with torchguard.guard(strict=True):
        assert F.cross_entropy(6 * torch.eye(2).bfloat16(), torch.eye(2).bfloat16()) == 0


def test_a_wrong_divisor_is_found_when_hooks_hide_it():
    labels = torch.arange(1024) % 3
    labels[::2] = -100

    def gradient(dtype):
        logits = (F.one_hot(labels.clamp(min=0), 3) * 0.2).bfloat16().to(dtype).requires_grad_()
        with torch.autograd.graph.save_on_cpu():
            loss = F.cross_entropy(logits, labels, torch.ones(3, dtype=dtype))
        return torch.autograd.grad(loss, logits)

    assert was_wrong(lambda: gradient(torch.bfloat16), gradient(torch.float64), 0.05)


def test_lstsq_with_a_large_cutoff():
    A = torch.stack([torch.eye(3), torch.diag(torch.tensor([0.0, 1, 1]))])
    with torchguard.guard():
        assert torch.linalg.lstsq(A, torch.ones(2, 3, 1), rcond=0.01).rank.tolist() == [3, 2]


@pytest.mark.parametrize("scale, is_skipped", [(8.0, False), (math.inf, True)])
def test_a_scaler_still_unscales_or_skips(scale, is_skipped):
    weight = nn.Parameter(torch.zeros(2, 3, 2, 2).contiguous(memory_format=LAST))
    optimizer, gradient = torch.optim.SGD([weight], 1.0, fused=True), torch.randn(2, 3, 2, 2)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(scale), torch.tensor(float(is_skipped))
    weight.grad = 8 * gradient
    with torchguard.guard():
        optimizer.step()
    assert not weight.any() if is_skipped else weight.allclose(-gradient) and weight.grad.allclose(gradient)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
def test_lstsq(dtype):
    torch.manual_seed(0)
    full, b = torch.randn(20, 6, 5, dtype=dtype), torch.randn(20, 6, 1, dtype=dtype)
    low = full * torch.tensor([0, 1, 1, 1, 1])
    low[0] = full[0]  # its order of columns is left behind for the next matrix
    plain = torch.linalg.lstsq(low, b)
    with torchguard.guard() as report:
        assert torch.linalg.lstsq(full, b).rank.eq(5).all() and not report.fallbacks
        guarded = torch.linalg.lstsq(low, b)
    assert guarded.solution.allclose(torch.linalg.pinv(low) @ b, atol=1e-3) and guarded.rank[1:].eq(4).all()
    assert bool(report.fallbacks) == (RELEASE < (2, 14)) == bool((plain.rank < 4).any())
    assert [(each.shape, each.dtype) for each in guarded] == [(each.shape, each.dtype) for each in plain]


@pytest.mark.parametrize("count, is_at_risk", [(1000, False), (70000, True)])
def test_a_float16_loss_in_a_graph_gets_a_warning(count, is_at_risk, fresh_compiler):
    logits, labels = torch.zeros(count, 2).half(), torch.zeros(count).long()
    with fallback_warnings() as warned, torchguard.guard() as report:
        torch.compile(lambda: F.cross_entropy(logits, labels), backend="aot_eager", fullgraph=True)()
    assert bool(warned) == any("half_precision_loss" in reason for reason in report.unchecked) == is_at_risk


def test_lstsq_near_the_cutoff_is_left_alone():
    A = torch.tensor([[1, 0, 0], [0, 1e-3, 1e-3], [0, 0, 1e-5]]).double()
    with torchguard.guard(strict=True):
        assert torch.linalg.lstsq(A, torch.ones(3, 1).double(), rcond=1.2e-3).rank < 3


def test_a_state_of_another_dtype_is_still_torchs_error():
    weight = nn.Parameter(torch.zeros(4, 6, 3, 3).bfloat16().contiguous(memory_format=LAST))
    optimizer, weight.grad = torch.optim.SGD([weight], 0.1, 0.9, fused=True), torch.ones(4, 6, 3, 3).bfloat16()
    optimizer.state[weight]["momentum_buffer"] = torch.zeros(4, 6, 3, 3)
    with torchguard.guard(), pytest.raises(RuntimeError, match="expected scalar type"):
        optimizer.step()
