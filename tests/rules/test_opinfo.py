"""No false alarms on PyTorch's own samples, and no change in what its error inputs raise."""

import pytest
import torch

import torchguard
from torchguard.runtime.tensors import map_tensors, tensors_in

from ..support import since

pytestmark = [since(2, 4), pytest.mark.slow, pytest.mark.front, pytest.mark.filterwarnings("ignore")]

FUNCTIONAL = """cross_entropy nll_loss binary_cross_entropy multi_margin_loss multilabel_margin_loss ctc_loss embedding
embedding_bag one_hot max_unpool1d max_unpool2d max_unpool3d pdist scaled_dot_product_attention pad grid_sample
fractional_max_pool2d fractional_max_pool3d"""
OTHERS = """__getitem__ index_put index_select index_add index_reduce index_copy index_fill take put gather
take_along_dim scatter scatter_add scatter_reduce masked_scatter repeat_interleave _segment_reduce multinomial bernoulli
normal cdist linalg.inv linalg.inv_ex linalg.solve linalg.solve_ex linalg.solve_triangular linalg.cholesky
linalg.cholesky_ex linalg.eigh linalg.eigvalsh"""
NAMES = [*(f"nn.functional.{name}" for name in FUNCTIONAL.split()), *OTHERS.split()]


@pytest.fixture(params=NAMES)
def op_infos(request):
    from torch.testing._internal.common_methods_invocations import op_db

    found = [info for info in op_db if info.name == request.param]
    assert found
    return found


@pytest.fixture(autouse=True, params=["kernel first", "check first"])
def order(request):
    if request.param == "check first":
        request.getfixturevalue("check_first")


def values_and_gradients(function, sample, differentiate):
    torch.manual_seed(0)
    arguments = map_tensors(
        lambda x: x.detach().clone().requires_grad_(differentiate and x.requires_grad), [sample.input, *sample.args]
    )
    results = list(tensors_in(function(*arguments, **sample.kwargs)))
    leaves = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
    outputs = [result.sum() for result in results if result.requires_grad]
    gradients = torch.autograd.grad(outputs, leaves, allow_unused=True) if outputs and leaves else ()
    return results, gradients


def test_samples_are_bit_identical(op_infos):
    compared = 0
    for info in op_infos:
        dtype = torch.float32 if torch.float32 in info.supported_dtypes("cpu") else torch.int64
        for sample in info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd and dtype != torch.int64):
            for function, differentiate in ((info.op, True), (info.inplace_variant, False)):
                if function is None or (not differentiate and sample.broadcasts_input):
                    continue
                with torch.set_grad_enabled(differentiate):
                    expected = values_and_gradients(function, sample, differentiate)
                    with torchguard.guard(strict=True) as report:
                        actual = values_and_gradients(function, sample, differentiate)
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
                assert not report.unchecked
                compared += 1
    assert compared


def test_error_inputs_are_caught_by_the_same_except(op_infos):
    infos = [info for info in op_infos if info.error_inputs_func]
    if not infos:
        pytest.skip("PyTorch lists no error inputs for this op")
    for info in infos:
        for error_input in info.error_inputs("cpu"):
            sample = error_input.sample_input
            with torchguard.guard(), pytest.raises(error_input.error_type):
                info.op(sample.input, *sample.args, **sample.kwargs)
