"""`@correct_program`, which makes a test of a program."""

import os

import pytest

from .. import support
from .comparison import differences_by_mode, in_words
from .modes import MODES

CPU, CUDA = ("cpu",), ("cuda",)
RUNS_EAGERLY = {"finite_op": ["compiled code runs eagerly"]}
TRACES_UNDER_A_MODE = {"finite_op": (2, 6)}  # on torch 2.4, any dispatch mode changes what is traced
_IN_OWN_PROCESS = "PROGRAM_HAS_ITS_OWN_PROCESS"
_SECONDS_UNTIL_HUNG = 300


def correct_program(
    since=(1, 5), devices=CPU + CUDA, cases=None, may_crash=False, with_values=True, modes_since=None, **options
):
    """Make a test that runs the program plain and in every mode. pytest's marks go above this decorator.

    since: the first torch on which the program is correct.
    cases: a dict of values by name. The program runs once for each, and takes it as its second argument.
    may_crash: run it in a process of its own, because a fault would end or hang the process, or shows only once in it.
    with_values: if False, values are not compared, so it also runs where the stand-in computes none.
    modes_since: for a mode's name, the first torch on which the docs promise that it leaves this program alone.
    may_say: for a mode's name, parts of the log lines and reasons for `report.unchecked` that the docs announce.
    tolerance: for compiled code, whose last bits the docs allow to differ.
    """

    modes = {name: mode for name, mode in MODES.items() if (modes_since or {}).get(name, (0, 0)) <= support.RELEASE}

    def make_test(program):
        def test(request, device, case):
            if may_crash and not os.environ.get(_IN_OWN_PROCESS):
                return _run_in_own_process(request.node)
            arguments = [cases[case]] if cases else []
            differences = differences_by_mode(
                lambda run: program(run, *arguments), device, modes, with_values=with_values, **options
            )
            if differences:
                pytest.fail(in_words(differences), pytrace=False)

        rows = [
            pytest.param(device, case, id=f"{case}-{device}" if cases else device, marks=_marks(device, may_crash))
            for case in cases or [None]
            for device in devices
        ]
        parametrize = pytest.mark.parametrize("device, case", rows, indirect=["device"] if with_values else [])
        return support.since(*since)(parametrize(test))

    return make_test


def _marks(device, may_crash):
    return [mark for mark, applies in ((pytest.mark.cuda, device == "cuda"), (pytest.mark.slow, may_crash)) if applies]


def _run_in_own_process(test):
    command = ["-m", "pytest", "-q", "-s", "-rN", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    folder = test.config.rootpath
    finished = support.python(*command, test.nodeid, cwd=folder, timeout=_SECONDS_UNTIL_HUNG, **{_IN_OWN_PROCESS: "1"})
    if finished.returncode or "1 passed" not in finished.stdout:
        output = finished.stdout + "\n".join(finished.stderr.splitlines()[:20])
        pytest.fail(f"the process ended with status {finished.returncode}:\n{output}", pytrace=False)
