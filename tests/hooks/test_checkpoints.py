"""A checkpointed forward pass is run again with the settings that it first had."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torchguard

from ..support import empty, output_of, since

pytestmark = pytest.mark.filterwarnings("ignore")
each_form = pytest.mark.parametrize(
    "options",
    [
        pytest.param(
            {}, id="as on torch 1.5", marks=pytest.mark.skipif(hasattr(torch, "compile"), reason="it is gone")
        ),
        pytest.param({"use_reentrant": True}, id="reentrant", marks=since(1, 11)),
        pytest.param({"use_reentrant": False}, id="not reentrant", marks=since(1, 11)),
    ],
)


@each_form
@pytest.mark.parametrize("guarded_pass, checks", [("forward", 2), ("backward", 0)])
def test_the_forward_pass_decides(options, guarded_pass, checks):
    x, labels, block = torch.zeros(2, 3, requires_grad=True), torch.tensor([0, 1]), torchguard.guard()
    with block as report:
        pass
    with block if guarded_pass == "forward" else contextlib.nullcontext():
        loss = checkpoint(lambda x: F.cross_entropy(x, labels).exp(), x, **options)
    with block if guarded_pass == "backward" else contextlib.nullcontext():
        loss.backward()
    assert report.checks.get("cross_entropy", 0) == checks and x.grad is not None


@since(2, 4)
@pytest.mark.cuda
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_fallback_is_taken_again_after_the_block(use_reentrant, small_threshold):
    small_threshold("softmax", "elements", 20, backward=True)
    x = empty(4, 5, 3, requires_grad=True)
    with torchguard.guard() as report:
        y = checkpoint(lambda x: x.softmax(1), x, use_reentrant=use_reentrant)
    before = report.fallbacks.get("softmax", 0)
    y.backward(torch.empty_like(y))
    assert report.fallbacks["softmax"] == before + 1


@since(2, 4)
@pytest.mark.slow
def test_the_module_may_be_imported_later():
    code = """
        import torch, torchguard
        with torchguard.guard() as report:
            from torch.utils.checkpoint import checkpoint
            x = torch.zeros(2, requires_grad=True)
            y = checkpoint(lambda x: x[torch.tensor([1])], x, use_reentrant=True)
        y.backward()
        print(report.checks)
    """
    assert output_of(code) == "{'index': 2}"
