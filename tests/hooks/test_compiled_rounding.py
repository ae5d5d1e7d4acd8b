"""Low-precision programs give the same bits as plain compiled torch."""

import pytest
import torch
import torch.nn.functional as F

import torchguard

from ..support import ON_A_CARD, RELEASE, USES_INDUCTOR, refusal

if RELEASE >= (2, 4):
    from torchguard.hooks.inductor import placement, rounding

pytestmark = USES_INDUCTOR
bce = F.binary_cross_entropy


def under_autocast(x, w, p, ids):
    with torch.autocast(x.device.type, dtype=x.dtype):
        hidden = F.embedding(ids, w.float()) @ w.float()
        return F.cross_entropy(F.gelu(hidden) * 1.1, ids)


def several_embeddings(x, w, p, ids):
    with torch.no_grad():  # it reads as many tensors as Inductor allows a value that is not stored
        hidden = F.embedding(ids, w) + F.embedding(torch.arange(32, device=x.device), x) + p
        scaled = hidden * hidden.flip(0)
    return scaled * x


def computed_ids(x, w, p, ids):
    hidden = F.embedding(ids.flip(0)[(ids + 1) % 32], w) * x + p
    return hidden.softmax(-1) * hidden


def best_and_its_row(x, w, p, ids):
    best, at = (x * 1.1).max(-1)
    return w[at, 0] * best


def stated_index(x, w, p, ids):
    scaled = p * 30.7
    torchguard.check_indices(scaled.long(), 32)
    return scaled * x


# The program, and whether all its calls are checked.
PROGRAMS = {
    "a probability": (lambda x, w, p, ids: bce(torch.sigmoid(x * 3.3), p), False),
    "a float32 probability": (lambda x, w, p, ids: bce(torch.sigmoid(x * 3.3).float(), p.float()), False),
    "a returned probability": (lambda x, w, p, ids: bce(q := torch.sigmoid(x * 3.3), p, reduction="none") + q, False),
    "a target": (lambda x, w, p, ids: bce(p, p.detach() * 0.9 + 0.05), False),
    "an index": (lambda x, w, p, ids: w[0][(p * 30.7).long()] * (p * 30.7), False),
    "check_indices": (stated_index, False),
    "a maximum and its index": (best_and_its_row, False),
    "inputs": (lambda x, w, p, ids: bce(p.t(), p.detach()) * x, True),
    "a product": (lambda x, w, p, ids: bce(p @ (p / 32), p.detach()), True),
    "float32 from a product": (lambda x, w, p, ids: bce((x @ w).float().sigmoid(), p.detach().float()), True),
    "an index from float32": (lambda x, w, p, ids: (w[0][(x.float().sigmoid() * 31).long()] * p).cumsum(0), True),
    "argmax": (lambda x, w, p, ids: w[(x * 1.1).argmax(-1)] * 1.1, True),
    "topk": (lambda x, w, p, ids: w[0][(top := x.softmax(-1).topk(2)).indices] * top.values, True),
    "autocast": (under_autocast, True),
    "several embeddings": (several_embeddings, True),
    "computed ids": (computed_ids, True),
}


def arguments(dtype, device="cpu"):
    torch.manual_seed(0)
    floats = torch.randn(32, 32), torch.randn(32, 32), torch.rand(32, 32) * 0.9
    return [*(each.to(device, dtype).requires_grad_() for each in floats), torch.randperm(32).to(device)]


def results(program, dtype, device):
    torch._dynamo.reset()
    inputs = arguments(dtype, device)
    out = torch.compile(program, fullgraph=True)(*inputs)
    out.backward(torch.randn_like(out))
    return [out, *(each.grad for each in inputs if each.grad is not None)]


def compare(name, dtype=torch.bfloat16, device="cpu"):
    program, _ = PROGRAMS[name]
    expected = results(program, dtype, device)
    torch._dynamo.utils.counters.clear()
    with torchguard.guard() as report, torch._inductor.config.patch(fx_graph_cache=False):
        actual = results(program, dtype, device)
    return all(map(torch.equal, actual, expected)), report


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_CARD)])
@pytest.mark.parametrize(
    "name, dtype", [*((name, torch.bfloat16) for name in PROGRAMS), ("a probability", torch.float16)], ids=str
)
def test_results_and_gradients_are_the_same(name, dtype, device):
    is_same, report = compare(name, dtype, device)
    assert is_same
    if PROGRAMS[name][1]:
        assert report.checks and not report.unchecked
    else:
        assert list(report.unchecked) == [placement.ROUNDED]


def test_storing_the_value_would_change_the_result(monkeypatch):
    monkeypatch.setattr(rounding, "is_unrounded", lambda node: False)
    assert not compare("a probability")[0]


def test_an_ordinary_read_of_the_checks_result_would_change_the_result(monkeypatch):
    from torch._inductor.lowering import lowerings

    def lower_as_where(op):
        lowerings[op] = lambda done, x: lowerings[torch.ops.aten.where.self](done, x, x)

    monkeypatch.setattr(placement.internals.inductor, "lower_as_dependency", lower_as_where)
    assert not compare("several embeddings")[0]


@pytest.mark.parametrize("name, at", [("several embeddings", 3), ("computed ids", 3), ("inputs", 2), ("a product", 2)])
def test_a_bad_value_is_still_refused(name, at):
    inputs = arguments(torch.bfloat16)
    inputs[at].data[5] = 99
    refusal(torch.compile(PROGRAMS[name][0], fullgraph=True), *inputs)
