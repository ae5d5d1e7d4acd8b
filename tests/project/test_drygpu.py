"""What the stand-in claims, checked on the installed torch."""

import concurrent.futures
import contextlib
import ctypes
import weakref

import pytest
import torch
import torch.nn.functional as F

from ..support import REFUSED_LAUNCH, assert_close, before, empty, output_of, settle, since

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("stand_in")]
has_streams = since(2, 0)

ASSERTED = "device-side assert triggered"
IN_CAPTURE = "operation not permitted when stream is capturing"
INVALIDATED = "operation failed due to a previous error during capture"


def cdist_backward(*shape):
    torch.cdist(empty(*shape, requires_grad=True), empty(*shape), p=1).sum().backward()


@before(1, 8)
def test_matches_the_boundary_reported_in_pytorch_49928():
    cdist_backward(4, 511, 32)
    with pytest.raises(RuntimeError, match=REFUSED_LAUNCH):
        cdist_backward(4, 512, 32)


@before(2, 15)
def test_matches_the_boundary_reported_in_pytorch_128791():
    torch.cdist(empty(32, 8191, 3), empty(32, 8191, 3), p=1)
    with pytest.raises(RuntimeError, match=REFUSED_LAUNCH):
        torch.cdist(empty(32, 8192, 3), empty(32, 8192, 3), p=1)


def test_memory_is_finite():
    with pytest.raises(RuntimeError, match="out of memory"):
        cdist_backward(2, 8192, 512)


@since(2, 4)
def test_memory_can_be_taken_behind_torchs_back(stand_in):
    free, _ = torch.cuda.mem_get_info()  # a failed backward pass may not yet have let go of all that it had
    with stand_in.occupied(free - (1 << 30)), pytest.raises(RuntimeError, match="out of memory"):
        empty(8 << 30, dtype=torch.uint8)
    empty(8 << 30, dtype=torch.uint8)


@since(2, 4)
@pytest.mark.slow
def test_expandable_segments_are_counted_and_given_back():
    code = """
        import torch
        x = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
        print(torch.cuda.memory_snapshot()[0]["is_expandable"], torch.cuda.mem_get_info()[0] >> 20)
        del x
        torch.cuda.empty_cache()
        print(torch.cuda.mem_get_info()[0] >> 20)
    """
    printed = output_of(code, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True", DRYGPU_MEMORY_MIB="300")
    assert printed.split() == ["True", "200", "300"]


def test_an_unchecked_bad_launch_fails_the_next_op(stand_in):
    x = empty(8, 8, 89)
    stand_in.launch_bad_kernel()
    with pytest.raises(RuntimeError, match=REFUSED_LAUNCH):
        x * x


def test_a_broken_lu_kernel_fails_inverse(monkeypatch):
    matrices = torch.eye(3).repeat(1, 14400, 1, 1).cuda()
    monkeypatch.setenv("DRYGPU_BROKEN", "getrf")
    with pytest.raises(RuntimeError, match="invalid argument|CUBLAS_STATUS"):
        torch.inverse(matrices) * 2


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}])
def test_training_matches_the_cpu(gpu_values, stand_in, options):
    def train(device):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0)
        model = torch.nn.Sequential(torch.nn.Embedding(50, 16), layer, torch.nn.Linear(16, 10)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, **options)
        ids, labels = torch.randint(50, (32,)).to(device), torch.randint(10, (32,)).to(device)
        for _ in range(8):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(ids), labels)
            loss.backward()
            optimizer.step()
        return loss.item()

    assert train("cuda") == pytest.approx(train("cpu"), rel=1e-3)
    settle()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: F.cross_entropy(x, i),
        lambda x, i: F.embedding(i, x),
        lambda x, i: F.embedding_bag(i[None], x),
        lambda x, i: x.index_select(1, i),
        lambda x, i: x[i],
        lambda x, i: F.one_hot(i, 3),
        lambda x, i: torch.bernoulli(x + 2),
        lambda x, i: torch.multinomial(x / 0, 1),
    ],
)
def test_bad_values_poison_the_device(gpu_values, call):
    x, index = torch.ones(3, 3).cuda(), torch.tensor([0, 1, 7]).cuda()
    with pytest.raises(RuntimeError, match="device-side assert"):
        call(x, index)
        torch.cuda.synchronize()


