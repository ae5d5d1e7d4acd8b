"""The controls: the table notices each kind of change, and each mode really is on."""

import contextlib
import logging
import random
import warnings
import weakref

import numpy
import pytest
import torch
from torch.nn import functional

import torchguard

from ..support import RELEASE, python, script, since
from .comparison import differences_by_mode, in_words
from .modes import MODES
from .training import Classifier, train

kept = []


def squares(run):
    x = run.leaf(3, 3)
    y = functional.relu(x * x)
    y.sum().backward()
    return x, y


def changes_made_by(meddle, device="cpu", **options):
    """Compare with a mode in which `meddle` sees, and may replace, each result of relu."""

    @contextlib.contextmanager
    def meddling():
        def meddled_relu(x):
            result = relu(x)
            replacement = meddle(result)
            return replacement if isinstance(replacement, torch.Tensor) else result

        relu = functional.relu
        functional.relu = meddled_relu
        try:
            yield
        finally:
            functional.relu = relu
            kept.clear()  # as `disable()` would, so it has to be seen while the mode is on

    return in_words(differences_by_mode(squares, device, {"meddling": meddling}, **options))


def change_the_last_bit(y):
    y.data.mul_(1 + 2**-23)


def change_the_strides(y):
    y.data = y.data.t().contiguous().t()


def double_the_gradient(y):
    y.register_hook(lambda gradient: gradient * 2)


def leave_in_a_cycle(y):
    cycle = [y]
    cycle.append(cycle)


MEDDLING = {
    "result[1] has other values": change_the_last_bit,
    "result[0].grad has other values": double_the_gradient,
    "has strides [(1, 3)], not [(3, 1)]": change_the_strides,
    "has dtype torch.float64": lambda y: y.double(),
    "gained the attribute seen": lambda y: setattr(y, "seen", True),
    "random state of torch": lambda y: torch.rand(1).item(),
    "random state of Python": lambda y: random.random(),
    "random state of numpy": lambda y: numpy.random.rand(),
    "logged: a gap": lambda y: logging.getLogger("torchguard.part").warning("a gap"),
    "warned: UserWarning: careful": lambda y: warnings.warn("careful", stacklevel=1),
    "ZeroDivisionError": lambda y: 1 / 0,
    "result[1] gained a weak reference": lambda y: kept.append(weakref.ref(y)),
}
KEEPING = {
    "the tensor": kept.append,
    "a view": lambda y: kept.append(y.detach()[0]),
    "its storage": lambda y: kept.append(y.storage()),
    "a cycle": leave_in_a_cycle,
}


def test_a_mode_that_keeps_only_a_copy_passes(device):
    assert not changes_made_by(lambda y: kept.append(y.detach().clone()), device)


@pytest.mark.parametrize("words", MEDDLING)
def test_a_change_is_noticed(words, device):
    assert words in changes_made_by(MEDDLING[words], device)


@pytest.mark.parametrize("what", KEEPING)
def test_a_longer_life_is_noticed(what, device):
    assert "still alive after the program" in changes_made_by(KEEPING[what], device)


@pytest.mark.cuda
def test_a_random_number_drawn_on_the_gpu_is_noticed(gpu_values):
    assert "random state of CUDA" in changes_made_by(lambda y: kept.append(torch.rand_like(y)), "cuda")


def test_an_excuse_covers_only_its_words_and_its_mode():
    log = MEDDLING["logged: a gap"]
    assert not changes_made_by(log, may_say={"meddling": ["a gap"]})
    assert changes_made_by(log, may_say={"meddling": ["a hole"], "default": ["a gap"]})


def test_a_tolerance_covers_only_small_changes():
    assert not changes_made_by(change_the_last_bit, tolerance=1e-5)
    assert changes_made_by(double_the_gradient, tolerance=1e-5)


def test_what_the_report_counts_as_unchecked_is_noticed():
    class Report:
        unchecked = ("a reason",)

    differences = differences_by_mode(squares, "cpu", {"counting": lambda: contextlib.nullcontext(Report)})
    assert differences == {"counting": ["unchecked: a reason"]}


def test_the_plain_run_is_unguarded_and_every_mode_is_guarded():
    refused = []

    def bad_label(run):
        try:
            functional.cross_entropy(run.randn(1, 3), torch.tensor([7]))
        except (IndexError, RuntimeError) as error:
            refused.append(isinstance(error, torchguard.InvalidInputError))

    torchguard.enable()
    differences_by_mode(bad_label, "cpu", MODES)
    assert refused[0] is False and refused[1:] == [True] * (len(refused) - 1)
    assert len(refused) > len(MODES) >= (6 if RELEASE >= (2, 4) else 3)


@since(2, 4)
def test_finite_acts_in_the_training_loop():
    def diverge(run):
        model = run.place(Classifier())
        train(run, model, forward=lambda ids: model(ids) / 0)

    differences = differences_by_mode(diverge, "cpu", MODES)
    refusing = [name for name, found in differences.items() if "NonFiniteError" in found[0]]
    assert refusing == ["finite_step", "finite_op"]


@pytest.mark.slow
def test_a_crash_fails_only_its_own_row(tmp_path):
    code = """
        import os
        from tests.programs.rows import CPU, correct_program

        @correct_program(devices=CPU, may_crash=True, with_values=False)
        def test_crash(run):
            os._exit(9)
    """
    script(tmp_path, "[pytest]", "pytest.ini")
    finished = python("-m", "pytest", script(tmp_path, code, "test_crash.py").name, cwd=tmp_path)
    assert "the process ended with status 9" in finished.stdout and "1 failed" in finished.stdout
