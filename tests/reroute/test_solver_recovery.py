"""A broken GPU solver, injected by the stand-in."""

import contextlib

import pytest
import torch

import torchguard
from torchguard.reroute.fallback_call import FallbackCall
from torchguard.runtime import internals

from ..support import RELEASE, assert_close, before, fallback_warnings, output_of, raises_plainly, settle, since

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::torchguard.FallbackWarning")]
SOLVER_ERROR = "invalid argument|CUBLAS_STATUS|CUSOLVER_STATUS|singular"


@pytest.fixture
def break_(stand_in, monkeypatch, request):
    from ..drygpu import values

    with contextlib.ExitStack() as stack:
        if values.CAN_COMPUTE:
            request.getfixturevalue("gpu_values")
        elif RELEASE >= (2, 4):
            stack.enter_context(values.solver_checks())
        yield lambda routine: monkeypatch.setenv("DRYGPU_BROKEN", routine)


@pytest.fixture
def matrices():
    return torch.rand(1, 14400, 3, 3) + 3 * torch.eye(3)


def with_out(function):
    def call(a):
        out = a.new_empty(0)
        assert function(a, out=out) is out
        return out

    return call


NEEDS_A_KERNEL = since(2, 9)  # to write `out`, and the stand-in gives kernels values only from then
FORMS = [
    lambda a: torch.inverse(a),
    lambda a: torch.inverse(input=a),
    lambda a: a.inverse(),
    pytest.param(with_out(lambda a, out: torch.inverse(a, out=out)), marks=NEEDS_A_KERNEL),
    pytest.param(lambda a: torch.linalg.inv(a), marks=since(1, 8)),
    pytest.param(lambda a: torch.linalg.inv_ex(a).inverse, marks=since(1, 9)),
    pytest.param(with_out(lambda a, out: torch.linalg.inv(a, out=out)), marks=NEEDS_A_KERNEL),
    pytest.param(
        with_out(lambda a, out: torch.linalg.inv_ex(a, out=(out, a.new_empty(0, dtype=torch.int32)))[0]),
        marks=NEEDS_A_KERNEL,
    ),
]


@pytest.mark.parametrize("invert", FORMS)
def test_inverse_returns_the_cpus_answer_on_the_gpu(invert, matrices, break_):
    on_gpu = matrices.cuda()
    break_("getrf")
    with raises_plainly(SOLVER_ERROR):
        invert(on_gpu)
        settle()
    with fallback_warnings() as warned, torchguard.guard():
        result = invert(on_gpu)
    settle()
    assert (result.device, result.dtype) == (on_gpu.device, on_gpu.dtype)
    assert_close(result, matrices.inverse())
    (warning,) = warned
    assert "running on the CPU" in str(warning.message)
    assert any(words in str(warning.message) for words in SOLVER_ERROR.split("|")[:3])


def test_the_answer_has_the_layout_of_an_inverse(matrices, break_):
    break_("getrf")
    with torchguard.guard():
        assert matrices.cuda().inverse().stride()[1:] == matrices.inverse().stride()[1:]


def test_out_is_written_even_when_it_is_the_input(matrices, gpu_values, break_):
    a, out = matrices.cuda(), matrices.cuda()
    break_("getrf")
    with torchguard.guard():
        torch.inverse(a, out=out)
        torch.linalg.inv(a[0], out=a[0])
    assert_close(out, matrices.inverse())
    assert_close(a, matrices.inverse())


def spd(*batch):
    a = torch.rand(*batch, 3, 3, dtype=torch.float64)
    return a @ a.transpose(-1, -2) + torch.eye(3, dtype=torch.float64)


SOLVERS = [
    ("inverse", "getrf", "torch.inverse", lambda: [spd(4)], {}),
    ("solve", "getrf", "torch.linalg.solve", lambda: [spd(4), spd(4)], {}),
    ("cholesky", "potrf", "torch.linalg.cholesky", lambda: [spd(4)], {}),
    ("eigh", "syev", "torch.linalg.eigh", lambda: [spd(4)], {}),
    ("eigh", "syev", "torch.linalg.eigvalsh", lambda: [spd(4)], {}),
    ("solve_triangular", "trsm", "torch.linalg.solve_triangular", lambda: [spd(4), spd(4)], {"upper": False}),
]
each_solver = pytest.mark.parametrize("rule, routine, name, make, options", SOLVERS)


def first(result):
    return result[0] if isinstance(result, tuple) else result


@since(2, 0)
@each_solver
def test_each_solver_recovers(rule, routine, name, make, options, break_):
    inputs = make()
    on_gpu = [tensor.cuda() for tensor in inputs]
    break_(routine)
    with raises_plainly(SOLVER_ERROR):
        internals.names.lookup(name)(*on_gpu, **options)
    with torchguard.guard() as report:
        assert_close(
            first(internals.names.lookup(name)(*on_gpu, **options)),
            first(internals.names.lookup(name)(*inputs, **options)),
        )
    assert report.fallbacks == {rule: 1}
    with torchguard.guard(strict=True), pytest.raises(
        torchguard.UnsafeCallError, match="the GPU's solver failed"
    ) as caught:
        internals.names.lookup(name)(*on_gpu, **options)
    with pytest.raises(torchguard.UnsafeCallError):
        exec(caught.value.reproducer(), {})