def gpu(*values, device="cuda"):
    return torch.tensor(values).to(device)


def download(device="cuda"):
    """A pinned 0, to which a copy of 5 is queued on the current stream."""
    source, host = gpu(5, device=device), torch.zeros(1, dtype=torch.long).pin_memory()
    return host.copy_(source, non_blocking=True)


def in_a_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


# Lagging


@has_streams
def test_a_copy_arrives_only_with_a_wait_for_later_work():
    source, host = gpu(5), torch.zeros(1, dtype=torch.long).pin_memory()
    early = torch.cuda.current_stream().record_event()
    host.copy_(source, non_blocking=True)
    late = torch.cuda.current_stream().record_event()
    early.synchronize()
    assert host.item() == 0 and early.query() and not late.query()
    late.synchronize()
    assert host.item() == 5 and late.query()


def test_a_device_that_keeps_up_fails_the_next_call(stand_in):
    x = gpu(5)
    with stand_in.lagging(False):
        stand_in.fail_assert()
        with pytest.raises(RuntimeError, match=ASSERTED):
            x + 1


def test_catching_up_is_no_wait(stand_in):
    host = download()
    assert host.item() == 0
    with stand_in.measure() as seen:
        stand_in.catch_up()
    assert host.item() == 5 and seen.stream_waits == 0


def test_a_strided_copy_lags_and_holds_the_values_of_its_time(gpu_values):
    source, host = gpu(1, 2, 3, 4), torch.zeros(2).pin_memory()
    host.copy_(source[::2], non_blocking=True)
    source.zero_()
    assert host.tolist() == [0, 0]
    settle()
    assert host.tolist() == [1, 3]


@has_streams
@pytest.mark.parametrize("polled", [lambda stream: stream, lambda stream: stream.record_event()])
def test_a_loop_that_polls_ends(polled):
    host, work = download(), polled(torch.cuda.current_stream())
    assert not work.query() and host.item() == 0
    assert any(work.query() for _ in range(1000)) and host.item() == 5


def test_an_assert_arrives_with_a_wait_and_cuts_off_later_copies(stand_in):
    source, host = gpu(5), torch.zeros(2, dtype=torch.long).pin_memory()
    host[:1].copy_(source, non_blocking=True)
    stand_in.fail_assert()
    host[1:].copy_(source + 0, non_blocking=True)
    assert not stand_in.state.poisoned
    with pytest.raises(RuntimeError, match=ASSERTED):
        source.cpu()
    assert host.tolist() == [5, 0]
    stand_in.heal()
    assert source.item() == 5 and host.tolist() == [5, 0]


# Streams and devices


@has_streams
def test_a_wait_finishes_one_stream_and_what_it_depends_on():
    first, second, third = (torch.cuda.Stream() for _ in range(3))
    source, host = gpu(5), torch.zeros(3, dtype=torch.long).pin_memory()
    with torch.cuda.stream(first):
        host[:1].copy_(source, non_blocking=True)
        second.wait_stream(first)
        host[1:2].copy_(source, non_blocking=True)
    with torch.cuda.stream(third):
        host[2:].copy_(source, non_blocking=True)
    torch.cuda.current_stream().synchronize()
    assert host.tolist() == [0, 0, 0]
    second.synchronize()
    assert host.tolist() == [5, 0, 0]
    torch.cuda.synchronize()
    assert host.tolist() == [5, 5, 5]


def test_an_assert_belongs_to_the_stream_of_its_op(gpu_values):
    x, bad, side = gpu(1, 2), gpu(7), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x[bad]
    assert x.sum().item() == 3
    with pytest.raises(RuntimeError, match=ASSERTED):
        side.synchronize()
    with pytest.raises(RuntimeError, match=ASSERTED):
        x.sum()


@has_streams
def test_each_device_has_its_own_queues():
    first, second = download("cuda:0"), download("cuda:1")
    torch.cuda.synchronize(1)
    assert (first.item(), second.item()) == (0, 5)


