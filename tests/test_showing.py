"""An error has its notes wherever the program shows it, once, and costs nothing if it is never shown."""

import builtins
import contextlib
import doctest
import gc
import logging
import traceback
import weakref

import pytest
import torch

import torchguard
from torchguard import failures, features

from .support import python, script

NOTE = "torchguard: these tensors were at that line"
Group = getattr(builtins, "ExceptionGroup", None)


def fail():
    torch.nn.Linear(2, 2)(torch.ones(3, 5))


def logged(caplog):
    try:
        fail()
    except RuntimeError:
        logging.exception("a step failed")
    return caplog.text


def formatted_twice(caplog):
    try:
        fail()
    except RuntimeError:
        traceback.format_exc()
        return traceback.format_exc()


def chained(caplog):
    try:
        try:
            fail()
        except RuntimeError as error:
            raise ValueError("a step failed") from error
    except ValueError:
        return traceback.format_exc()


def grouped(caplog):
    if Group is None:
        pytest.skip("needs Python 3.11")
    with pytest.raises(RuntimeError) as caught:
        fail()
    try:
        raise Group("steps failed", [Group("inner", [caught.value])])
    except Group:
        return traceback.format_exc()


@pytest.mark.parametrize("show", [logged, formatted_twice, chained, grouped])
def test_once_and_only_while_the_guard_is_on(show, caplog):
    torchguard.enable()
    assert show(caplog).count(NOTE) == 1
    caplog.clear()
    torchguard.disable()
    assert NOTE not in show(caplog)


PROGRAM = """
    import torch, torchguard
    def test_it(rank=0):
        torchguard.enable()
        torch.nn.Linear(2, 2)(torch.ones(3, 5))
    if __name__ == "__main__":
        torch.multiprocessing.spawn(test_it)
"""


@pytest.mark.slow
@pytest.mark.parametrize("by", ["spawn", "pytest"])
def test_in_another_process(by, tmp_path):
    path = script(tmp_path, PROGRAM)
    finished = python(*["-m", "pytest", "-rN"] * (by == "pytest"), path, cwd=tmp_path, fresh=by == "spawn")
    assert (finished.stdout + finished.stderr).count(NOTE) == 1, finished


@pytest.fixture
def asked(monkeypatch):
    """Each question takes a tenth of a second by the guard's clock."""
    errors = []
    kind = type("Slow", (features.Feature,), {"explain_error": lambda _, error: errors.append(type(error))})
    monkeypatch.setattr(features, "loaded", [kind()])
    monkeypatch.setattr(failures, "time", type("Clock", (), {"monotonic": lambda: len(errors) / 10}))
    torchguard.enable()
    return errors


def test_the_work_for_one_line_is_bounded_and_another_line_has_its_own(asked, caplog):
    for _ in range(100):
        logged(caplog)
    assert len(asked) == 3
    formatted_twice(caplog)
    assert len(asked) > 3


def test_an_error_that_is_never_shown_is_not_explained(asked):
    with pytest.raises(RuntimeError) as caught:
        fail()
    assert not asked
    traceback.format_exception(caught.type, caught.value, caught.tb)
    assert asked == [RuntimeError]


def test_showing_keeps_nothing_and_leaves_the_collector_as_it_was():
    def step():
        x = torch.ones(3, 5)
        alive.append(weakref.ref(x))
        try:
            x @ x
        except RuntimeError:
            assert NOTE in traceback.format_exc() and not gc.isenabled()

    alive = []
    torchguard.enable()
    gc.disable()
    try:
        step()
        assert alive[0]() is None
    finally:
        gc.enable()


def shown(error):
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def test_a_variable_that_has_moved_on_is_not_shown_for_an_earlier_error():
    torchguard.enable()
    errors, weight = [], torch.ones(4, 2)
    for x in (torch.ones(3, 5), torch.ones(7, 4)):
        try:
            x @ weight
        except RuntimeError as error:
            errors.append(error)
    assert "float32[7, 4]" not in shown(errors[0])

    def once():
        x = torch.ones(3, 5)
        try:
            x @ weight
        except RuntimeError as error:
            return error

    assert "float32[3, 5]" in shown(once())


def test_a_doctest_sees_torchs_own_text():
    with pytest.raises(RuntimeError) as caught:
        fail()
    text = f">>> fail()\nTraceback (most recent call last):\nRuntimeError: {caught.value}\n"
    example = doctest.DocTestParser().get_doctest(text, {"fail": fail}, "example", "example", 0)
    torchguard.enable()
    assert doctest.DocTestRunner().run(example) == (0, 1)


def test_errors_that_leave_a_block_are_bounded_too(asked):
    for _ in range(100):
        with contextlib.suppress(RuntimeError), torchguard.guard():
            fail()
    assert len(asked) == 20


def test_a_model_that_was_converted_on_the_way_out_is_not_described():
    def run():
        model = torch.nn.Linear(2, 2)
        try:
            model(torch.ones(2).double())
        finally:
            model.eval()

    def run_and_convert():
        model = torch.nn.Linear(2, 2)
        try:
            model(torch.ones(2).double())
        finally:
            model.double()

    torchguard.enable()
    for program, has_a_note in ((run, True), (run_and_convert, False)):
        with pytest.raises(RuntimeError) as caught:
            program()
        assert (NOTE in shown(caught.value)) == has_a_note
