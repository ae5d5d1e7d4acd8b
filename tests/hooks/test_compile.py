"""torch.compile and torch.export."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchguard

from ..support import RELEASE, assert_close, before, python, refusal, script, since

pytestmark = [
    since(2, 3),
    pytest.mark.slow,
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
inductor = since(2, 4)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"wte": nn.Embedding(10, 8)})
        self.head = nn.Linear(8, 6)

    def forward(self, ids, labels):
        hidden = self.parts.wte(ids)
        if RELEASE >= (2, 14):  # torch 2.4 does not fuse this form
            return F.cross_entropy(self.head(hidden).transpose(1, 2), labels, ignore_index=-1)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten(), ignore_index=-1)


def batch(rows=4, id=9, label=5):
    ids, labels = torch.arange(rows * 3).view(rows, 3) % 10, torch.arange(rows * 3).view(rows, 3) % 7 - 1
    ids[1, 2], labels[2, 1] = id, label
    return ids, labels


def loss_and_gradients(model, *arguments):
    loss = model(*arguments)
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


@inductor
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_model(dynamic, fresh_compiler):
    model = Model()
    expected = loss_and_gradients(torch.compile(model, dynamic=dynamic), *batch())
    torch._dynamo.reset()
    fresh_compiler.clear()

    report = torchguard.enable()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic)
    assert all(map(torch.equal, loss_and_gradients(compiled, *batch()), expected))
    assert report.checks == {"embedding": 1, "cross_entropy": 1} and not report.unchecked

    error = refusal(compiled, *batch(7 if dynamic else 4, label=6))
    position = "2, 1" if RELEASE >= (2, 14) else "7"
    headline = f"cross_entropy: target[{position}] is 6, but the logits have 6 classes (valid: 0 to 5)."
    assert str(error).startswith(headline)
    assert "return F.cross_entropy(self.head(hidden)" in str(error) and isinstance(error, IndexError)
    error = refusal(compiled, *batch(id=-1))
    assert (error.op, error.value, error.position, error.module) == ("embedding", -1, (1, 2), "parts.wte")
    assert "hidden = self.parts.wte(ids)" in str(error)

    def checks_ids():
        before = report.checks["embedding"]
        compiled(*batch())
        return report.checks["embedding"] > before

    for off in (torchguard.paused(), torchguard.guard(skip="embedding")):
        with off:
            assert not checks_ids()
    assert checks_ids()
    for turn_off in (torchguard.disable, torchguard.uninstall):
        turn_off()
        assert not checks_ids()
    assert fresh_compiler["stats"]["unique_graphs"] == 1
    with pytest.raises(torchguard.InvalidInputError, match=r"input\[1, 2\] is -1"):
        exec(error.reproducer(), {})


@inductor
def test_every_fused_index_op():
    def ops(x, a, b, c, d, e, f):
        wide = d[:, None].expand(-1, x.size(1))
        reads = x[a, b].sum() + x.index_select(0, c).sum() + x.gather(0, wide).sum()
        return reads + (x * 2).scatter_add(1, e[None], x).sum() + (x * 3).index_put((f,), x[:2], accumulate=True).sum()

    x, good = torch.rand(3, 5), [torch.tensor([0, 2]) for _ in range(6)]
    good[0][0] = good[5][0] = -3
    torchguard.enable()
    compiled = torch.compile(ops, fullgraph=True)
    assert_close(compiled(x, *good), ops(x, *good))
    expected = [
        ("x[...]", 3, "-3 to 2"),
        ("x[...]", -6, "-5 to 4"),
        ("index_select", -1, "0 to 2"),
        ("gather", 3, "0 to 2"),
    ]
    for at, (op, value, valid) in enumerate([*expected, ("scatter_add", 5, "0 to 4"), ("index_put", 3, "-3 to 2")]):
        error = refusal(compiled, x, *good[:at], torch.tensor([0, value]), *good[at + 1 :])
        assert (error.op, error.value, max(error.position)) == (op, value, 1) and f"(valid: {valid})" in str(error)
        with pytest.raises(torchguard.InvalidInputError, match=f"is {value},"):
            exec(error.reproducer(), {})


@inductor
def test_indices_that_torch_makes_itself_are_left_alone():
    report = torchguard.enable()
    x = torch.rand(1, 1, 4, 4, requires_grad=True)
    torch.compile(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear").max(-1).values.sum())(x).backward()
    assert not report.checks
    torch.compile(lambda x, i: x[i])(x, torch.tensor([0]))
    assert report.checks == {"index": 1}


@inductor
def test_the_users_own_pass_still_runs():
    seen = []
    torchguard.enable()
    compiled = torch.compile(lambda x, i: x[i] + 1)
    with torch._inductor.config.patch(post_grad_custom_pre_pass=lambda graph: seen.append(graph), fx_graph_cache=False):
        assert refusal(compiled, torch.ones(2), torch.tensor([2])).value == 2 and len(seen) == 1


def test_dynamo_compiles_no_frame_of_the_guard(fresh_compiler, check_first):
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    def step(x, ids):
        torch._dynamo.graph_break()
        return torch.inverse(F.embedding(ids, x)).sum() + x[ids[x[:, 0] > -1]].sum()  # the mask breaks the graph again

    arguments = torch.eye(2), torch.tensor([0, 1])
    report = torchguard.enable()
    assert torch.compile(torchguard.guard()(step), backend=backend)(*arguments) == 4
    assert report.checks and not any("aminmax" in code or "redispatch" in code for code in graphs)


@before(2, 4)
def test_the_wrappers_cause_no_graph_break():
    def step(x, ids):
        padded = (
            F.pad(x[None], (1, 1), mode="reflect").sum() + F.scaled_dot_product_attention(*[x[None, None]] * 3).sum()
        )
        return padded + torch.linalg.inv(x).sum() + x.inverse().sum() + F.cross_entropy(F.embedding(ids, x), ids)

    arguments = torch.eye(2), torch.tensor([0, 1])
    torchguard.enable()
    assert_close(torch.compile(step, backend="aot_eager", fullgraph=True)(*arguments), step(*arguments))


@inductor
def test_the_disk_cache_keeps_guarded_and_unguarded_graphs_apart(tmp_path):
    code = """
        import sys, torch, torch._inductor.config, torch._dynamo.utils
        torch._inductor.config.fx_graph_cache = True
        if sys.argv[1:]:
            import torchguard
            torchguard.enable()
        try:
            torch.compile(lambda x, i: x.index_select(0, i) + 1)(torch.eye(2), torch.tensor([-1]))  # Inductor wraps -1
            print("ran")
        except IndexError as error:
            print(str(error).partition("script.py:")[2].partition(",")[0])
        print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
    """
    path = script(tmp_path, code)

    def run(*guarded):
        finished = python(path, *guarded, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
        assert finished.returncode == 0, finished.stderr
        return finished.stdout.split()

    assert [run(), run("guarded"), run(), run("guarded")] == [["ran", "0"], ["7", "0"], ["ran", "1"], ["7", "1"]]
    path.write_text("\n" + path.read_text())
    assert run("guarded") == ["8", "0"]


@inductor
def test_a_bad_label_aborts_unguarded_compiled_code():
    code = """
        import torch
        try:
            torch.compile(lambda x, y: torch.nn.functional.cross_entropy(x, y))(torch.zeros(2, 3), torch.tensor([0, 7]))
        except RuntimeError as error:
            raise SystemExit(str(error))
    """
    finished = python("-c", "if 1:" + code)
    assert finished.returncode != 0 and "index out of bounds" in finished.stderr


@inductor
def test_code_compiled_earlier_still_runs_and_is_reported_once(caplog):
    compiled = torch.compile(lambda x, i: x[i] + 1)
    arguments = torch.ones(2), torch.tensor([0])
    compiled(*arguments)
    for _ in range(2):
        torchguard.uninstall()
        report = torchguard.enable()
        assert compiled(*arguments).item() == 2
        assert report.unchecked == {"graphs compiled before the guard was first enabled": 1} and not report.checks
    assert caplog.text.count("cannot check graphs compiled before") == 1


@inductor
def test_a_graph_keeps_its_checks_through_uninstall_and_is_not_reported():
    torchguard.enable()
    compiled = torch.compile(lambda x, i: x[i] + 1)
    compiled(torch.ones(2), torch.tensor([0]))
    torchguard.uninstall()
    report = torchguard.enable()
    with pytest.raises(torchguard.InvalidInputError):
        compiled(torch.ones(2), torch.tensor([2]))
    assert not report.unchecked


@inductor
def test_reduce_overhead_mode_on_the_cpu():
    torchguard.enable()
    compiled = torch.compile(lambda x, i: x[i] + 1, mode="reduce-overhead")
    assert [compiled(torch.ones(2), torch.tensor([0])).item() for _ in range(3)] == [2] * 3


@inductor
@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::torchguard.FallbackWarning")
def test_tiles_and_recovery_from_compiled_code(gpu_values, stand_in, small_threshold, monkeypatch):
    """Inductor cannot target the stand-in. The next test shows that it calls the same ops as this backend."""
    small_threshold("cdist", "distances", 6)
    monkeypatch.setenv("DRYGPU_BROKEN", "getrf")
    a = torch.rand(20, 3, 3) + 3 * torch.eye(3)
    report = torchguard.enable()
    actual = with_gradient(torch.compile(distances_and_inverse, backend="aot_eager", fullgraph=True), a.cuda())
    assert report.fallbacks == {"cdist": 3, "inverse": 1}
    for mine, expected in zip(actual, with_gradient(distances_and_inverse, a)):
        assert_close(mine, expected, 1e-4)


def distances_and_inverse(a):
    return torch.cdist(a, a + 1, p=1) + torch.linalg.inv(a)


def with_gradient(function, a):
    result = function(a.requires_grad_())
    return result, torch.autograd.grad(result.sum(), a)[0]


@inductor
def test_inductor_leaves_cdist_and_inverse_to_the_dispatcher():
    from torch._inductor.utils import run_and_get_code

    _, code = run_and_get_code(with_gradient, torch.compile(distances_and_inverse), torch.eye(3)[None])
    assert all(f"aten.{op}.default(" in "".join(code) for op in ("_cdist_forward", "_cdist_backward", "linalg_inv_ex"))


class EveryHook(nn.Module):
    def forward(self, x, ids):
        loss = F.cross_entropy(F.embedding(ids, x), ids) + F.one_hot(ids, 3).sum() + torch.linalg.inv(x).sum()
        image = F.interpolate(F.avg_pool2d(x[None, None], 2, 1, 1), scale_factor=2.0, mode="bilinear")
        loss = (
            loss
            + F.layer_norm(image, image.shape[-1:]).softmax(1).cumsum(1).sum()
            + F.adaptive_avg_pool2d(image, 3).sum()
        )
        return loss + torch.cdist(x, x, p=1).sum() + F.scaled_dot_product_attention(*[x[None, None]] * 3).sum()


@inductor
@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_the_same_graph(strict, device):
    def graphs():
        program = torch.export.export(EveryHook(), (torch.eye(3).to(device), torch.arange(3).to(device)), strict=strict)
        return [[str(node.target) for node in each.graph.nodes] for each in (program, program.run_decompositions())]

    plain = graphs()
    torchguard.enable()
    assert graphs() == plain


@since(2, 14)
def test_ahead_of_time_compilation_gains_no_op(monkeypatch):
    from torch._inductor import graph

    class Lookup(nn.Module):
        def forward(self, x, i):
            return x[i] + 1

    def lowered(compile):
        def stop(self, *_):
            raise SystemExit(self.module.code)

        monkeypatch.setattr(graph.GraphLowering, "run", stop)
        with pytest.raises(SystemExit) as caught, torch._inductor.config.patch(force_disable_caches=True):
            compile(Lookup(), (torch.ones(2), torch.tensor([0])))
        return str(caught.value)

    torchguard.enable()
    assert "torchguard" in lowered(lambda model, inputs: torch.compile(model)(*inputs))
    assert "torchguard" not in lowered(
        lambda model, inputs: torch._inductor.aot_compile(torch.export.export(model, inputs).module(), inputs)
    )
