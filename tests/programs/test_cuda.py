"""CUDA graphs, streams, pinned memory and grouped matmuls."""

import functools

import pytest
import torch
from torch.nn import functional

from ..support import ON_STAND_IN
from .rows import CUDA, RUNS_EAGERLY, correct_program
from .training import Classifier, batch, descend, train


@functools.lru_cache(maxsize=None)
def side_stream():
    """One for all runs, because cuBLAS never frees the workspace of a stream."""
    return torch.cuda.Stream()


def lookup(run):
    """A step whose ids come straight from the host, so that it needs no computed values."""
    table, ids, output = run.randn(10, 4), run.ids(10, 3), run.randn(3, 4)
    return lambda: output.copy_(functional.embedding(ids, table))


def captured(step, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        output = step()
    return graph, output


@correct_program(since=(2, 4), devices=CUDA, may_crash=True, with_values=False)
def test_the_first_captures_of_a_process_in_a_reused_pool(run):
    step, pool = lookup(run), torch.cuda.graph_pool_handle()
    step()
    for _ in range(2):
        graph, output = captured(step, pool=pool)
        graph.replay()
        run.record(output)
        del graph


@correct_program(since=(2, 4), devices=CUDA)
def test_replays_with_new_ids(run):
    table, ids = run.randn(10, 4), run.ids(10, 3)
    graph, output = captured(lambda: functional.embedding(ids, table).softmax(1))
    for _ in range(2):
        ids.copy_(run.ids(10, 3))
        graph.replay()
        run.record(output)


@correct_program(since=(2, 4), devices=CUDA)
def test_capturing_a_whole_training_step(run):
    model, (ids, labels) = run.place(Classifier()), batch(run)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(ids), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    warm_up = side_stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        step()
    torch.cuda.current_stream().wait_stream(warm_up)
    graph, loss = captured(step)
    graph.replay()
    return loss, model


@correct_program(since=(2, 4), devices=CUDA, may_crash=True)
def test_falling_back_when_a_step_cannot_be_captured(run):
    labels = run.ids(3, 4)
    try:
        captured(lambda: functional.one_hot(labels))  # it has to read the largest label
    except RuntimeError as error:
        return type(error).__name__, str(error), functional.one_hot(labels)
    raise AssertionError("the capture should have failed")


@correct_program(since=(2, 4), devices=CUDA)
def test_training_on_a_side_stream(run):
    model, stream = run.place(Classifier()), side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result = train(run, model)
    torch.cuda.current_stream().wait_stream(stream)
    return result


@correct_program(since=(2, 4), devices=CUDA)
def test_prefetching_pinned_batches_on_a_side_stream(run):
    stream = side_stream()

    def prefetched():
        for _ in range(3):
            pinned = run.follow([tensor.cpu().pin_memory() for tensor in batch(run)])
            with torch.cuda.stream(stream):
                tensors = [tensor.cuda(non_blocking=True) for tensor in pinned]
            torch.cuda.current_stream().wait_stream(stream)
            for tensor in tensors:
                tensor.record_stream(torch.cuda.current_stream())
            yield tensors

    return train(run, run.place(Classifier()), batches=prefetched())


@correct_program(since=(2, 4), devices=CUDA)
def test_a_step_that_forbids_waits(run):
    table, ids = run.leaf(10, 4), run.ids(10, 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        table.index_select(0, ids).sum().backward()
        torch.optim.SGD([table], lr=0.1).step()
        return table, torch.cuda.get_sync_debug_mode()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@correct_program(since=(2, 4), devices=CUDA)
def test_a_model_on_both_devices(run):
    table, weight = torch.randn(10, 4, requires_grad=True), run.leaf(4, 4)
    ids = torch.tensor([1, 3, 0])
    descend(run, (table[ids].cuda() @ weight[ids].t()).sum(), table, weight)


@pytest.fixture
def two_cards():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second card")


@pytest.mark.usefixtures("two_cards")
@correct_program(since=(2, 4), devices=CUDA)
def test_a_model_split_over_two_cards(run):
    table, weight = run.leaf(10, 4), run.randn(4, 3).to("cuda:1").requires_grad_()
    logits = table[run.ids(10, 5)].to("cuda:1") @ weight
    descend(run, functional.cross_entropy(logits, run.ids(3, 5).to("cuda:1")), table, weight)
    return torch.cuda.current_device()


@pytest.fixture
def hopper(monkeypatch):
    """The stand-in reads its capability when the process starts."""
    monkeypatch.setenv("DRYGPU_CAPABILITY", "90")
    if not ON_STAND_IN and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("grouped matmuls have their own kernel from Hopper on")


@pytest.mark.usefixtures("hopper")
@correct_program(since=(2, 9), devices=CUDA, may_crash=True, may_say=RUNS_EAGERLY)
def test_experts_with_groups_of_uneven_sizes(run):
    def experts(tokens, weights, offsets):
        return torch._grouped_mm(tokens, weights.transpose(1, 2), offsets)

    offsets = run.place(torch.tensor([5, 8, 11]).cumsum(0).int())
    for forward in (experts, torch.compile(experts, backend="aot_eager")):
        tokens, weights = run.leaf(24, 16, dtype=torch.bfloat16), run.leaf(3, 32, 16, dtype=torch.bfloat16)
        gradient = run.randn(24, 32, dtype=torch.bfloat16)
        forward(tokens, weights, offsets).backward(gradient)
        run.record([tokens, weights])
    return torch._grouped_mm(gradient.t(), tokens.detach(), offsets)  # the weights' gradient, by hand


@correct_program(since=(2, 4), devices=CUDA, with_values=False)
def test_trying_again_after_a_lack_of_memory(run):
    table = run.leaf(10, 4)
    for size in (2**40, 2**39, 8):
        try:
            loss = table[run.ids(10, 3)].sum() + table.new_zeros(size).sum()
        except torch.cuda.OutOfMemoryError as error:
            run.record(str(error).partition(" GPU")[0])
    descend(run, loss, table)
