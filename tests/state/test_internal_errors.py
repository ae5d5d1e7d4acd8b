"""The guard's own faults are counted, and what the program raises into the guard is never lost."""

import contextlib
import ctypes
import gc
import signal
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import torchguard
from torchguard.rules import indexing, losses
from torchguard.state import internal_errors, policy

from ..support import RELEASE, ROOT, python, script, since

in_python = pytest.mark.usefixtures("without_front")


@since(2, 4)
@in_python
def test_a_fault_of_ours_is_counted_and_logged_once_and_the_call_runs(monkeypatch, caplog, guards_own_errors):
    monkeypatch.setattr(indexing.index_put, "definition", lambda *_: [].missing)
    x, report = torch.zeros(2), torchguard.enable()
    for _ in range(3):
        x[torch.tensor([1])] = torch.tensor([5.0])
    assert x.tolist() == [0, 5] and report.unchecked == {"a fault in torchguard while checking index_put": 3}
    assert caplog.text.count("Traceback") == 1 and "AttributeError" in caplog.text and guards_own_errors


@since(2, 4)
@in_python
def test_a_fault_of_ours_inside_a_block_is_counted_in_its_report(monkeypatch, guards_own_errors):
    monkeypatch.setattr(indexing.index_put, "definition", lambda *_: [].missing)
    with torchguard.guard() as report:
        torch.zeros(2)[torch.tensor([1])] = torch.tensor([5.0])
    assert report.unchecked == {"a fault in torchguard while checking index_put": 1}


def test_a_bare_raise_statement_is_no_interruption(guards_own_errors):
    def abstract():
        raise NotImplementedError

    assert internal_errors.attempt(abstract) is None and guards_own_errors


@pytest.mark.slow
def test_the_suite_fails_on_one(tmp_path):
    script(
        tmp_path,
        "from torchguard.state import internal_errors\ndef pytest_runtest_call(): internal_errors.seen.add('it')",
        "plant.py",
    )
    test = "tests/test_api.py::test_a_class_cannot_be_decorated"
    finished = python("-m", "pytest", "-p", "plant", test, cwd=ROOT, PYTHONPATH=str(tmp_path))
    assert finished.returncode == 1 and "own code failed" in finished.stdout


class Odd(Exception):
    pass


def _assign():
    x, index = torch.zeros(9), torch.tensor([1, 2])
    return lambda: x.__setitem__(index, 1.0)


CALLS = {
    "x[i] = v": _assign,
    "multinomial": lambda: lambda: torch.multinomial(torch.ones(3), 1),
    "cross_entropy": lambda: lambda: F.cross_entropy(torch.zeros(1, 3), torch.tensor([1])),
    "a refusal": lambda: lambda: F.cross_entropy(torch.zeros(1, 3), torch.tensor([7])),
    "a DataLoader": lambda: lambda: next(iter(torch.utils.data.DataLoader([1], 1))),
}


@contextlib.contextmanager
def handling(handler):
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, IndexError, KeyError, Odd])
@in_python
def test_what_a_signal_handler_raises_is_never_lost(name, kind):
    """The handler runs at the start of each of the guard's functions in turn, as Python would run it."""
    call, lost, reached = CALLS[name](), [], 0

    def handler(number, frame):
        raise kind("time is up")

    def interrupt_at(turn):
        calls = 0

        def trace(frame, event, _):
            nonlocal calls
            is_a_generator = frame.f_code.co_flags & 0x20  # Python also calls this to close one, but no handler
            if "torchguard/" in frame.f_code.co_filename and not is_a_generator:
                calls += 1
                if calls == turn:
                    interrupt_at.fired = frame.f_code.co_name
                    handler(signal.SIGUSR1, frame)

        interrupt_at.fired = None
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(None)

    torchguard.enable()
    with contextlib.suppress(torchguard.InvalidInputError):
        call()
    with handling(handler):
        for turn in range(1, 2000, 1 if name != "a refusal" else 7):
            try:
                interrupt_at(turn)
            except Exception as error:
                if "time is up" in str(error):
                    reached += 1
                    continue
            if interrupt_at.fired is None:
                break
            lost.append(interrupt_at.fired)
    assert not lost and not policy.blocks.get()
    assert reached or (RELEASE < (2, 4) and name in ("x[i] = v", "multinomial"))


@since(2, 4)
@pytest.mark.parametrize("removes_itself", [False, True])
def test_real_timeouts_in_a_loop(removes_itself, request):
    gc.disable()  # Python drops what is raised in a finalizer, or in a collector's callback such as Hypothesis has
    request.addfinalizer(gc.enable)
    call, fired, caught = _assign(), [], 0

    def handler(number, frame):
        if removes_itself:
            signal.signal(number, signal.SIG_IGN)
        fired.append(number)
        raise RuntimeError("time is up")

    torchguard.enable()
    call()
    previous = signal.getsignal(signal.SIGALRM)
    try:
        for turn in range(200):
            signal.signal(signal.SIGALRM, handler)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0003 + turn * 1e-6)
                while len(fired) == turn:
                    call()
            except RuntimeError:
                caught += 1
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert caught == len(fired) == 200


@in_python
def test_an_exception_that_another_thread_sends_is_not_lost(monkeypatch, check_first):
    def slow(*_):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Odd))
        return [each for each in range(1000) if each < 0]

    monkeypatch.setattr(losses.cross_entropy, "definition", slow)
    with torchguard.guard(), pytest.raises(Odd):
        F.cross_entropy(torch.zeros(1, 3), torch.tensor([1]))
