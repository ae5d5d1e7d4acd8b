"""Finding the launch that failed."""

import cProfile
import importlib.util
import pstats
import re
import sys
import threading

import pytest
import torch

import torchguard

from .. import extension
from ..support import ON_STAND_IN, REFUSED_LAUNCH, empty, raises_plainly, settle, since

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("stand_in")]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    if not ON_STAND_IN:
        pytest.skip("the extension has no device code, so it runs only on the stand-in")
    built = extension.build("faulty", tmp_path_factory.mktemp("extension"))
    spec = importlib.util.spec_from_file_location("faulty", built)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def located(step):
    """The message for a step that plain torch blames on its innocent `x * 2`."""
    with raises_plainly(REFUSED_LAUNCH) as plain:
        step(empty(8, 8, 89, requires_grad=True))
    assert "guilty" not in str(plain.traceback.filter(lambda entry: str(entry.path) == __file__)[-1].statement)
    with torchguard.guard(locate=True):
        step(empty(8, 8, 64, requires_grad=True))
    with pytest.raises(torchguard.KernelError) as caught, torchguard.guard(locate=True):
        step(empty(8, 8, 89, requires_grad=True))
    message = str(caught.value)
    assert re.search(r"called  tests/locate/test_locate.py:\d+, .*# guilty", message), message
    assert all(words in message for words in ("CUDA refused", "(1024, 1024, 64)", "the process can go on"))
    settle()
    return message


def test_a_pybind_function(faulty):
    def step(x):
        faulty.launch(x.size(-1))  # guilty
        return x * 2

    assert located(step).startswith("faulty.launch() launched a kernel that failed: CUDA error: invalid")


@since(1, 6)
def test_a_torch_library_op(faulty):
    def step(x):
        x = torch.ops.faulty.scale(x)  # guilty
        return x * 2

    assert re.match(r"(torch\.ops\.faulty|.*)\.scale(\(\))? launched", located(step))


def test_a_python_function_that_launches_through_ctypes(stand_in):
    grid, block = stand_in.Dim3(8, 8, 1), stand_in.Dim3(1, 1, 1)

    def my_kernel(x):
        block.z = x.size(-1)
        stand_in.launch(None, grid, block)  # guilty
        return x * 2

    assert "my_kernel() launched" in located(my_kernel).splitlines()[0]


def test_the_backward_pass_of_a_custom_function(faulty):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            faulty.launch(grad.size(-1))  # guilty
            return grad * 2

    assert located(lambda x: Scale.apply(x).sum().backward()).startswith("faulty.launch() launched")


def test_the_last_line_of_the_block(stand_in):
    settle()
    grid, block = stand_in.Dim3(8, 8, 1), stand_in.Dim3(1, 1, 89)
    with pytest.raises(torchguard.KernelError, match="# guilty"), torchguard.guard(locate=True):
        stand_in.launch(None, grid, block)  # guilty


def test_no_clean_up_is_skipped(stand_in):
    settle()
    grid, block, lock, cleaned = stand_in.Dim3(8, 8, 1), stand_in.Dim3(1, 1, 89), threading.Lock(), []
    with pytest.raises(torchguard.KernelError, match="# guilty"), torchguard.guard(locate=True):
        with lock, torch.no_grad():
            try:
                stand_in.launch(None, grid, block)  # guilty
            finally:
                cleaned.append(True)
    assert cleaned and not lock.locked() and torch.is_grad_enabled()


def test_an_op_that_fails_by_itself():
    x = empty(65536, 1, 4, 4)
    with pytest.raises(torchguard.KernelError, match=r"(?s)fractional_max_pool2d\(\) launched.*# guilty"):
        with torchguard.guard(locate=True, skip="layers"):
            torch.nn.functional.fractional_max_pool2d(x, 2, (2, 2))  # guilty


def test_a_lost_context_is_said_to_be_lost(stand_in):
    settle()
    with pytest.raises(torchguard.KernelError, match="(?s)device-side assert.*must be restarted"):
        with torchguard.guard(locate=True):
            stand_in.state.poisoned = 1


def test_an_error_from_before_the_block_is_raised_but_not_blamed_on_it(stand_in):
    settle()
    stand_in.launch_bad_kernel()
    with pytest.raises(torchguard.KernelError, match="earlier code"), torchguard.guard(locate=True):
        pytest.fail("the block must not start")


def test_locating_goes_on_after_a_caught_error_and_inside_a_plain_block(faulty):
    settle()
    found = 0
    with torchguard.guard(locate=True), torchguard.guard():
        for _ in range(3):
            try:
                faulty.launch(89)
            except torchguard.KernelError as error:
                found += "faulty.launch()" in str(error)
    assert found == 3


def test_it_costs_nothing_when_off(stand_in):
    def launches(**options):
        with stand_in.measure() as seen, torchguard.guard(**options):
            hooked = sys.getprofile() is not None
        return seen.launches > 0, hooked

    assert launches() == (False, False)
    assert launches(locate=True) == (True, True)
    assert sys.getprofile() is None and sys.gettrace() is None


def test_a_python_profiler_is_put_back_and_a_debugger_is_left_in_place(faulty):
    def watcher(*_):
        return None

    settle()
    sys.setprofile(watcher)
    sys.settrace(watcher)
    try:
        with pytest.raises(torchguard.KernelError, match="faulty.launch"), torchguard.guard(locate=True):
            assert sys.gettrace() is watcher and sys.getprofile() is not watcher
            faulty.launch(89)
        assert sys.getprofile() is sys.gettrace() is watcher
    finally:
        sys.setprofile(None)
        sys.settrace(None)


def test_cprofile_is_put_back():
    def afterwards():
        pass

    profile = cProfile.Profile()
    profile.enable()
    with torchguard.guard(locate=True):
        empty(1)
    afterwards()
    profile.disable()
    assert "afterwards" in {name for _, _, name in pstats.Stats(profile).stats}


def everything_said(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def test_without_locate_a_raw_error_keeps_its_type_and_gains_one_note(stand_in):
    def step():
        x = empty(3)
        stand_in.launch_bad_kernel()
        x * 2

    with raises_plainly(REFUSED_LAUNCH) as plain:
        step()
    with raises_plainly(REFUSED_LAUNCH) as guarded, torchguard.guard(), torchguard.guard():
        step()
    assert guarded.type is plain.type and "torchguard:" not in everything_said(plain.value)
    said = everything_said(guarded.value)
    assert said.count("torchguard: CUDA refused") == 1 and "may be innocent" in said and "locate=True" in said


@pytest.mark.parametrize("call", [lambda: empty(2**40), lambda: empty(2) + empty(3)])
def test_other_errors_are_not_taken_for_a_kernels(call):
    with raises_plainly() as caught, torchguard.guard():
        call()
    assert "may be innocent" not in everything_said(caught.value)
