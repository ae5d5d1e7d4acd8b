"""`wait=False`, and CUDA graphs: the kernel runs, and the guard explains its assert afterwards."""

import contextlib
import gc
import threading
import tracemalloc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchguard
from torchguard import hooks
from torchguard.checks import enforcing, ring
from torchguard.checks.recorder import recorder

from ..cases import each_case, prepare
from ..support import ON_STAND_IN, RELEASE, before, empty, raises_plainly, refusal, settle, since

pytestmark = [pytest.mark.cuda]
new = since(2, 4)


def gpu(*values):
    return torch.tensor(values).cuda()


def lost(step):
    with pytest.raises(torchguard.KernelError) as caught, torchguard.guard(wait=False):
        step()
        settle()
    assert not isinstance(caught.value, torchguard.InvalidInputError)
    assert "CUDA error" in str(caught.value.__cause__)
    return str(caught.value)


def always_syncs(case):
    if case.rule == "grouped_mm":
        return torch.cuda.get_device_capability()[0] not in (9, 10)
    return any(rule.name == case.rule and rule.always_syncs for rule in hooks.active_rules() if rule.checks_values)


@before(2, 4)
def test_old_torch_says_what_it_needs():
    for function in (torchguard.enable, torchguard.guard):
        with pytest.raises(RuntimeError, match="wait=False needs torch 2.4 or later"):
            function(wait=False)


@new
@pytest.mark.loses_context
@each_case
def test_nothing_that_waiting_refuses_passes_in_silence(case, gpu_values):
    expected = str(refusal(prepare(case, case.bad, "cuda")[0])).splitlines()[:2]
    call, _ = prepare(case, case.bad, "cuda")
    if always_syncs(case) or case.form == "no offsets":
        with torchguard.guard(wait=False), pytest.raises(torchguard.InvalidInputError):
            call()
    elif case.bad == 2**32 + 1 and not ON_STAND_IN:
        pytest.skip("the kernel cuts this to 32 bits, which a later test takes")
    else:
        message = lost(call)
        assert message.splitlines()[:2] == expected and "called  tests/" in message and "must be restarted" in message


@new
@each_case
def test_a_good_call_gains_no_wait_and_is_the_same(case, gpu_values, stand_in):
    def run():
        torch.manual_seed(1)
        call, _ = prepare(case, case.good, "cuda")
        with stand_in.measure() as seen:
            result = call()
        return result, seen.stream_waits + seen.event_waits

    expected, plain = run()
    with torchguard.guard(wait=False) as report:
        result, waits = run()
    assert torch.equal(result, expected) and report.checks[case.rule]
    assert waits - plain == sum(report.wait_sites.values()) == always_syncs(case)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"wte": nn.Embedding(100, 4)})

    def forward(self, ids):
        return self.parts.wte(ids)


@new
@pytest.mark.loses_context
def test_the_message_is_the_one_that_waiting_gives(gpu_values):
    model, ids = Model().cuda(), gpu([1, 2], [100, 101])

    def step():
        model(ids)

    waited = str(refusal(step))
    assert "Model.parts.wte" in waited and "needs 102 rows" in waited
    assert lost(step).startswith(waited + "\n  Nothing waited for this check")


@new
@pytest.mark.loses_context
def test_the_first_bad_record_is_blamed_and_no_stale_or_refused_one(gpu_values, monkeypatch):
    monkeypatch.setattr(recorder.ring(0), "most_slots", 2)
    small, large = empty(3, 2), empty(100, 2)
    good, wide, bad, worse = gpu(0, 1), gpu(90, 91), gpu(0, 7), gpu(8, 8)
    assert refusal(F.embedding, worse, small).value == 8

    def step():
        for _ in range(3 * ring.SEGMENTS):  # so that every slot holds 90, which is stale but would be bad for `small`
            large[wide]
        with raises_plainly("shape mismatch"):
            small[worse] = empty(5, 5)
        small[good], small[bad], small[worse], small[good]

    assert lost(step).startswith("x[...]: index[1] is 7")


@new
def test_records_do_not_prompt_the_garbage_collector(gpu_values, stand_in):
    table, index = empty(3, 2), gpu(0, 1)

    def collections(calls):
        gc.collect()
        before = gc.get_stats()[0]["collections"]
        for _ in range(calls):
            table[index]
        return gc.get_stats()[0]["collections"] - before

    with torchguard.guard(wait=False):
        assert collections((ring.SEGMENTS + 1) * ring.SLOTS_PER_SEGMENT) > 0  # while the ring fills
        assert collections(4 * ring.SLOTS_PER_SEGMENT) == 0


