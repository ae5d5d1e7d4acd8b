"""The case table through Inductor: the same refusal as in eager code, or a reason why not."""

import pytest
import torch
import torch.nn.functional as F

import torchguard

from ..cases import Tensors, each_case
from ..support import ON_A_CARD, RELEASE, USES_INDUCTOR, assert_close, refusal, settle

pytestmark = USES_INDUCTOR

# (op, form): what differs, and why
DIFFERENCES = {("embedding_bag", ""): ({3: (2,)}, "the graph flattens 2-D ids, and then calls torch's own kernel")}
NOT_COMPILED = {
    ("cross_entropy", "uint8"): "torch.compile itself rejects these labels",
    ("assert_async", ""): "in a graph it is Inductor's own assert",
}
if RELEASE < (2, 5):
    INNER_OP = "Inductor calls torch's inner op, and the error names that"
    DIFFERENCES["cross_entropy", "3-D"] = {0: "nll_loss", 3: (1, 0, 0)}, INNER_OP
    DIFFERENCES["cross_entropy", "5-D"] = {0: "nll_loss", 3: (0, 0, 3)}, INNER_OP
    DIFFERENCES["max_unpool1d", ""] = {0: "max_unpool2d", 3: (0, 0, 1, 0)}, INNER_OP
    NOT_COMPILED["multilabel_margin_loss", ""] = "torch's own decomposition gives another loss"
    NOT_COMPILED["sparse_coo_tensor", ""] = "torch.compile itself fails"


def facts(error):
    return error.op, error.argument, str(error.value), error.position, isinstance(error, IndexError)


def compiled_call(case, value, device):
    function, *arguments = case.make(Tensors(device), value)
    return lambda: torch.compile(lambda *arguments: function(*arguments))(*arguments), lambda: function(*arguments)


@each_case
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_CARD)])
def test_the_refusal_is_the_eager_one(case, device):
    if (case.op, case.form) in NOT_COMPILED:
        pytest.skip(NOT_COMPILED[case.op, case.form])
    compiled, eager = compiled_call(case, case.bad, device)
    expected = facts(refusal(eager))
    if (case.op, case.form) in DIFFERENCES:
        changed, _ = DIFFERENCES[case.op, case.form]
        expected = tuple(changed.get(at, fact) for at, fact in enumerate(expected))
    assert facts(refusal(compiled)) == expected
    compiled, _ = compiled_call(case, case.good, device)
    with torchguard.guard() as report:
        result = compiled()
    assert report.checks[case.rule] and not report.unchecked
    if case.rule not in ("multinomial", "bernoulli", "poisson", "normal"):  # Inductor draws other numbers
        assert_close(result, compiled_call(case, case.good, device)[1]())


def test_an_op_that_was_compiled_before_the_guard_is_checked_in_later_graphs():
    def encode(label):
        torch._dynamo.reset()
        return torch.compile(lambda op, labels, count: op(labels, count))(F.one_hot, torch.tensor([label]), 3)

    encode(1)
    assert refusal(encode, 3).op == "one_hot"


def test_labels_under_func_grad():
    gradient = torch.compile(torch.func.grad(F.cross_entropy), fullgraph=True)
    assert refusal(gradient, torch.zeros(2, 3), torch.tensor([0, 7])).position == (1,)
    assert_close(
        *(each(torch.zeros(2, 3), torch.tensor([0, 2])) for each in (gradient, torch.func.grad(F.cross_entropy)))
    )


def lookups(table, ids, labels):
    hidden = F.embedding(ids, table) + F.embedding(torch.arange(ids.size(1), device=ids.device), table)
    return F.cross_entropy(hidden[:, :-1].flatten(0, 1), labels[:, 1:].flatten()) + table[ids].sum()


