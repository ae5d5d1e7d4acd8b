import gc
import os

import pytest
import torch

import torchguard
from torchguard import hooks, limits, policy
from torchguard.explain import rerouting
from torchguard.rules import recovery

from .support import ON_STAND_IN, RELEASE


def pytest_report_header():
    device = "the stand-in" if ON_STAND_IN else torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    return f"torch {torch.__version__}, CUDA device: {device}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        reason = "no GPU, and " + os.environ.get("DRYGPU_UNAVAILABLE", "the stand-in is not loaded (use `make test`)")
        if os.environ.get("CI"):
            pytest.fail(f"the CUDA suite may not be skipped in CI: {reason}", pytrace=False)
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def fresh_guard():
    torch.manual_seed(0)
    yield
    torchguard.uninstall()
    for memory in (rerouting._warned, recovery._failed, policy._told):
        memory.clear()
    assert not policy.blocks.get()
    assert not policy.inside.checked and not policy.inside.rerouted
    if ON_STAND_IN:
        from .drygpu import controls

        controls.heal()
    if torch.cuda.is_initialized():
        if torch.cuda.memory_allocated() > 2**28:
            gc.collect()  # `pytest.raises(...) as caught` ties a test's tensors into a cycle
        torch.cuda.empty_cache()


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
def small_limit(monkeypatch):
    """Replace the known-bad table by one limit, so that fallbacks run on tensors small enough to compare."""

    def impose(rule, exceeded_by, certain=True):
        limit = limits.Limit(
            rule, rule, "a test's limit", exceeded_by, "it fails", "https://example.com", certain=certain
        )
        monkeypatch.setattr(limits, "applying", lambda build, name: (limit,) if name == rule else ())

    return impose