@has_streams
def test_each_device_has_its_own_memory():
    def free():
        return [torch.cuda.mem_get_info(index)[0] for index in (0, 1)]

    first, second = free()
    held = torch.empty(50 << 30, dtype=torch.uint8, device="cuda:1")
    assert free() == [first, second - held.numel()]
    assert torch.empty_like(held, device="cuda:0").is_cuda
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty_like(held)


@has_streams
def test_each_thread_has_its_own_current_device():
    with torch.cuda.device(1):
        assert empty(1).device.index == 1
        assert in_a_thread(lambda: empty(1).device.index) == 0


def test_values_are_computed_on_both_devices_and_move_between_them(gpu_values):
    x = gpu(0.0, 2.0, 3.0, device="cuda:1").requires_grad_()
    (x * x).to("cuda:0").sum().backward()
    assert x.grad.tolist() == [0, 4, 6]
    assert x.nonzero().device == x.device and x.nonzero().tolist() == [[1], [2]]


def test_each_device_loses_its_own_context(gpu_values):
    gpu(1, 2, device="cuda:1")[gpu(7, device="cuda:1")]
    with pytest.raises(RuntimeError, match=ASSERTED):
        torch.cuda.synchronize(1)
    assert gpu(1, 2).sum().tolist() == 3  # item() would take pinned memory, whose allocator polls every device
    with pytest.raises(RuntimeError, match=ASSERTED):
        gpu(1, 2, device="cuda:1")


@has_streams
@pytest.mark.slow
def test_the_number_of_devices_can_be_set():
    assert torch.cuda.device_count() == 2
    assert output_of("import torch; print(torch.cuda.device_count())", DRYGPU_DEVICES="1") == "1"


# CUDA graphs