def batch(device, length=4, id=1, label=2):
    ids, labels = torch.ones(2, 2, length, dtype=torch.long)
    ids[1, 1], labels[1, 1] = id, label
    return torch.rand(8, 3).to(device).requires_grad_(), ids.to(device), labels.to(device)


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_check_serves_all_that_follows_from_the_inputs(dynamic):
    from torch._inductor.utils import run_and_get_code

    report, compiled = torchguard.enable(), torch.compile(lookups, fullgraph=True, dynamic=dynamic)
    _, code = run_and_get_code(lambda: compiled(*batch("cpu")).backward())
    assert [each.count("torchguard.enforce_rules.default(") for each in code] == [1, 0]
    assert report.checks == {"embedding": 2, "cross_entropy": 1, "index": 1}
    assert "split or truncate" in str(refusal(compiled, *batch("cpu", length=9)))


def test_an_index_that_is_looked_up_is_checked_after_its_lookup():
    compiled = torch.compile(lambda x, order, i: x[order[i]] * 2, fullgraph=True)
    x, order = torch.rand(3), torch.tensor([0, 9])
    assert [refusal(compiled, x, order, torch.tensor([i])).value for i in (5, 1)] == [5, 9]


@pytest.mark.cuda
@pytest.mark.parametrize("wait", [True, False])
def test_the_check_op_waits_once_or_not_at_all(wait, gpu_values, stand_in):
    """Inductor cannot target the stand-in, so this calls the op as its code would."""
    from torchguard.hooks.inductor import fused_call, graph_ops

    def run(*values):
        tensors, sizes, calls = [], [], []
        for value in values:
            arguments = torch.empty(3, 2, device="cuda"), torch.tensor([0, value]).cuda()
            forms = [fused_call.take_apart(each, at == 1, tensors, sizes) for at, each in enumerate(arguments)]
            calls.append(
                fused_call.FusedCall("embedding", forms, {}, ("embedding", [(__file__, 1)], "wte", "Embedding"))
            )
        with torchguard.guard(wait=wait) as report:
            with stand_in.measure() as seen:
                graph_ops.enforce_rules(tensors, sizes, fused_call.encode(calls), torch.device("cuda"))
            settle()
        return seen.stream_waits, report.wait_sites

    assert run(1, 2, 0) == ((1, {("embedding", "tests/hooks/test_compiled_cases.py:1"): 1}) if wait else (0, {}))
    with pytest.raises(torchguard.InvalidInputError if wait else torchguard.KernelError, match=r"(?s)is -1.*wte"):
        run(1, -1)  # which Inductor's own kernel would count from the end


@pytest.mark.loses_context
@pytest.mark.parametrize(
    "mode, wait, bad",
    [
        pytest.param(*row, marks=ON_A_CARD)
        for row in (
            ("default", False, 77),
            ("default", False, -1),
            ("reduce-overhead", True, 77),
            ("reduce-overhead", False, -1),
        )
    ],
)
def test_compiled_code_that_does_not_wait_is_explained(mode, wait, bad):
    report, compiled = torchguard.enable(wait=wait), torch.compile(lookups, fullgraph=True, mode=mode)
    for _ in range(4):
        arguments = batch("cuda")
        loss = compiled(*arguments)
        loss.backward()
        with torchguard.paused():
            assert_close(loss, lookups(*arguments))
    assert not report.unchecked and sum(report.wait_sites.values()) <= wait
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    with pytest.raises(torchguard.KernelError, match=rf"cross_entropy: target\[3\] is {bad}"), torchguard.guard(
        wait=False
    ):
        compiled(*batch("cuda", label=bad))
        settle()


@pytest.mark.skipif(RELEASE < (2, 5), reason="Inductor's C++ wrapper takes no custom op before torch 2.5")
def test_the_cpp_wrapper():
    torchguard.enable()
    compiled = torch.compile(lambda x, i: x[i] + 1, options={"cpp_wrapper": True})
    assert compiled(torch.ones(2), torch.tensor([1])).item() == 2
    with pytest.raises(RuntimeError, match=r"index\[0\] is 2"):
        compiled(torch.ones(2), torch.tensor([2]))
