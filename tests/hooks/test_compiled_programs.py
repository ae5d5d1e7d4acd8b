"""Correct compiled programs that a check could break."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torchguard
from torchguard.runtime import internals

from ..support import ON_A_CARD, RELEASE, USES_INDUCTOR, assert_close, output_of, refusal, since

pytestmark = USES_INDUCTOR
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_CARD)])


def as_without_the_guard(program):
    expected = program()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with torchguard.guard() as report, torch._inductor.config.patch(force_disable_caches=True):
        for actual, wanted in zip(program(), expected):
            assert_close(actual, wanted)
    return report


@since(2, 9)
@each_device
def test_flex_attention_with_a_bias_table_and_a_document_mask(device):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, slopes = torch.randn(1, 2, 128, 16, device=device, requires_grad=device == "cuda"), torch.randn(2, device=device)
    document = torch.arange(128, device=device) // 50

    def program():
        mask = create_block_mask(lambda b, h, i, j: document[i] == document[j], None, None, 128, 128, device=device)
        out = torch.compile(flex_attention)(q, q, q, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask)
        return [out, *(torch.autograd.grad(out.sum(), q) if q.requires_grad else ())]

    assert list(as_without_the_guard(program).unchecked) == ["the function inside a compiled flex_attention"]


def higher_order_ops():
    from torch._higher_order_ops import while_loop

    yield "cond", True, lambda x, i: torch.cond(x.sum() > 0, lambda x, i: x[i] * 2, lambda x, i: x[i] * 3, (x, i))
    yield "checkpoint", True, lambda x, i: checkpoint(lambda x: x[i].sin(), x, use_reentrant=False)

    def loop(x, i):
        start = torch.zeros((), dtype=torch.long), x.detach()[:2].clone()
        return while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y + x.detach()[i]), start)[1]

    yield "while_loop", True, loop
    if RELEASE >= (2, 9):
        from torch._higher_order_ops import associative_scan, foreach_map, map, scan

        region = torch.compiler.nested_compile_region(lambda x, i: x[i].cos())
        yield "invoke_subgraph", True, lambda x, i: region(x, i) + region(x * 2, i)
        yield "map", True, lambda x, i: map(lambda row, i: row[i] * 2, x.detach(), i)
        yield "scan", True, lambda x, i: scan(lambda c, row: (c + row[i], c * 2), torch.zeros(2), x.detach())[1]
        yield (
            "associative_scan",
            False,
            lambda x, i: associative_scan(lambda a, b: a + b, x.detach(), 0, combine_mode="generic"),
        )
        yield "foreach_map", False, lambda x, i: foreach_map(lambda y: y * 2, [x.detach()])[0]


@pytest.mark.parametrize(
    "name", ["cond", "checkpoint", "while_loop", "invoke_subgraph", "map", "scan", "associative_scan", "foreach_map"]
)
def test_higher_order_ops(name):
    found = {each[0]: each[1:] for each in higher_order_ops()}
    if name not in found:
        pytest.skip("this torch lacks it")
    has_an_index, function = found[name]
    x = torch.rand(3, 3, requires_grad=True)

    def program():
        out = torch.compile(function, fullgraph=True)(x, torch.tensor([0, 2]))
        return [out, *(torch.autograd.grad(out.sum(), x) if out.requires_grad else ())]

    assert bool(as_without_the_guard(program).checks.get("index")) == has_an_index
    if has_an_index:
        assert refusal(torch.compile(function, fullgraph=True), x, torch.tensor([0, 5])).value == 5


def relative_bias(table, pos):
    return table[(pos[:, None] - pos).clamp(-128, 128) + 128].sum(1)


@pytest.mark.parametrize("length, dynamic, is_checked", [(10240, False, False), (64, True, False), (64, False, True)])
def test_a_large_fused_index_is_not_stored(length, dynamic, is_checked):
    from torch._inductor.utils import run_and_get_code

    report = torchguard.enable()
    _, (code,) = run_and_get_code(torch.compile(relative_bias, dynamic=dynamic), torch.rand(257), torch.arange(length))
    assert any("empty_strided" in line and "int64" in line for line in code.splitlines()) == is_checked
    assert bool(report.checks) == is_checked
    if RELEASE >= (2, 9):  # older ones drop an op whose result is unused, and with it the count
        assert bool(report.unchecked) != is_checked


def test_a_large_index_that_is_in_memory_is_checked():
    edges = torch.zeros(2, 2**19, dtype=torch.long)
    edges[1, -1] = 3
    gather = torch.compile(lambda x, edges: x.gather(0, edges[1][:, None].expand(-1, 4)).sum())
    assert refusal(gather, torch.rand(3, 4), edges).position == (2**19 - 1, 0)


@since(2, 10)
def test_a_saved_function_loads_with_the_guard_and_without(tmp_path):
    code = f"""
        import sys, torch, torchguard
        def lookup(x, i):
            return x[i] + 1
        arguments = torch.ones(2), torch.tensor([1])
        torch._dynamo.config.enable_aot_compile = True
        if SAVES:
            report = torchguard.enable()
            compiled = torch.compile(lookup, fullgraph=True).aot_compile((arguments, {{}}))
            compiled.save_compiled_function({str(tmp_path / "f")!r})
            print(*report.unchecked)
        else:
            for _ in range(2):
                print(torch.compiler.load_compiled_function(open({str(tmp_path / "f")!r}, "rb"))(*arguments).item())
                torchguard.enable()
    """
    assert "compiled to be saved" in output_of(code.replace("SAVES", "True"))
    assert output_of(code.replace("SAVES", "False")).split() == ["2.0", "2.0"]


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("as_decorator", [True, False])
def test_pausing_inside_a_compiled_function(fullgraph, as_decorator):
    decorated = torchguard.paused()(lambda x, i: x.index_select(0, i))

    def step(x, i):
        if as_decorator:
            return decorated(x, i) + x.gather(0, i)
        with torchguard.paused():
            y = x.index_select(0, i)
        return y + x.gather(0, i)

    report = torchguard.enable()
    assert torch.compile(step, fullgraph=fullgraph)(torch.ones(2), torch.tensor([1])).item() == 2
    can_pause = RELEASE >= (2, 10) or not fullgraph
    assert set(report.checks) == ({"gather"} if can_pause else {"gather", "index_select"})


def test_a_guard_block_inside_a_whole_graph_compiles_and_says_that_it_does_nothing(caplog):
    def step(x, i):
        with torchguard.guard():
            return x[i] + 1

    assert torch.compile(step, fullgraph=True)(torch.ones(2), torch.tensor([1])).item() == 2
    assert caplog.text.count("has no effect in a fullgraph=True function") == 1


@pytest.mark.parametrize("name", ["GRAPH_PASSES", "JOINT_PASSES", "CACHE_KEY", "DECOMPOSITION"])
def test_a_renamed_private_name_leaves_code_unchecked_and_says_so_once(name, monkeypatch, caplog):
    from torchguard.hooks import inductor

    module, _ = known = getattr(internals.inductor, name)
    renamed = {(module, "renamed") if key == known else key: wrapper for key, wrapper in inductor._WRAPPERS.items()}
    monkeypatch.setattr(inductor, "_WRAPPERS", renamed)
    for _ in range(2):
        torchguard.uninstall()
        report = torchguard.enable()
        assert torch.compile(lambda x, i: x[i] + 1)(torch.ones(2), torch.tensor([1])).item() == 2
    assert not report.checks and caplog.text.count("Inductor is not as torchguard knows it") == 1


@pytest.mark.parametrize("step", ["tracing.take_apart", "placement._chain", "tracing.call_sites_digest"])
def test_a_fault_of_ours_while_compiling_leaves_the_program_running(step, monkeypatch, guards_own_errors):
    monkeypatch.setattr(f"torchguard.hooks.inductor.{step}", lambda *_: 1 / 0)
    report = torchguard.enable()
    with torch._inductor.config.patch(force_disable_caches=step != "tracing.call_sites_digest", fx_graph_cache=True):
        assert torch.compile(lambda x, i: x[i] + 1)(torch.ones(2), torch.tensor([1])).item() == 2
    assert guards_own_errors == {"adding checks to a compiled graph"} and report.unchecked


def test_the_wrapped_functions_compile_as_before():
    def step(x):
        torch._assert_async(x.sum() > 0, "positive")
        return F.layer_norm(x, (2,)).sum() + x.sum()

    torchguard.enable()
    assert torch.compile(step, fullgraph=True)(torch.ones(2)).item() == 2


def test_a_graph_that_was_compiled_under_skip_is_checked_later(tmp_path):
    code = """
        import torch, torchguard
        torchguard.enable(skip=SKIP)
        encode = torch.compile(lambda labels: torch.nn.functional.one_hot(labels, 3))
        encode(torch.tensor([0, 1]))
        for settings in ({"skip": SKIP}, {}):
            with torchguard.guard(**settings) as report:
                encode(torch.tensor([0, 1]))
            print(report.checks.get("one_hot", 0))
    """
    printed = [
        output_of(code.replace("SKIP", skip), TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for skip in ("'indexing'", "()")
    ]
    assert [counts.split() for counts in printed] == [["0", "1"], ["1", "1"]]
