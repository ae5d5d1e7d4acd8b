import dataclasses
import gc
import os
import sys

import pytest
import torch

import torchguard
from torchguard import hooks, lifecycle
from torchguard.front import binary
from torchguard.reroute import known_bugs, rule, table
from torchguard.state import internal_errors, policy

from .support import ON_STAND_IN, RELEASE, WITH_FRONT

# torch takes this variable to mean its own CI. Inductor then fails on ops that it otherwise leaves to their kernels.
IN_CI = bool(os.environ.pop("CI", ""))
# Inductor would spend 20 seconds on trying the compiler, and start a pool of processes that each import torch.
os.environ.update(TORCHINDUCTOR_VEC_ISA_OK="1", TORCHINDUCTOR_COMPILE_THREADS="1")


def pytest_report_header():
    if os.environ.get("ONE_TEST_PER_PROCESS"):  # naming the card would start CUDA before the workers are forked
        return None
    device = "the stand-in" if ON_STAND_IN else torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    return f"torch {torch.__version__}, CUDA device: {device}, compiled front: {WITH_FRONT}"


def pytest_sessionstart():
    if WITH_FRONT and binary.find() is None:
        pytest.exit("TORCHGUARD_FRONT=1, but the front is not built. Use `make test-front`.", returncode=1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        reason = "no GPU, and " + os.environ.get("DRYGPU_UNAVAILABLE", "the stand-in is not loaded (use `make test`)")
        if IN_CI:
            pytest.fail(f"the CUDA suite may not be skipped in CI: {reason}", pytrace=False)
        pytest.skip(reason)
    if item.get_closest_marker("loses_context") and not ON_STAND_IN and not os.environ.get("ONE_TEST_PER_PROCESS"):
        pytest.skip("it would end this process's use of the GPU; `make gpu` runs it")


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Or else each collection, and each search of the heap, would go through all that the suite has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_guard(request):
    torch.manual_seed(0)
    yield
    torchguard.uninstall()
    guards_own_errors = sorted(internal_errors.seen)
    lifecycle.reset()
    if ON_STAND_IN:
        from .drygpu import controls

        controls.heal()
    if torch.cuda.is_initialized() and (ON_STAND_IN or not request.node.get_closest_marker("loses_context")):
        if torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"] > 2**28:  # the quick way
            gc.collect()  # `pytest.raises(...) as caught` ties a test's tensors into a cycle
        torch.cuda.empty_cache()
    assert not policy.blocks.get()
    assert not guards_own_errors, "torchguard's own code failed; the log has the traceback"


@pytest.fixture
def guards_own_errors():
    """For a test that causes an internal error on purpose: the tasks that failed."""
    yield internal_errors.seen
    internal_errors.seen.clear()


@pytest.fixture
def stand_in():
    """The stand-in's controls, for what a real GPU cannot be made to do or to tell."""
    if not ON_STAND_IN:
        pytest.skip("needs the stand-in's counters or injected faults")
    from .drygpu import controls

    return controls


@pytest.fixture
def gpu_values():
    """CUDA tensors that hold real values."""
    if not ON_STAND_IN:
        yield
        return
    from .drygpu import values

    if not values.CAN_COMPUTE:
        pytest.skip(f"the stand-in computes no values on torch {RELEASE[0]}.{RELEASE[1]}")
    values.compute()
    yield
    values.compute(False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu_values")
    return request.param


@pytest.fixture
def check_first(monkeypatch):
    """Check CPU tensors before the kernel, as on a GPU, instead of letting the CPU kernel find the fault."""
    make_call = hooks.layer.make_call
    monkeypatch.setattr(
        hooks.layer, "make_call", lambda *args, **kwargs: make_call(*args, **{**kwargs, "on_cpu": False})
    )


@pytest.fixture
def small_threshold(monkeypatch):
    """Replace the known-bad table by one row, so that fallbacks run on tensors small enough to compare."""

    def impose(name, measure, most, **fields):
        bug = dataclasses.replace(
            next(row for row in table.KNOWN_BUGS if row.rule == name or name == "cholesky"),
            **{"rule": name, "measure": measure, "at": most + 1, "when": None, "forms": (), "backward": False},
            **{"fallback": known_bugs.Fallback.SPLIT, "established": known_bugs.ALWAYS, "fails_with": None},
        )
        monkeypatch.setattr(rule, "rows_for_this_torch", lambda: [dataclasses.replace(bug, **fields)])

    return impose


@pytest.fixture
def fresh_compiler():
    import torch._dynamo

    def reset():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        hooks.inductor._state.checked_graphs = 0

    reset()
    yield torch._dynamo.utils.counters
    reset()


@pytest.fixture
def empty_card(monkeypatch):
    """Nothing is left from other tests, and nothing of this one's."""
    thresholds = gc.get_threshold()
    monkeypatch.setattr(sys, "last_value", None, raising=False)
    gc.collect()
    torch.cuda.empty_cache()
    yield
    sys.last_value = None
    gc.set_threshold(*thresholds)


@pytest.fixture
def without_front(monkeypatch):
    """For a test of the Python path itself."""
    monkeypatch.setenv("TORCHGUARD_FRONT", "0")
