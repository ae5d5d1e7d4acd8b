"""What a check costs and may do on a GPU: waits, capture, sync debugging, earlier errors."""

import pytest
import torch
import torch.nn.functional as F

import torchguard

from ..support import REFUSED_LAUNCH, RELEASE, before, empty, raises_plainly, refusal, settle, since

pytestmark = pytest.mark.cuda


def labels(*values):
    return torch.tensor(values).cuda()


@pytest.fixture
def added_waits(stand_in):
    def count(call):
        with stand_in.measure() as plain:
            call()
        with torchguard.guard(), stand_in.measure() as guarded:
            call()
        return guarded.stream_waits + guarded.event_waits - plain.stream_waits - plain.event_waits

    return count


def test_one_wait_for_a_loss_and_its_backward_pass(added_waits):
    scores, target = empty(2, 3, requires_grad=True), labels(0, 0)
    assert added_waits(lambda: F.cross_entropy(scores, target).backward()) == 1


@since(2, 4)
def test_one_wait_however_many_index_tensors_and_none_for_those_on_the_host(added_waits):
    x, on_host = empty(3, 3, 3), torch.tensor([0, 0])
    on_gpu = on_host.cuda()
    assert added_waits(lambda: x[on_gpu, on_gpu.int(), on_gpu]) == 1
    assert added_waits(lambda: x[on_host, on_host]) == 0
    assert refusal(lambda: x[on_host + 3]).value == 3


@pytest.mark.parametrize(
    "read",
    [
        lambda x, i: x[i],
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: x.index_add(0, i, x[:2] * 2),
        lambda x, i: x.scatter(0, i[None], x[:1, :2] * 2),
        lambda x, i: x.take(i),
        lambda x, i: F.embedding(i, x) + x.max(0).values + x.topk(2, 0).values,
    ],
)
def test_no_wait_in_the_backward_pass(read, gpu_values, stand_in):
    x, index = torch.rand(3, 3).cuda().requires_grad_(), labels(0, 2)
    report = torchguard.enable()
    loss = read(x, index).sum()
    assert sum(report.wait_sites.values()) == 1
    loss.backward()
    assert sum(report.wait_sites.values()) == 1


def test_the_report_shows_waits_by_call_site():
    scores, target = empty(2, 3), labels(0, 0)
    with torchguard.guard() as report:
        for _ in range(2):
            F.cross_entropy(scores, target)
    ((rule, site), count), *others = report.wait_sites.items()
    assert (rule, count, others) == ("cross_entropy", 2, [])
    assert site.startswith("tests/checks/test_waiting.py:") and f"wait at{' ' * (len(site) - 5)}rule" in str(report)


@since(2, 0)
@before(2, 4)
def test_old_torch_reads_nothing_during_capture_and_says_so_once(stand_in, caplog):
    scores, target = empty(2, 3), labels(0, 0)
    with stand_in.capturing():
        with raises_plainly("captur"):
            target.tolist()
        with torchguard.guard() as report:
            F.cross_entropy(scores, target)
            F.cross_entropy(scores, target)
    assert list(report.unchecked.values()) == [2] and not report.wait_sites
    assert caplog.text.count("torchguard cannot check calls captured in a CUDA graph") == 1


@since(1, 11)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_sync_debug_mode_is_muted_for_the_guard_alone(gpu_values):
    scores, good, bad = empty(2, 3), labels(0, 2), labels(0, 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torchguard.guard() as report:
            F.cross_entropy(scores, good)
            assert refusal(F.cross_entropy, scores, bad).value == 3
            with raises_plainly("synchronizing"):
                good.tolist()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not report.unchecked


def test_a_check_that_meets_an_earlier_error_raises_it(stand_in):
    scores, target = empty(2, 3), labels(0, 0)
    with torchguard.guard(), pytest.raises(
        torchguard.KernelError, match="the GPU (reported an error|failed)"
    ) as caught:
        stand_in.fail_assert()
        F.nll_loss(scores, target)
    assert "device-side assert" in str(caught.value.__cause__)


def test_a_check_does_not_swallow_a_refused_launch(stand_in):
    scores, target = empty(2, 3), labels(0, 0)
    with torchguard.guard(), pytest.raises(RuntimeError, match=REFUSED_LAUNCH):
        stand_in.launch_bad_kernel()
        F.nll_loss(scores, target)
        settle()


@since(2, 4)
@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("call", [lambda x, i: F.embedding(i, x), lambda x, i: x[i], F.cross_entropy])
def test_a_small_index_costs_no_launch(call, wait, stand_in):
    x, index = empty(64, 64), labels(*range(64))
    with stand_in.measure() as plain:
        call(x, index)
    with torchguard.guard(wait=wait) as report, stand_in.measure() as guarded:
        call(x, index)
    assert guarded.launches == plain.launches and guarded.stream_waits == wait and report.checks


def test_a_check_with_no_memory_lets_the_call_run(stand_in):
    scores, target = empty(2**28, 1, dtype=torch.half), empty(2**28, dtype=torch.long)
    ballast = empty(79 * 2**30 - 2**31, dtype=torch.uint8)
    with torchguard.guard() as report:
        F.nll_loss(scores, target)
    checks = 2 if RELEASE >= (2, 4) else 1  # of the labels, and of the sum
    assert ["could not run" in reason or "no memory" in reason for reason in report.unchecked] == [True] * checks
    del ballast


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: x.index_add_(0, i, x[:1].clone()),
        lambda x, i: x.index_copy_(0, i, x[:1].clone()),
        lambda x, i: x.scatter_(0, i, x.clone()),
        lambda x, i: x.scatter_add_(0, i, x.clone()),
        lambda x, i: x.scatter_reduce_(0, i, x.clone(), "mean"),
    ],
)
def test_deterministic_mode_lets_negative_indices_wrap_as_cuda_does(write, gpu_values):
    x = torch.ones(3).cuda()
    assert refusal(write, x, labels(-1)).value == -1
    torch.use_deterministic_algorithms(True)
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            write(x, labels(0))
        assert any("index_put" in event.name for event in profile.events())  # which is why they wrap
        assert "(valid: -3 to 2)" in str(refusal(write, x, labels(-4)))
    finally:
        torch.use_deterministic_algorithms(False)


def test_cuda_ignores_what_follows_the_end_of_a_multilabel_row(gpu_values):
    scores, target = torch.rand(1, 3), torch.tensor([[0, -1, 9]])
    assert refusal(F.multilabel_margin_loss, scores, target).value == 9
    with torchguard.guard() as report:
        F.multilabel_margin_loss(scores.cuda(), target.cuda())
    assert report.checks == {"multilabel_margin_loss": 1}