@new
def test_a_context_that_died_of_something_else(gpu_values, stand_in, monkeypatch):
    monkeypatch.setattr(recorder.ring(0), "most_slots", 2)
    small, large, good, wide = empty(3, 2), empty(100, 2), gpu(0, 1), gpu(90, 91)

    def step():
        for _ in range(3 * ring.SEGMENTS):
            large[wide]
        stand_in.fail_assert()
        small[good]  # its copy never runs, and its slot held 90

    message = lost(step)
    assert "were all valid" in message and "--locate" in message


@new
@pytest.mark.loses_context
def test_a_default_block_keeps_the_raw_error_and_explains_in_its_note(gpu_values):
    x, bad = empty(3), gpu(7)
    with raises_plainly("device-side assert") as caught, torchguard.guard():
        with torchguard.guard(wait=False):
            x[bad]
        settle()
    assert "torchguard: x[...]: index[0] is 7" in "\n".join(
        [str(caught.value), *getattr(caught.value, "__notes__", ())]
    )


@new
@pytest.mark.loses_context
def test_the_next_guarded_call_explains_and_so_does_each_one_after_it(gpu_values):
    x, good, bad = empty(3), gpu(0), gpu(7)
    torchguard.enable(wait=False)
    x[bad]
    with raises_plainly():
        settle()
    for _ in range(3):
        with pytest.raises(torchguard.KernelError, match=r"index\[0\] is 7"):
            x[good]


@new
@each_case
def test_it_is_explained_too_if_the_assert_arrives_at_once(case, gpu_values, stand_in):
    if always_syncs(case) or case.form == "no offsets":
        pytest.skip("it is refused")
    headline = str(refusal(prepare(case, case.bad, "cuda")[0])).splitlines()[0]
    call, _ = prepare(case, case.bad, "cuda")
    with stand_in.lagging(False):
        assert lost(call).startswith(headline)


@new
@pytest.mark.loses_context
@pytest.mark.parametrize("value", [255, -1])
def test_a_large_mask_is_named_from_its_extremes(value, gpu_values):
    mask = torch.zeros(2, 256, 256, dtype=torch.long)
    mask[0, 0, :9], mask[1, 200, 7] = -100, value
    logits, mask = empty(2, 21, 256, 256), mask.cuda()
    message = lost(lambda: F.cross_entropy(logits, mask))
    assert message.startswith(f"cross_entropy: target[1, 200, 7] is {value}, but the logits have 21 classes")
    assert "only the extremes were recorded" in message and "replace it with -100" in message


@new
@pytest.mark.loses_context
def test_another_thread_on_a_side_stream(gpu_values):
    x, bad = empty(3), gpu(0, 5)

    def work():
        with torch.cuda.stream(torch.cuda.Stream()), torchguard.guard(wait=False):
            x[bad]

    thread = threading.Thread(target=work)
    assert "index[1] is 5" in lost(lambda: (thread.start(), thread.join()))


@new
def test_only_a_host_that_is_a_whole_ring_ahead_is_held_back(gpu_values, stand_in, monkeypatch):
    monkeypatch.setattr(recorder.ring(0), "most_slots", 4)
    x, good, bad = empty(3), gpu(0), gpu(7)
    torchguard.enable(wait=False)
    for _ in range(4 * ring.SEGMENTS):  # start from a ring of arrived records
        x[good]
    settle()
    with stand_in.measure() as seen:
        x[bad]
        for _ in range(4 * (ring.SEGMENTS - 3)):
            x[good]
    assert seen.stream_waits == 0
    with pytest.raises(torchguard.KernelError, match=r"index\[0\] is 7"):
        for _ in range(4 * 4):
            x[good]


@new
def test_an_index_that_the_kernel_cuts_to_32_bits_is_found_before_its_record_is_reused(monkeypatch):
    monkeypatch.setattr(recorder.ring(0), "most_slots", 2)
    x, good, narrowed = empty(3, 2), gpu(0), gpu(2**32 + 1)
    with torchguard.guard(wait=False), pytest.raises(torchguard.KernelError, match="(?s)is 4294967297.*did not notice"):
        x.index_select(0, narrowed)
        for _ in range(3 * ring.SEGMENTS):
            x[good]


@new
def test_memory_is_fixed_and_no_tensor_is_kept(monkeypatch):
    assert (ring.SEGMENTS * ring.SEGMENT_WORDS + ring.GRAPH_WORDS) * ring.WORD <= 48 << 20  # Python's share is less
    monkeypatch.setattr(recorder.ring(0), "most_slots", 16)
    x, index = empty(3), gpu(0)

    def held_after(calls):
        for _ in range(calls):
            x[index.clone()]
        gc.collect()
        return tracemalloc.get_traced_memory()[0], torch.cuda.memory_allocated()

    torchguard.enable(wait=False)
    tracemalloc.start()
    try:
        first, second = held_after(512), held_after(2048)
    finally:
        tracemalloc.stop()
    assert second[0] - first[0] < 20_000 and second[1] == first[1]


def captured(step):
    step()
    settle()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


