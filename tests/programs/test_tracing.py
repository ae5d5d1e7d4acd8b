"""Programs that trace a model, or run it on tensors that hold no values."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional

from .rows import CPU, RUNS_EAGERLY, TRACES_UNDER_A_MODE, correct_program
from .training import Classifier, batch, train


def ops_of(graph):
    """The guard must leave nothing of its own in a graph."""
    return [str(node.target) for node in graph.nodes]


@correct_program(since=(2, 4), cases={"strict": True, "not_strict": False}, may_say=RUNS_EAGERLY)
def test_export(run, strict):
    exported = torch.export.export(run.place(Classifier()), batch(run)[:1], strict=strict)
    return ops_of(exported.graph), train(run, exported.module())


@correct_program(since=(2, 4), devices=CPU, may_say=RUNS_EAGERLY)
def test_export_with_a_dynamic_batch(run):
    class Lookup(nn.Module):
        def forward(self, table, ids):
            return table[ids].cumsum(0)

    table, shapes = run.randn(10, 2), (None, {0: torch.export.Dim("batch")})
    exported = torch.export.export(Lookup(), (table, run.ids(10, 4)), dynamic_shapes=shapes, strict=False)
    return ops_of(exported.graph), exported.module()(table, run.ids(10, 7))


TRACING = {
    "real": {},
    "fake": {"tracing_mode": "fake"},
    "symbolic": {"tracing_mode": "symbolic"},
    "pre_dispatch": {"pre_dispatch": True},
}


@correct_program(since=(2, 4), cases=TRACING, modes_since=TRACES_UNDER_A_MODE)
def test_make_fx(run, options):
    from torch.fx.experimental.proxy_tensor import make_fx

    def loss_of(table, ids):
        return functional.nll_loss(functional.embedding(ids, table).log_softmax(1), ids)

    table, ids = run.leaf(4, 4), run.ids(4, 3)
    graph = make_fx(loss_of, **options)(table, ids)
    graph(table, ids).backward()
    return ops_of(graph.graph), table


@correct_program(since=(2, 4), modes_since=TRACES_UNDER_A_MODE)
def test_make_fx_of_a_whole_step(run):
    from torch.fx.experimental.proxy_tensor import make_fx

    def step(table, ids):
        table[ids].sum().backward()
        torch.optim.SGD([table], lr=0.1, foreach=False).step()
        return table.grad

    return ops_of(make_fx(step)(run.leaf(4, 4), run.ids(4, 3)).graph)


def step_without_values(device):
    with torch.device(device):
        model, ids = Classifier(), torch.zeros(4, 5, dtype=torch.long)
    optimizer = torch.optim.Adam(model.parameters())
    loss = functional.cross_entropy(model(ids), ids[:, 0])
    loss.backward()
    optimizer.step()
    return loss, model


@correct_program(since=(2, 4), may_crash=True)
def test_a_step_on_fake_tensors(run):
    with torch._subclasses.FakeTensorMode():
        return step_without_values(run.device)


@correct_program(since=(2, 4), devices=CPU, may_crash=True)
def test_fake_tensors_outside_their_mode(run):
    mode = torch._subclasses.FakeTensorMode()
    table, ids = mode.from_tensor(run.leaf(4, 4)), mode.from_tensor(run.ids(4, 3))
    table[ids].sum().backward()
    torch.optim.SGD([table], lr=0.1).step()
    return table


@correct_program(since=(2, 4), devices=CPU)
def test_a_step_on_meta_tensors(run):
    return step_without_values("meta")


@correct_program(since=(2, 4))
def test_a_model_made_on_meta_and_loaded(run):
    with torch.device("meta"):
        model = Classifier()
    model.load_state_dict(run.place(Classifier()).state_dict(), assign=True)
    return train(run, model)


@correct_program(since=(1, 10))
def test_fx(run):
    from torch.fx import symbolic_trace

    traced = symbolic_trace(run.place(Classifier()))
    return traced.code, train(run, traced)


has_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


@has_torchscript
@correct_program()
def test_torchscript(run):
    return train(run, torch.jit.script(run.place(Classifier())))


@has_torchscript
@correct_program()
def test_jit_trace_saved_and_loaded(run):
    traced, file = torch.jit.trace(run.place(Classifier()), batch(run)[:1]), io.BytesIO()
    torch.jit.save(traced, file)
    file.seek(0)
    graph = traced.inlined_graph
    return [node.kind() for node in graph.nodes()], train(run, torch.jit.load(file))
