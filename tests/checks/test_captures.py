"""CUDA graph capture: the guard's memory, a capture that fails, and other threads meanwhile."""

import threading

import pytest
import torch
import torch.nn.functional as F

import torchguard
from torchguard.checks.recorder import recorder

from ..support import empty, output_of, raises_plainly, settle, since

pytestmark = [pytest.mark.cuda, since(2, 4), pytest.mark.filterwarnings("ignore")]


def indices(*values):
    return torch.tensor(values).cuda()


@pytest.mark.slow
def test_a_process_first_capture_and_a_second_in_its_pool_are_recorded():
    code = """
        import torch, torchguard, tests.support
        from torchguard.checks.recorder import recorder
        report, pool = torchguard.enable(), torch.cuda.graph_pool_handle()
        table, ids, out = torch.zeros(9, 4).cuda(), torch.zeros(3).long().cuda(), torch.zeros(3, 4).cuda()
        for _ in range(2):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                out.copy_(torch.nn.functional.embedding(ids, table))
            del graph
        print(len(recorder.graph_stores[0].slots()), report.unchecked)
    """
    assert output_of(code) == "2 {}"


def test_a_capture_that_began_before_the_guard_is_counted_as_unchecked(monkeypatch):
    monkeypatch.setattr(recorder, "graph_stores", {})
    x, index = empty(3), indices(0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), torchguard.guard() as report:
        x[index]
    assert ["not made before it" in reason for reason in report.unchecked] == [True]


@pytest.mark.parametrize("wait", [True, False])
def test_a_mistake_in_a_capture_is_torchs_own_error(wait, caplog):
    x, index = empty(3), indices(0, 1)
    with raises_plainly("captur") as caught, torchguard.guard(wait=wait), torch.cuda.stream(
        torch.cuda.current_stream()
    ):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x[index]
            F.one_hot(index)  # it reads the largest value
    chain = caught.value, caught.value.__context__
    assert not any(isinstance(error, torchguard.GuardError) or hasattr(error, "__notes__") for error in chain)
    assert not caplog.records
    settle()


@pytest.mark.parametrize("locate", [False, True])
def test_another_thread_does_not_wait_during_a_capture(locate, stand_in):
    x, index, reports = empty(3), indices(0, 1), []
    side, out = torch.cuda.Stream(), empty(2)

    def work():
        with torch.cuda.stream(side), torchguard.guard(locate=locate) as report:
            torch.index_select(x, 0, index, out=out)  # plain torch could not allocate here either
        reports.append(report)

    def on_another_thread():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    on_another_thread()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x[index]
        on_another_thread()
    on_another_thread()
    assert [sum(report.wait_sites.values()) for report in reports] == [1, 0, 1]
    assert not any(report.unchecked for report in reports)


def test_a_fallback_on_the_cpu_is_not_taken_in_a_capture(small_threshold):
    from torchguard.reroute.known_bugs import NOWHERE, Fallback

    small_threshold("adaptive_pool", "span", 8, fallback=Fallback.CPU, established=NOWHERE)
    x = empty(1, 1, 12)
    with torchguard.guard() as report:
        F.adaptive_avg_pool1d(x, 3)
        assert report.fallbacks == {"adaptive_pool": 1} and not report.unchecked
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            F.adaptive_avg_pool1d(x, 3)
    assert report.fallbacks == {"adaptive_pool": 1} and report.unchecked
