"""PyTorch's own samples of every op and module, forward and backward.

Importing them takes seconds, so the tests are numbered shares of the lists, which only a running test reads.
"""

import functools
import itertools
import re

import pytest
import torch

from ..rules.test_opinfo import NAMES as GUARDED_OPS
from ..support import ON_STAND_IN, since
from .comparison import differences_by_mode, in_words
from .modes import MODES
from .training import descend

pytestmark = [since(2, 4), pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SHARES = 8
# Under any dispatch mode, and so under finite="op", torch differentiates these by another formula, whose result has
# other strides, last bits or signs of zero. There they are compared with a mode that does nothing.
OTHER_FORMULA_UNDER_A_DISPATCH_MODE = {"max", "min", "ormqr", "cumprod", "masked.cumprod", "linalg.vander"}
READS_UNINITIALISED_MEMORY = re.compile("empty|lstsq")
DTYPES = [torch.float32, torch.int64, torch.complex64, torch.bool]  # the first that an op supports


def some(samples):
    """Three, spread out, because neighbours differ little."""
    return list(itertools.islice(samples, 0, 9, 4))


def tensors_in(value):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def fresh_copy(run, value):
    """A call may change its arguments."""

    if type(value) in (list, tuple):
        return type(value)(fresh_copy(run, item) for item in value)
    if type(value) is dict:
        return {key: fresh_copy(run, item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return run.follow(value.detach().clone().requires_grad_(value.requires_grad))
    return value


def total_of(outputs):
    """A loss that depends on all of them, or None if none has a gradient."""
    dense = [output.to_dense() for output in tensors_in(outputs) if output.requires_grad]
    return sum(output.abs().sum() for output in dense) if dense else None


def gradients_of(loss, inputs):
    """Without `backward()`, where `finite` would rightly refuse the NaN that some samples give."""
    return () if loss is None else torch.autograd.grad(loss, inputs, allow_unused=True, retain_graph=True)


def call_op(info, samples, run):
    for sample in samples:
        arguments, options = fresh_copy(run, ([sample.input, *sample.args], sample.kwargs))
        outputs = info.op(*arguments, **options)
        leaves = [tensor for tensor in tensors_in([arguments, options]) if tensor.requires_grad]
        differentiable = sample.output_process_fn_grad(outputs) if leaves else ()
        run.record([outputs, gradients_of(total_of(differentiable), leaves), tensors_in(arguments)])


def call_module(info, samples, run):
    for sample in samples:
        arguments, options = fresh_copy(run, (sample.constructor_input.args, sample.constructor_input.kwargs))
        module = info.module_cls(*arguments, **options).float()
        arguments, options = fresh_copy(run, (sample.forward_input.args, sample.forward_input.kwargs))
        outputs = module(*arguments, **options)
        leaves = [
            tensor for tensor in [*tensors_in([arguments, options]), *module.parameters()] if tensor.requires_grad
        ]
        loss = total_of(outputs)
        gradients = gradients_of(loss, leaves)
        run.record([tensors_in(outputs), gradients, module])
        if gradients and all(tensor.to_dense().isfinite().all() for tensor in tensors_in([loss, gradients])):
            descend(run, loss, *leaves)


def idle_dispatch_mode():
    class Idle(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    return Idle()


def differences_of(info, program, device="cpu", with_values=True):
    if info.name not in OTHER_FORMULA_UNDER_A_DISPATCH_MODE:
        return differences_by_mode(program, device, MODES, with_values=with_values)
    modes = dict(MODES)
    op_level = {"finite_op": modes.pop("finite_op")}
    return {
        **differences_by_mode(program, device, modes),
        **differences_by_mode(program, device, op_level, plain_mode=idle_dispatch_mode),
    }


def assert_unchanged(differences_by_name):
    assert differences_by_name
    changed = [f"{name}\n{in_words(differences)}" for name, differences in differences_by_name.items() if differences]
    if changed:
        pytest.fail("\n".join(changed), pytrace=False)


def is_repeatable(info, device):
    if device == "cuda" and not ON_STAND_IN:
        return False  # a card adds with atomics, in any order
    return not (getattr(info, "has_nondeterministic_output", False) or READS_UNINITIALISED_MEMORY.search(info.name))


def differences_of_ops(infos, device):
    found = {}
    for info in infos:
        dtype = next((dtype for dtype in DTYPES if dtype in info.supported_dtypes(device)), None)
        if dtype is None or "jiterator" in info.name:
            continue  # it exists only on CUDA
        is_inexact = dtype.is_floating_point or dtype.is_complex
        has_gradient = is_inexact and info.supports_autograd and dtype in info.supported_backward_dtypes(device)
        program = functools.partial(call_op, info, some(info.sample_inputs(device, dtype, requires_grad=has_gradient)))
        found[f"{info.name} {info.variant_test_name}"] = differences_of(
            info, program, device, is_repeatable(info, device)
        )
    return found


@pytest.mark.parametrize("share", range(SHARES))
def test_every_op(share):
    from torch.testing._internal.common_methods_invocations import op_db

    assert_unchanged(differences_of_ops(op_db[share::SHARES], "cpu"))


@pytest.mark.cuda
@pytest.mark.parametrize("name", GUARDED_OPS)
def test_each_guarded_op_on_cuda(name, gpu_values):
    """Only there do checks wait or record."""
    from torch.testing._internal.common_methods_invocations import op_db

    if ON_STAND_IN and name.endswith("embedding_bag"):
        pytest.skip("the stand-in cannot compute the gradient of a sum of bags")
    assert_unchanged(differences_of_ops([info for info in op_db if info.name == name], "cuda"))


@pytest.mark.parametrize("share", range(SHARES))
def test_every_module(share):
    from torch.testing._internal.common_modules import module_db

    found = {}
    for info in module_db[share::SHARES]:
        inputs = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)
        samples = some(sample for sample in inputs if sample.forward_input)
        found[info.name] = differences_of(info, functools.partial(call_module, info, samples))
    assert_unchanged(found)
