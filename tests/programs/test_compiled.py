"""torch.compile, and the higher-order ops, which compile their functions even in eager code."""

import pytest
import torch
from torch.nn import functional

from .rows import CPU, RUNS_EAGERLY, TRACES_UNDER_A_MODE, correct_program
from .training import Classifier, descend, train

COMPILED = {"may_say": RUNS_EAGERLY, "tolerance": 1e-5}


@correct_program(since=(2, 4), modes_since=TRACES_UNDER_A_MODE, **COMPILED)
def test_aot_eager(run):
    model = run.place(Classifier())
    return train(run, model, torch.compile(model, backend="aot_eager", fullgraph=True))


@correct_program(since=(2, 4), devices=CPU, modes_since=TRACES_UNDER_A_MODE, **COMPILED)
def test_dynamic_shapes_and_a_graph_break(run):
    @torch.compile(backend="aot_eager", dynamic=True)
    def lookup(table, ids):
        rows = table[ids]
        torch._dynamo.graph_break()
        return rows.square().sum()

    table = run.leaf(10, 2)
    for count in (3, 5):
        descend(run, lookup(table, run.ids(10, count)), table)


@correct_program(since=(2, 4), devices=CPU, **COMPILED)
def test_a_compiled_step_with_its_loader_and_optimizer(run):
    table = torch.nn.Parameter(run.randn(10, 2))
    optimizer = torch.optim.SGD([table], lr=0.1)

    @torch.compile(backend="eager")
    def step(batches):
        table[next(batches)].square().sum().backward()
        optimizer.step()

    step(iter(torch.utils.data.DataLoader(range(10), 4)))
    return table


@pytest.mark.slow
@correct_program(since=(2, 4), devices=CPU, **COMPILED)
def test_inductor(run):
    @torch.compile(fullgraph=True)
    def loss_of(table, ids, labels):
        return functional.cross_entropy(functional.embedding(ids, table), labels)

    table = run.leaf(10, 3)
    descend(run, loss_of(table, run.ids(10, 4), run.ids(3, 4)), table)


@correct_program(since=(2, 6), devices=CPU, may_crash=True, **COMPILED)
def test_cond(run):
    x, ids = run.leaf(5), run.ids(5, 3)
    chosen = torch.cond(x.sum() > 0, lambda x: x.gather(0, ids).sin(), lambda x: x.gather(0, ids).cos(), (x,))
    descend(run, chosen.sum(), x)


@correct_program(since=(2, 4), devices=CPU, may_say=RUNS_EAGERLY)
def test_while_loop(run):
    from torch._higher_order_ops.while_loop import while_loop

    order, start = torch.randperm(5), (torch.tensor(0), run.randn(5))
    return list(while_loop(lambda count, _: count < 3, lambda count, x: (count + 1, x[order] * 2), start))


@pytest.mark.slow
@correct_program(since=(2, 10), devices=CPU, **COMPILED)
def test_scan(run):
    from torch._higher_order_ops.scan import scan

    order, steps = torch.randperm(5), run.leaf(3, 5)
    last, outputs = scan(lambda state, x: (state.gather(0, order) + x, state * x), run.randn(5), steps)
    descend(run, last.sum() + outputs.sum(), steps)


@pytest.mark.slow
@correct_program(since=(2, 6), devices=CPU, **COMPILED)
def test_flex_attention(run):
    from torch.nn.attention.flex_attention import flex_attention

    x, bias = run.randn(1, 2, 4, 16), run.randn(4)
    return flex_attention(x, x, x, lambda score, batch, head, query, key: score + bias[key])


@correct_program(since=(2, 6), devices=CPU, **COMPILED)
def test_a_stance_of_the_programs_own(run):
    x = run.leaf(3)
    with torch.compiler.set_stance("default"):
        descend(run, torch.compile(lambda x: x.sin().sum(), backend="aot_eager", fullgraph=True)(x), x)


@correct_program(since=(2, 6), devices=CPU)
def test_dynamos_own_export(run):
    x = run.randn(3)
    return torch._dynamo.export(lambda x: x.sin() + 1)(x).graph_module(x)