@contextlib.contextmanager
def capture(mode="global"):
    """Unlike `torch.cuda.graph`, it restores the current stream when the capture fails."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode=mode)
        yield graph
        graph.capture_end()


@since(2, 3)
def test_captured_copies_run_at_each_replay_and_not_before():
    source, middle, host = gpu(5), gpu(0), torch.zeros(1, dtype=torch.long).pin_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        host.copy_(middle.copy_(source), non_blocking=True)
    assert isinstance(graph, torch._C._CUDAGraph) and (middle.item(), host.item()) == (0, 0)
    for previous, value in (0, 6), (6, 7):
        source.copy_(torch.tensor([value]))
        graph.replay()
        assert host.item() == previous
        assert (middle.item(), host.item()) == (value, value)


def test_a_replay_computes_again_and_may_assert(gpu_values):
    table, index, total = gpu(1.0, 2.0, 4.0).requires_grad_(), gpu(0), gpu(0.0)
    with capture() as graph:
        total += table.detach()[index] * 10
        (gradient,) = torch.autograd.grad((table * table).sum(), table)
    assert total.item() == 0
    for row in 1, 2:
        index.fill_(row)
        graph.replay()
    assert total.item() == 60 and gradient.tolist() == [2, 4, 8]
    index.fill_(3)
    graph.replay()
    with pytest.raises(RuntimeError, match=ASSERTED):
        settle()


def test_a_graph_keeps_no_tensor_and_is_not_kept(gpu_values):
    x = gpu(1.0)
    held = torch.cuda.memory_allocated()
    with capture() as graph:
        result = x + 1
    with_result, reference = torch.cuda.memory_allocated(), weakref.ref(graph)
    del result
    assert held <= torch.cuda.memory_allocated() < with_result
    del graph
    assert reference() is None


@since(2, 3)
def test_only_the_capturing_stream_and_its_forks_capture():
    def captures(stream):
        with torch.cuda.stream(stream):
            return torch.cuda.is_current_stream_capturing()

    fork = torch.cuda.Stream()
    with capture():
        call_site = torch.cuda.current_stream()
        assert captures(call_site) and not captures(fork) and not captures(torch.cuda.default_stream())
        fork.wait_stream(call_site)
        assert captures(fork)
    assert not captures(call_site) and not captures(fork)


@since(2, 3)
def test_a_fork_must_be_joined():
    x, fork = empty(1), torch.cuda.Stream()

    def work_on_the_fork():
        fork.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(fork):
            x.add_(1)

    with capture():
        work_on_the_fork()
        torch.cuda.current_stream().wait_stream(fork)
    with pytest.raises(RuntimeError, match="capturing stream has unjoined work"), capture():
        work_on_the_fork()


MISTAKES = {
    "reading a value": (lambda x: x.item(), IN_CAPTURE),
    "a wait for the stream": (lambda x: torch.cuda.current_stream().synchronize(), IN_CAPTURE),
    "a wait for the device": (lambda x: torch.cuda.synchronize(), IN_CAPTURE),
    "a query of a captured event": (lambda x: torch.cuda.current_stream().record_event().query(), "last recorded in"),
    "a dependency on other work": (
        lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.default_stream()),
        "dependency created on uncaptured work",
    ),
}


@since(2, 3)
@pytest.mark.parametrize("mode", ["global", "relaxed"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_invalidates_the_capture_and_not_the_device(name, mode):
    x, (mistake, text) = gpu(5), MISTAKES[name]
    with pytest.raises(RuntimeError, match=INVALIDATED), capture(mode):
        with pytest.raises(RuntimeError, match=text):
            mistake(x)
    assert x.clone().item() == 5


def status_of_unsafe_call(name, thread_mode):
    """Through the runtime itself, because torch switches to relaxed mode around some of these."""
    runtime, pointer, size = ctypes.CDLL(None), ctypes.c_void_p(), ctypes.c_size_t(8)
    mode = ctypes.c_int(["global", "thread_local", "relaxed"].index(thread_mode))
    runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    if name == "cudaEventQuery":
        runtime.cudaEventCreate(ctypes.byref(pointer))
        status = runtime.cudaEventQuery(pointer)
    else:
        status = getattr(runtime, name)(ctypes.byref(pointer), size, 0)
    runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    runtime.cudaGetLastError()
    return status


@since(2, 3)
@pytest.mark.parametrize("name", ["cudaHostAlloc", "cudaMalloc", "cudaEventQuery"])
@pytest.mark.parametrize(
    "capture_mode, thread, thread_mode, is_refused",
    [
        ("global", "same", "global", True),
        ("global", "same", "thread_local", True),
        ("global", "same", "relaxed", False),
        ("global", "other", "global", True),
        ("global", "other", "thread_local", False),
        ("thread_local", "same", "global", True),
        ("thread_local", "other", "global", False),
        ("relaxed", "same", "global", False),
    ],
)
def test_the_modes_decide_who_may_make_an_unsafe_call(name, capture_mode, thread, thread_mode, is_refused):
    def call():
        return status_of_unsafe_call(name, thread_mode)

    with pytest.raises(RuntimeError, match=INVALIDATED) if is_refused else contextlib.nullcontext():
        with capture(capture_mode):
            status = call() if thread == "same" else in_a_thread(call)
    assert status == (900 if is_refused else 0)


@since(2, 3)
@pytest.mark.parametrize("left", ["open", "invalidated", "ended with an error"])
def test_healing_ends_any_capture(left, stand_in):
    x, block = gpu(5), torch.cuda.graph(torch.cuda.CUDAGraph())
    block.__enter__()
    x + 1
    assert torch.cuda.is_current_stream_capturing()
    if left != "open":
        with pytest.raises(RuntimeError, match=IN_CAPTURE):
            x.item()
    if left == "ended with an error":
        with pytest.raises(RuntimeError, match=INVALIDATED):
            block.__exit__(None, None, None)
    del block
    stand_in.heal()
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and x.item() == 5
    torch.rand(1, device="cuda")
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    empty(1 << 28)
    torch.cuda.empty_cache()  # it frees nothing while the allocator believes in a capture
    assert torch.cuda.memory_reserved() == reserved
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x + 1


# Where the CPU kernel differs from the CUDA kernel


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_under_float16_autocast(function, gpu_values):
    on_host, weights = torch.randn(2, 4).half().float().requires_grad_(), torch.randn(2, 4)
    on_gpu = on_host.detach().half().cuda().requires_grad_()
    with torch.autocast("cuda", torch.float16):
        result = function(on_gpu, 1)
    result.backward(weights.cuda())
    function(on_host, 1).backward(weights)
    assert_close(result, function(on_host, 1))
    assert_close(on_gpu.grad.float(), on_host.grad, 1e-2)


def test_the_backward_pass_of_logsigmoid_needs_no_buffer(gpu_values):
    x = gpu(-1.0, 2.0).requires_grad_()
    F.logsigmoid(x).sum().backward()
    assert_close(x.grad, torch.tensor([1.0, -2.0]).sigmoid())


def test_a_multilabel_row_ends_at_its_first_minus_one(gpu_values):
    scores = torch.rand(1, 3, requires_grad=True)
    loss = F.multilabel_margin_loss(scores.cuda(), gpu([0, -1, 9]))
    expected = F.multilabel_margin_loss(scores, torch.tensor([[0, -1, -1]]))
    assert_close(loss, expected)
    assert_close(*torch.autograd.grad(loss, scores), *torch.autograd.grad(expected, scores))


def test_a_dtype_that_only_cuda_has_is_computed_in_a_wider_one(gpu_values):
    x = torch.rand(1, 1, 2, 2, 2).half()
    with pytest.raises(RuntimeError, match="not implemented for 'Half'"):
        F.avg_pool3d(x, 2)
    assert_close(F.avg_pool3d(x.cuda(), 2), F.avg_pool3d(x.float(), 2).half())


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("offsets, has_last", [([9, 2], False), ([-1, 2, 1], True), ([0, 2, 99], True)])
def test_a_bag_ignores_the_first_offset_and_the_included_last(offsets, has_last, mode, gpu_values):
    ids, on_host = torch.tensor([0, 1, 2]), torch.rand(3, 2, requires_grad=True)
    on_gpu = on_host.detach().cuda().requires_grad_()
    expected = F.embedding_bag(ids, on_host, torch.tensor([0, 2]), mode=mode)
    result = F.embedding_bag(ids.cuda(), on_gpu, gpu(*offsets), mode=mode, include_last_offset=has_last)
    (result.sum() + expected.sum().cuda()).backward()
    assert_close(result, expected)
    assert_close(on_gpu.grad, on_host.grad)


@pytest.mark.parametrize("offsets", [[0, 2, 1], [0, -1], [0, 4]])
def test_a_bag_that_ends_before_it_begins_asserts(offsets, gpu_values):
    F.embedding_bag(gpu(0, 1, 2), empty(3, 2), gpu(*offsets))
    with pytest.raises(RuntimeError, match=ASSERTED):
        settle()


GROUPED_MM = """
    import torch
    from tests.drygpu import controls, values

    values.compute()

    def operand(layout):
        x = torch.ones([3] * layout.startswith("3") + [24, 24], dtype=torch.bfloat16, device="cuda")
        return x.mT if layout.endswith("column") else x

    for a, b, offsets in {}:
        torch._grouped_mm(operand(a), operand(b), torch.tensor(offsets, dtype=torch.int32).cuda())
        controls.catch_up()
        print(bool(controls.state.poisoned))
        controls.heal()