@new
@pytest.mark.loses_context
@pytest.mark.parametrize("wait", [True, False])
def test_a_replay_of_a_captured_graph_is_explained(wait, gpu_values):
    logits, labels = torch.rand(2, 3).cuda(), gpu(0, 1)
    report = torchguard.enable(wait=wait)
    graph, loss = captured(lambda: F.cross_entropy(logits, labels))
    labels.copy_(gpu(2, 0))
    graph.replay()
    assert loss.item() == pytest.approx(F.cross_entropy(logits.cpu(), labels.cpu()).item()) and not report.unchecked
    labels.copy_(gpu(2, 77))
    message = lost(graph.replay)
    assert message.startswith("cross_entropy: target[1] is 77") and "captured(lambda" in message


@new
@pytest.mark.loses_context
def test_a_kernel_with_no_assert_gets_one_in_a_graph(gpu_values):
    scores, targets, labels = torch.rand(1, 3).cuda(), gpu([0, -1, 0]), gpu(1)
    torchguard.enable()
    # The stand-in's kernels all assert, so the lost context alone would not show that ours is there.
    with mock.patch.object(enforcing, "_assert_on_device", wraps=enforcing._assert_on_device) as added:
        captured(lambda: F.cross_entropy(scores, labels))
        assert not added.called
        graph, _ = captured(lambda: F.multilabel_margin_loss(scores, targets))
        assert added.called
    graph.replay()
    settle()
    targets.copy_(gpu([3, -1, 0]))
    assert lost(graph.replay).startswith("multilabel_margin_loss: target[0, 0] is 3")


@new
def test_hundreds_of_graphs_fit_and_running_out_is_said(gpu_values, monkeypatch, caplog):
    x, index = empty(3), torch.zeros(8192, dtype=torch.long).cuda()
    monkeypatch.setattr(recorder, "graph_stores", {})
    report = torchguard.enable()

    def capture():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            x[index]
            graph.capture_end()
        return graph

    graphs = [capture() for _ in range(300)]
    assert len(recorder.graph_stores[0].slots()) == len(graphs) and not report.unchecked
    monkeypatch.setattr(recorder.graph_stores[0], "most_slots", len(graphs))
    capture()
    assert list(report.unchecked.values()) == [1] and "memory for their records is full" in caplog.text


@new
@pytest.mark.loses_context
def test_no_byte_is_taken_for_a_copy_that_never_arrived(gpu_values):
    stamps_first_byte = ring.STAMP % 256
    logits, label = empty(1, 3), torch.tensor([stamps_first_byte], dtype=torch.uint8).cuda()
    assert lost(lambda: F.cross_entropy(logits, label)).startswith(f"cross_entropy: target[0] is {stamps_first_byte}")


@new
@pytest.mark.parametrize("offsets, position", [((9, 1, 3), 0), ((0, 1, 9), 2), ((0, 2, 1), 2)])
def test_an_offset_that_the_kernel_never_reads_is_not_blamed_for_a_later_fault(offsets, position, gpu_values, stand_in):
    ids, table, offsets = gpu(0, 1, 2), empty(3, 2), gpu(*offsets)

    def pool():
        F.embedding_bag(ids, table, offsets, include_last_offset=True)

    assert refusal(pool).position == (position,)
    assert "were all valid" in lost(lambda: (pool(), stand_in.fail_assert()))


def deterministic_scatter(x, index):
    torch.use_deterministic_algorithms(True)
    try:
        x.scatter_add_(1, index[None], x.clone())
    finally:
        torch.use_deterministic_algorithms(False)


@new
@pytest.mark.parametrize(
    "call, asserts_from",
    [
        (lambda x, index: F.embedding_bag(index, x, index[:1]), (2, 11)),
        (deterministic_scatter, (2, 11)),
        (lambda x, index: F.embedding(index, x, max_norm=1.0), (2, 14)),
    ],
)
def test_it_waits_on_a_torch_whose_kernel_has_no_assert(call, asserts_from):
    x, index = empty(3, 3), gpu(0, 1)
    with torchguard.guard(wait=False) as report, contextlib.suppress(torchguard.InvalidInputError):
        call(x, index)  # older stand-ins compute no values, so the verdict on the offsets means nothing
    assert report.checks and bool(report.wait_sites) == (asserts_from > RELEASE)


@new
def test_it_always_waits_on_rocm_and_says_that_a_graph_there_is_unchecked(monkeypatch):
    monkeypatch.setattr(enforcing, "CAN_ASSERT", False)
    x, good, bad = empty(3), gpu(0), gpu(7)
    with torchguard.guard(wait=False) as report:
        with pytest.raises(torchguard.InvalidInputError):
            x[bad]
        assert not report.unchecked
        captured(lambda: x[good])
    assert list(report.unchecked) == [enforcing.ROCM_CAPTURE]
