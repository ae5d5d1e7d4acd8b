"""Distributed training, on one rank."""

import contextlib
import itertools
import tempfile

import torch
from torch import distributed

from .rows import CPU, correct_program
from .training import Classifier, descend, train


@contextlib.contextmanager
def process_group():
    with tempfile.TemporaryDirectory() as folder:
        store = distributed.FileStore(f"{folder}/store", 1)
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            yield
        finally:
            distributed.destroy_process_group()


_mesh_numbers = itertools.count()


def mesh():
    """With a new name, or DTensor would reuse the plain run's plans instead of making them under the guard."""
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (1,), mesh_dim_names=(f"ranks{next(_mesh_numbers)}",))


DDP_OPTIONS = {
    "usual": {},
    "bucket_views": {"gradient_as_bucket_view": True},
    "unused_parameters": {"find_unused_parameters": True},
    "static_graph": {"static_graph": True},
}


@correct_program(since=(2, 4), devices=CPU, cases=DDP_OPTIONS)
def test_ddp(run, options):
    with process_group():
        run.record(train(run, torch.nn.parallel.DistributedDataParallel(Classifier(), **options)))


@correct_program(since=(2, 6), devices=CPU, may_crash=True)
def test_fsdp2_with_adam(run):
    from torch.distributed.fsdp import fully_shard

    with process_group():
        model, ranks = Classifier(), mesh()
        for part in (model.embedding, model):
            fully_shard(part, mesh=ranks)
        run.record(train(run, model, optimizer=torch.optim.Adam(model.parameters())))


@correct_program(since=(2, 5), devices=CPU, may_crash=True)
def test_dtensor_with_adam(run):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    with process_group():
        ranks = mesh()
        table = torch.nn.Parameter(distribute_tensor(run.randn(10, 4), ranks, [Shard(1)]))
        ids = distribute_tensor(run.ids(10, 3), ranks, [Replicate()])
        optimizer = torch.optim.Adam([table], foreach=True)
        torch.nn.functional.embedding(ids, table).square().sum().backward()
        torch.nn.utils.clip_grad_norm_([table], 1.0)
        optimizer.step()
        run.record([table, optimizer])


@correct_program(since=(2, 4), devices=CPU)
def test_a_collective_whose_result_is_awaited_on_first_use(run):
    from torch.distributed import _functional_collectives

    with process_group():
        table = run.leaf(10, 4)
        ids = _functional_collectives.all_reduce(run.ids(10, 3), "sum", distributed.group.WORLD)
        descend(run, table[ids].sum(), table)


@correct_program(since=(2, 4), devices=CPU)
def test_ranks_that_are_only_pretended(run):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        run.record(train(run, Classifier()))
    finally:
        distributed.destroy_process_group()