"""
ALIGNED, LAST_IS_ODD, ODD = (8, 16, 24), (8, 16, 21), (5, 13, 24)
GROUPS_ASSERT = {
    ("2 column", "2 row", ODD): False,
    ("2 row", "2 row", ODD): True,
    ("2 column", "2 column", ODD): True,
    ("2 row", "2 column", LAST_IS_ODD): False,
    ("2 row", "3 row", ODD): False,
    ("2 row", "3 column", ODD): False,
    ("2 column", "3 row", ODD): True,
    ("2 column", "3 row", ALIGNED): False,
    ("3 row", "2 column", ODD): True,
    ("3 row", "2 column", LAST_IS_ODD): False,
    ("2 row", "3 row", (8, 4, 24)): True,
    ("2 row", "3 row", (-8, 8, 24)): True,
    ("2 row", "3 row", (8, 16, 25)): True,
    ("3 row", "2 row", (8, 16, 32)): True,
    ("2 column", "2 row", (8, 16, 32)): True,
}


@since(2, 11)
@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "90"])
def test_grouped_mm_asserts_what_its_fused_kernel_does(capability):
    printed = output_of(GROUPED_MM.format(list(GROUPS_ASSERT)), DRYGPU_CAPABILITY=capability).split()
    expected = {call: str(asserts and capability == "90") for call, asserts in GROUPS_ASSERT.items()}
    assert dict(zip(GROUPS_ASSERT, printed)) == expected
