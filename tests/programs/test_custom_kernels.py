"""Programs that leave `check_indices` in, as a library with a kernel of its own would."""

import io

import pytest
import torch
from torch import nn

import torchguard

from .rows import CPU, RUNS_EAGERLY, TRACES_UNDER_A_MODE, correct_program
from .test_distributed import mesh, process_group
from .test_tracing import TRACING, has_torchscript, ops_of
from .training import descend


def lookup(table, ids):
    torchguard.check_indices(ids, table.shape[0], name="ids")
    return table[ids].square().sum()


class Lookup(nn.Module):
    def forward(self, table, ids):
        return lookup(table, ids)


class LookupFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids):
        ctx.save_for_backward(table, ids)
        return lookup(table, ids)

    @staticmethod
    def backward(ctx, gradient):
        table, ids = ctx.saved_tensors
        torchguard.check_indices(ids, table.shape[0])
        return torch.zeros_like(table).index_add(0, ids, 2 * gradient * table[ids]), None


FORMS = {"function": lookup, "autograd_function": lambda table, ids: LookupFunction.apply(table, ids)}


@correct_program(cases=FORMS)
def test_eager(run, loss_of):
    table = run.leaf(5, 2)
    descend(run, loss_of(table, run.ids(5, 3)), table)


@correct_program(
    since=(2, 4),
    devices=CPU,
    cases={f"{name}-{backend}": (form, backend) for name, form in FORMS.items() for backend in ("eager", "aot_eager")},
    modes_since=TRACES_UNDER_A_MODE,
    may_say=RUNS_EAGERLY,
)
def test_compiled(run, case):
    form, backend = case
    loss_of = torch.compile(form, backend=backend, fullgraph=True, dynamic=True)
    for rows in (5, 7):
        table = run.leaf(rows, 2)
        descend(run, loss_of(table, run.ids(rows, 3)), table)


TRANSFORMS = {
    "grad": lambda table, ids: torch.func.grad(lookup)(table, ids),
    "vmap": lambda table, ids: torch.vmap(lookup, (None, 0))(table, ids.repeat(2, 1)),
    "vmap_of_grad": lambda table, ids: torch.vmap(torch.func.grad(lookup), (None, 0))(table, ids.repeat(2, 1)),
    # The values are valid only once the write through the view has been applied.
    "functionalize": lambda table, ids: torch.func.functionalize(after_a_write)(table, ids + 100),
}


def after_a_write(table, ids):
    ids = ids.clone()
    ids.view(-1).sub_(100)
    return lookup(table, ids)


@correct_program(since=(2, 4), cases=TRANSFORMS)
def test_a_transform(run, transform):
    return transform(run.randn(5, 2), run.ids(5, 3))


@correct_program(since=(2, 4), cases={"strict": True, "not_strict": False}, may_say=RUNS_EAGERLY)
def test_export(run, strict):
    arguments = run.randn(5, 2), run.ids(5, 3)
    exported = torch.export.export(Lookup(), arguments, strict=strict)
    return ops_of(exported.graph), exported.module()(*arguments)


@correct_program(since=(2, 4), cases=TRACING, modes_since=TRACES_UNDER_A_MODE)
def test_make_fx(run, options):
    from torch.fx.experimental.proxy_tensor import make_fx

    return ops_of(make_fx(lookup, **options)(run.randn(5, 2), run.ids(5, 3)).graph)


@correct_program(since=(1, 10))
def test_fx(run):
    from torch.fx import symbolic_trace

    return symbolic_trace(Lookup()).code


@has_torchscript
@correct_program()
def test_jit_trace(run):
    traced = torch.jit.trace(Lookup(), (run.randn(5, 2), run.ids(5, 3)))
    torch.jit.save(traced, io.BytesIO())
    graph = traced.inlined_graph  # on old torch, its nodes do not keep it alive
    return [node.kind() for node in graph.nodes()]


@correct_program(since=(2, 4), devices=CPU)
def test_a_traced_size_for_constant_values(run):
    ids = run.ids(5, 3)

    def check(table):
        torchguard.check_indices(ids, table.shape[0])
        return table * 2

    return torch.fx.symbolic_trace(check)(run.randn(5, 2))


@correct_program(since=(2, 4), devices=CPU, may_crash=True)
def test_tensors_without_values(run):
    with torch._subclasses.FakeTensorMode():
        fake = lookup(torch.ones(5, 2), torch.full((3,), 9))
    return fake, lookup(torch.ones(5, 2, device="meta"), torch.full((3,), 9, device="meta"))


@correct_program(since=(2, 4))
def test_a_dispatch_mode_sees_nothing_of_the_check(run):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    seen, table, ids = [], run.randn(5, 2), run.ids(5, 3)
    with Seen():
        lookup(table, ids)
    return seen


@pytest.mark.slow
@correct_program(since=(2, 5), devices=CPU, may_crash=True)
def test_dtensor(run):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    with process_group():
        ranks = mesh()
        table = distribute_tensor(run.randn(5, 2), ranks, [Replicate()])
        run.record(lookup(table, distribute_tensor(run.ids(5, 3), ranks, [Shard(0)])).full_tensor())