@each_solver
def test_the_gradient_does_not_need_the_broken_routine(rule, routine, name, make, options, gpu_values, break_):
    inputs = [tensor.requires_grad_() for tensor in make()]
    on_gpu = [tensor.detach().cuda().requires_grad_() for tensor in inputs]
    break_(routine)
    with torchguard.guard():
        result = first(internals.names.lookup(name)(*on_gpu, **options))
    result.sum().backward()
    first(internals.names.lookup(name)(*inputs, **options)).sum().backward()
    for mine, expected in zip(on_gpu, inputs):
        assert_close(mine.grad, expected.grad)


@since(2, 4)
def test_a_handle_that_cannot_be_created(stand_in):
    code = """
        import torch, torchguard
        from tests.drygpu import controls
        a = 2 * torch.eye(3)
        try:
            torch.linalg.cholesky(a.cuda())
        except RuntimeError as error:
            print("cusolverDnCreate" in str(error))
        torchguard.enable()
        print(torch.equal(torch.linalg.cholesky(a.cuda()).cpu(), torch.linalg.cholesky(a)))
    """
    assert output_of(code, DRYGPU_BROKEN="cusolverDnCreate").split() == ["True", "True"]


def test_a_failed_configuration_is_not_tried_again(matrices, break_, monkeypatch):
    attempts, attempt = [], FallbackCall.on_its_device
    monkeypatch.setattr(FallbackCall, "on_its_device", lambda each: attempts.append(len(each.args[0])) or attempt(each))
    break_("getrf")
    with fallback_warnings() as warned, torchguard.guard() as report:
        for count in (100, 100, 50, 100):
            torch.inverse(matrices[0, :count].cuda())
    assert attempts == [100, 50]
    assert len(warned) == 1 and report.fallbacks == {"inverse": 4}


def test_a_working_solver_is_untouched_and_gains_no_wait(matrices, gpu_values, stand_in):
    on_gpu = matrices.cuda()
    with stand_in.measure() as plain:
        expected = on_gpu.inverse()
    with torchguard.guard(strict=True) as report, stand_in.measure() as guarded:
        result = on_gpu.inverse()
    assert torch.equal(result, expected) and report.checks == {"inverse": 1}
    assert guarded.stream_waits == plain.stream_waits


@pytest.mark.parametrize("broken", ["getrf", "nothing"])
def test_an_earlier_kernels_error_is_not_swallowed(broken, matrices, break_, stand_in):
    on_gpu = matrices.cuda()
    break_(broken)
    with torchguard.guard() as report, pytest.raises(torchguard.KernelError, match="earlier code.*invalid") as caught:
        stand_in.launch_bad_kernel()
        torch.inverse(on_gpu)
    assert "can go on" in str(caught.value) and not report.fallbacks


def test_a_context_that_dies_during_the_call_is_not_retried(matrices, stand_in, monkeypatch):
    attempt = FallbackCall.on_its_device

    def assert_arrives_late(request):
        stand_in.state.poisoned = 1
        return attempt(request)

    on_gpu = matrices.cuda()
    monkeypatch.setattr(FallbackCall, "on_its_device", assert_arrives_late)
    with torchguard.guard() as report, pytest.raises(torchguard.KernelError, match="must be restarted"):
        torch.inverse(on_gpu)
    assert not report.fallbacks


def test_a_singular_matrix_raises_torchs_error_on_the_cpu_too(break_):
    break_("getrf")
    kind = getattr(getattr(torch, "linalg", None), "LinAlgError", RuntimeError)
    with torchguard.guard(), pytest.raises(kind, match="singular"):
        torch.inverse(torch.zeros(20, 3, 3).cuda())


def test_a_singular_matrix_is_not_retried(gpu_values):
    with torchguard.guard() as report, pytest.raises(RuntimeError, match="singular") as caught:
        torch.inverse(torch.zeros(20, 3, 3).cuda())
    assert caught.type is getattr(torch.linalg, "LinAlgError", RuntimeError) and not report.fallbacks


@pytest.mark.parametrize("shape, error", [((3, 4), "square"), ((2**17, 2**17), "out of memory")])
def test_shape_errors_and_lack_of_memory_are_not_retried(shape, error, stand_in):
    with torchguard.guard() as report, raises_plainly(error):
        torch.inverse(torch.empty(*shape, device="cuda"))
    assert not report.fallbacks


@since(2, 0)
def test_nan_in_the_input_is_not_blamed_on_the_solver(break_):
    break_("syev")
    with torchguard.guard() as report, raises_plainly("CUSOLVER_STATUS"):
        torch.linalg.eigh(torch.full((3, 3), float("nan")).cuda())
    assert not report.fallbacks


@before(1, 10)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_old_batched_solve_beyond_its_limit(stand_in):
    a, b = torch.eye(2).repeat(2, 1, 1), torch.rand(2, 2, 1025)
    with torchguard.guard() as report:
        assert_close(torch.solve(b.cuda(), a.cuda()).solution, b)
    assert report.fallbacks == {"solve": 1}
