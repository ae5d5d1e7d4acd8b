"""`torchguard.check_indices`, beyond its rows in the table of cases."""

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchguard
from torchguard import check_indices

from ..support import USES_INDUCTOR, output_of, refusal, settle, since


def ints(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def test_the_message():
    slots = ints([0, 8], [9, -1])
    with torchguard.guard(), pytest.raises(torchguard.InvalidInputError) as caught:
        check_indices(slots, 8, ignore=-1, name="slots")
    first, second, *_ = str(caught.value).splitlines()
    assert first == "check_indices: slots[0, 1] is 8, but the size is 8 (valid: 0 to 7)."
    assert "2 of 4" in second


def test_a_uint64_is_reported_as_it_is():
    if not hasattr(torch, "uint64"):
        pytest.skip("this torch lacks it")
    error = refusal(check_indices, torch.tensor([1, 2**64 - 1], dtype=torch.uint64), 8, ignore=-1)
    assert error.value == 2**64 - 1 and "index[1] is 18446744073709551615" in str(error) and "uint64[2]" in str(error)
    with pytest.raises(torchguard.InvalidInputError, match="18446744073709551615"):
        exec(error.reproducer())


def test_it_does_nothing_while_the_guard_is_off():
    check_indices(ints(9), 3)
    check_indices("not even a tensor", -1)
    with torchguard.guard() as report:
        with torchguard.paused():
            check_indices(ints(9), 3)
        assert not report.checks
        with pytest.raises(torchguard.InvalidInputError):
            check_indices(ints(9), 3)
    check_indices(ints(9), 3)
    assert report.checks == report.errors == {"check_indices": 1}


def test_a_library_that_calls_it_loads_nothing_more():
    code = "import sys, torchguard; {}; torchguard.check_indices(None, 3); print('torch' in sys.modules)"
    assert output_of(code.format("pass"), fresh=True) == "False"
    assert output_of(code.format("torchguard.enable(); torchguard.disable()"), fresh=True) == "True"


MISUSES = {
    "floats": ((torch.zeros(2), 3), {}, TypeError, "values must be a tensor of integers, not of torch.float32"),
    "a mask": ((torch.zeros(2).bool(), 3), {}, TypeError, "not of torch.bool"),
    "a list": (([0, 1], 3), {}, TypeError, "values must be a tensor of integers, not list"),
    "negative size": ((ints(0), -1), {}, ValueError, "size must be 0 or more, not -1"),
    "float size": ((ints(0), 3.0), {}, TypeError, "size must be an int, not float"),
    "shape as size": ((ints(0), torch.Size([3])), {}, TypeError, "size must be an int, not Size"),
    "several ignored": ((ints(0), 3), {"ignore": (1, 2)}, TypeError, "ignore must be an int, not tuple"),
    "name": ((ints(0), 3), {"name": None}, TypeError, "name must be a str, not NoneType"),
}


@pytest.mark.parametrize("name", MISUSES)
def test_a_misuse_is_a_clear_error(name):
    args, options, kind, text = MISUSES[name]
    with torchguard.guard(), pytest.raises(kind, match=f"^check_indices: .*{text}$"):
        check_indices(*args, **options)


@pytest.mark.parametrize("name", ["uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"])
def test_every_integer_type(name):
    if not hasattr(torch, name):
        pytest.skip("this torch lacks it")
    values = ints(0, 100, dtype=getattr(torch, name))
    with torchguard.guard() as report:
        check_indices(values, 101)
        check_indices(values, 2**40, ignore=-100)
    assert report.checks == {"check_indices": 2} and not report.unchecked
    assert refusal(check_indices, values, 100, ignore=100 - 256).value == 100


def test_odd_sizes_and_shapes(device):
    with torchguard.guard():
        check_indices(ints().to(device), 0)
        check_indices(ints(1).to(device), 2**64)
        check_indices(ints(-1).to(device), 0, ignore=-1)
        check_indices(ints(2).to(device), numpy.int64(3))
    assert refusal(check_indices, ints(0).to(device), 0).value == 0
    assert refusal(check_indices, ints(3).to(device)[0], 3).position == ()
    assert refusal(check_indices, ints([0, 1], [3, 1]).to(device).t(), 3).position == (0, 1)


def test_a_name_stays_text_in_the_reproducer():
    name = "x'); raise SystemExit('\n"
    error = refusal(check_indices, ints(5), 3, name=name)
    with pytest.raises(torchguard.InvalidInputError) as again:
        exec(error.reproducer(), {})
    assert again.value.argument == name


def test_the_sample_is_named():
    slots = torch.arange(24).view(8, 3) % 7
    slots[5, 1] = 70
    with torchguard.guard(), pytest.raises(torchguard.InvalidInputError) as caught:
        for (batch,) in DataLoader(TensorDataset(slots), 4):
            check_indices(batch, 7)
    assert caught.value.samples == (5,)


@since(2, 4)
def test_under_vmap_the_whole_batch_is_checked():
    def checked(ids):
        check_indices(ids, 3)
        return ids

    assert refusal(torch.vmap(checked), ints([0, 1], [7, 2])).value == 7


@since(2, 4)
def test_values_that_cannot_be_read_are_counted():
    with torchguard.guard() as report:
        check_indices(ints(0, 7).to_sparse(), 3)
    assert ["sparse" in reason for reason in report.unchecked] == [True]


@since(2, 4)
@pytest.mark.cuda
@pytest.mark.loses_context
def test_in_a_cuda_graph(gpu_values):
    slots, graph = ints(0, 1).cuda(), torch.cuda.CUDAGraph()
    report = torchguard.enable()
    with torch.cuda.graph(graph):
        check_indices(slots, 3, name="slots")
    graph.replay()
    settle()
    assert not report.unchecked
    slots.copy_(ints(0, 3))
    with pytest.raises(torchguard.KernelError, match=r"check_indices: slots\[1\] is 3"), torchguard.guard(wait=False):
        graph.replay()
        settle()


class TestCompiled:
    pytestmark = USES_INDUCTOR

    @staticmethod
    def doubled(ids, size):
        check_indices(ids, size, name="ids")
        return ids * 2

    @pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
    @pytest.mark.parametrize("dynamic", [False, True])
    def test_one_graph_follows_the_settings(self, backend, dynamic, fresh_compiler):
        compiled = torch.compile(self.doubled, backend=backend, dynamic=dynamic, fullgraph=True)
        error = refusal(compiled, ints(1, 5), 5)
        assert (error.op, error.argument, error.position) == ("check_indices", "ids", (1,))
        assert 'check_indices(ids, size, name="ids")' in str(error) or backend == "eager"  # which keeps no lines
        assert compiled(ints(1, 5), 5).tolist() == [2, 10]
        with torchguard.guard(skip="check_indices"):
            compiled(ints(1, 5), 5)
        assert fresh_compiler["stats"]["unique_graphs"] == 1

    def test_a_numpy_size_is_counted_and_breaks_no_graph(self, fresh_compiler):
        compiled = torch.compile(self.doubled, backend="aot_eager", fullgraph=True)
        with torchguard.guard() as report:
            assert compiled(ints(1), numpy.int64(5)).tolist() == [2]
        assert ["numpy" in reason for reason in report.unchecked] == [True]

    def test_a_graph_from_before_the_guard_has_no_check(self):
        graphs = []
        compiled = torch.compile(self.doubled, backend=lambda graph, _: graphs.append(graph.code) or graph)
        compiled(ints(1), 5)
        torch._dynamo.reset()
        with torchguard.guard():
            compiled(ints(1), 5)
        assert ["torchguard" in code for code in graphs] == [False, True]

    def test_large_values_that_the_graph_computes(self):
        compiled = torch.compile(lambda ids: self.doubled(ids[:, None] + ids, 1999).sum(), fullgraph=True)
        assert refusal(compiled, torch.arange(1001)).position == (999, 1000)

    def test_in_inference_mode(self):
        with torch.inference_mode():
            assert refusal(torch.compile(self.doubled, fullgraph=True), ints(1, 5), 5).value == 5

    @pytest.mark.parametrize("writes", [False, True])
    def test_the_custom_kernel_has_to_wait_for_the_check(self, writes):
        launches, library = [], torch.library.Library("tests_of_check_indices", "FRAGMENT")
        name = "fill" if writes else "make"
        library.define(f"{name}(Tensor ids, Tensor(a!) out) -> ()" if writes else f"{name}(Tensor ids) -> Tensor")
        library.impl(name, lambda ids, *out: launches.append(ids) or (None if out else ids * 1.0), "CPU")
        library.impl(name, lambda ids, *out: None if out else ids * 1.0, "Meta")
        kernel = getattr(torch.ops.tests_of_check_indices, name)

        def launch(ids, out):
            check_indices(ids, 3)
            return kernel(ids, out) if writes else kernel(ids)

        compiled, good = torch.compile(launch, fullgraph=True), ints(1, 2)
        with torchguard.guard():
            compiled(good, torch.zeros(2))
        refusal(compiled, ints(1, 3), torch.zeros(2))
        (seen,) = launches
        # Inductor orders kernels by their data alone, so the kernel gets a copy that depends on the check.
        assert seen.tolist() == [1, 2] and seen.data_ptr() != good.data_ptr()
