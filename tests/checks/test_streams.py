"""Guarded calls on side streams and on a second device, where one sync does not finish all the work."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import torchguard

from ..support import refusal, since

pytestmark = [pytest.mark.cuda, since(2, 4), pytest.mark.usefixtures("gpu_values")]

LARGEST_RECORDED = 1 << 16  # indices that are recorded whole
CALLS_PER_RING = (32 << 20) // (8 * LARGEST_RECORDED)


@pytest.fixture
def second():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch.device("cuda", 1)


@pytest.fixture(params=["default stream", "side stream", "second device", "side stream of the second device"])
def place(request):
    """The device for a test's tensors. The first device stays current, unless a stream of the second is."""
    device = request.getfixturevalue("second") if "second" in request.param else torch.device("cuda", 0)
    with torch.cuda.stream(torch.cuda.Stream(device)) if "side" in request.param else contextlib.nullcontext():
        yield device


def on(device, *values):
    return torch.tensor(values).to(device)


@pytest.mark.parametrize("wait", [True, False])
def test_good_calls_give_their_results(place, wait):
    x, rows, columns = on(place, [1, 2], [3, 4]), on(place, 1, 0), on(place, 0, 1)
    with torchguard.guard(wait=wait) as report:
        assert x[rows, columns].tolist() == [3, 2]
        assert F.embedding(rows, x).tolist() == [[3, 4], [1, 2]]
    assert sum(report.checks.values()) == 2 and not report.unchecked
    assert sum(report.wait_sites.values()) == (2 if wait else 0)


@pytest.mark.parametrize("bad_one", range(3))
def test_waiting_reads_every_index_tensor_after_its_copy_has_arrived(place, bad_one):
    x = torch.zeros(3, 3, 3, device=place)
    indices = tuple(on(place, 0, 7 if at == bad_one else 1) for at in range(3))
    assert refusal(lambda: x[indices]).value == 7
    assert x.sum().item() == 0  # the kernel never ran


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_several_good_index_tensors_cost_one_wait(place, dtype, stand_in):
    """A copy that was read before it arrived would look bad, and the second look at it would wait again."""
    x, index = torch.zeros(3, 3, 3, device=place), on(place, 0, 2).to(dtype)
    with torchguard.guard(), stand_in.measure() as seen:
        x[index, index.clone(), index.clone()]
    assert seen.stream_waits + seen.event_waits == 1


@pytest.mark.parametrize("wait, arrived", [(True, 5), (False, 0)])
def test_a_check_waits_for_its_own_stream_alone(place, wait, arrived, stand_in):
    x, index, five = on(place, 1, 2), on(place, 0), on(place, 5)
    own, other = torch.zeros(2, 1, dtype=torch.long).pin_memory()
    own.copy_(five, non_blocking=True)
    with torch.cuda.stream(torch.cuda.Stream(place)):
        other.copy_(five, non_blocking=True)
    with torchguard.guard(wait=wait):
        x[index]
    assert (own.item(), other.item()) == (arrived, 0)


@pytest.mark.loses_context
def test_not_waiting_explains_the_assert(place):
    x, good, bad = on(place, 1, 2), on(place, 0), on(place, 0, 7)
    with pytest.raises(torchguard.KernelError, match=rf"(?s)index\[1\] is 7.* on {place}.*must be restarted"):
        with torchguard.guard(wait=False):
            x[good], x[bad], x[good]
            torch.cuda.synchronize(place)


@pytest.mark.loses_context
def test_a_record_on_a_side_stream_outlives_a_whole_ring_of_calls_on_another(place):
    x, bad = on(place, 1, 2), on(place, 0, 7)
    many = torch.zeros(LARGEST_RECORDED, dtype=torch.long, device=place)
    torch.cuda.synchronize(place)
    with pytest.raises(torchguard.KernelError, match=r"index\[1\] is 7"), torchguard.guard(wait=False):
        with torch.cuda.stream(torch.cuda.Stream(place)):
            x[bad]
        for _ in range(2 * CALLS_PER_RING):
            x[many]
        torch.cuda.synchronize(place)


def test_a_lost_second_device_leaves_the_first_guarded(second, stand_in):
    x, bad = on(second, 1, 2), on(second, 7)
    with pytest.raises(torchguard.KernelError, match=r"index\[0\] is 7"), torchguard.guard(wait=False):
        x[bad].cpu()
    x = on("cuda:0", 1, 2)
    assert refusal(lambda: x[on("cuda:0", 9)]).value == 9
    with torchguard.guard():
        assert x[on("cuda:0", 1)].tolist() == [2]  # item() would have torch poll the events of every device


def test_a_pinned_index_is_judged_once_it_has_arrived(gpu_values):
    table, on_host = torch.ones(5, 4, device="cuda"), torch.full((2,), 99).pin_memory()
    torchguard.enable()
    on_host.copy_(torch.tensor([1, 2]).cuda(), non_blocking=True)
    assert table[on_host].shape == (2, 4)
    on_host.fill_(99).copy_(torch.tensor([1, 7]).cuda(), non_blocking=True)
    with pytest.raises(torchguard.InvalidInputError, match=r"\[1\] is 7"):
        table[on_host]
