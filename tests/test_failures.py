"""The one place that hears of a failure, and asks the explainers."""

import contextlib
import sys
import threading

import pytest

import torchguard
from torchguard import features

from .support import python, script


def explain_with(monkeypatch, *explainers):
    kinds = [type("Own", (features.Feature,), {"explain_error": staticmethod(each)}) for each in explainers]
    monkeypatch.setattr(features, "loaded", [kind() for kind in kinds])


@pytest.fixture
def asked(monkeypatch):
    errors = []

    def explainer(error):
        errors.append(error)
        return "a fact"

    explain_with(monkeypatch, lambda error: None, explainer)
    return errors


def test_an_error_keeps_its_type_args_and_text_and_gains_one_note(asked):
    with pytest.raises(KeyError) as caught, torchguard.guard(), torchguard.guard():
        raise KeyError("label")
    assert (caught.value.args, str(caught.value)) == (("label",), "'label'")
    assert caught.value.__notes__ == ["torchguard: a fact"] and len(asked) == 1


def test_nothing_is_asked_about_an_error_that_is_caught_inside_nor_about_an_exit(asked):
    with pytest.raises(SystemExit), torchguard.guard():
        with contextlib.suppress(KeyError):
            raise KeyError("label")
        sys.exit()
    assert not asked


def test_a_faulty_explainer_hides_neither_the_error_nor_the_other_explainers(monkeypatch, guards_own_errors):
    explain_with(monkeypatch, lambda error: 1 / 0, lambda error: "a fact")
    with pytest.raises(KeyError) as caught, torchguard.guard():
        raise KeyError("label")
    assert caught.value.__notes__ == ["torchguard: a fact"] and guards_own_errors


def test_the_hooks_are_wrapped_once_and_put_back():
    originals = sys.excepthook, threading.excepthook
    for _ in range(2):
        torchguard.enable()
    assert (sys.excepthook.__wrapped__, threading.excepthook.__wrapped__) == originals
    torchguard.uninstall()
    assert sys.excepthook is originals[0] and threading.excepthook is originals[1]


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_library_can_still_tell_whether_the_program_has_a_hook(has_its_own, monkeypatch):
    default = sys.__excepthook__
    monkeypatch.setattr(sys, "excepthook", print if has_its_own else default)
    torchguard.enable()
    assert (sys.excepthook is not sys.__excepthook__) == has_its_own
    torchguard.uninstall()
    assert sys.__excepthook__ is default


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fail()", "threading.Thread(target=fail).start()"])
def test_the_note_of_an_uncaught_error_is_printed_once_on_every_python(start, tmp_path):
    code = f"""
        import threading, torchguard
        torchguard.enable()
        torchguard.features.loaded[0].explain_error = lambda error: "a " + "fact"
        def fail():
            raise KeyError("label")
        {start}
    """
    printed = python(script(tmp_path, code)).stderr
    assert printed.endswith("KeyError: 'label'\ntorchguard: a fact\n") and printed.count("a fact") == 1
