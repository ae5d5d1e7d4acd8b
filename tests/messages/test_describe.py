import pytest
import torch

import torchguard

from ..support import since


def facts(tensor):
    return {line[2:16].strip(): line[16:] for line in torchguard.describe(tensor).splitlines()[1:]}


def test_a_strided_view_with_nan_and_inf(device):
    x = torch.tensor([[9, 1.5, float("nan")], [9, -2, float("inf")], [9, 0, -float("inf")]]).to(device).requires_grad_()
    view = x[:, 1:].t()
    assert facts(view) == {
        **{"shape": "[2, 3]", "dtype": "float32", "device": str(x.device), "strides": "[1, 3]", "contiguous": "False"},
        **{"offset": "1", "requires_grad": "True", "grad_fn": type(view.grad_fn).__name__},
        **{"range": "-2 to 1.5", "NaN": "1", "inf": "2"},
    }
    assert facts(x)["grad"] == "None (a leaf)"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make, expected",
    [
        (lambda: torch.empty(0, 3), {"shape": "[0, 3]", "values": "none (empty)"}),
        (lambda: torch.tensor(2**62 + 1), {"shape": "[]", "range": f"{2**62 + 1} to {2**62 + 1}"}),
        (lambda: torch.tensor([True, False]), {"range": "False to True"}),
        (lambda: torch.tensor([1, 2]).half(), {"dtype": "float16", "range": "1 to 2"}),
        (lambda: torch.full((1,), float("nan")).expand(10**12), {"range": "no finite value", "NaN": f"{10**12:,}"}),
        (
            lambda: torch.eye(3).to_sparse() * 2,
            {"layout": "sparse_coo", "stored": "3 values, counted below", "range": "2 to 2"},
        ),
        (lambda: torch.quantize_per_tensor(torch.ones(1), 0.5, 0, torch.quint8), {"range": "1 to 1"}),
        pytest.param(lambda: torch.tensor([3 + 4j, 0]), {"range": "0 to 5 (of the magnitudes)"}, marks=since(1, 8)),
        pytest.param(lambda: torch.empty(2, device="meta"), {"values": "none (a meta tensor)"}, marks=since(1, 9)),
        pytest.param(
            lambda: torch.eye(2).to_sparse_csr(), {"layout": "sparse_csr", "range": "1 to 1"}, marks=since(2, 0)
        ),
        pytest.param(
            lambda: torch.nested.nested_tensor([torch.ones(1), torch.zeros(2)]),
            {"layout": "nested", "range": "0 to 1"},
            marks=since(2, 0),
        ),
    ],
)
def test_unusual_tensors(make, expected):
    assert expected.items() <= facts(make()).items()


@pytest.mark.cuda
def test_a_dead_device_leaves_the_metadata(stand_in):
    x = torch.ones(2, 3).cuda()
    assert facts(x)["range"] == "1 to 1"
    stand_in.state.poisoned = 1
    assert facts(x)["shape"] == "[2, 3]" and "device-side assert" in facts(x)["values"]


def test_anything_else_is_a_type_error():
    with pytest.raises(TypeError, match="takes a tensor, or dicts, lists and tuples of them, not list"):
        torchguard.describe([1])


def test_a_whole_batch():
    ids, mask = torch.arange(3), torch.ones(2)
    described = torchguard.describe(({"ids": ids, "names": ["a", "b"]}, [mask]))
    assert described.split("\nbatch") == [
        f'batch[0]["ids"]: {torchguard.describe(ids)}',
        '[0]["names"]: list',
        f"[1][0]: {torchguard.describe(mask)}",
    ]
