"""The explanation arrives once, wherever the failure surfaces, and the process ends as it would have."""

import importlib.util
import signal

import pytest

from ..support import ON_STAND_IN, python, script, since

pytestmark = [pytest.mark.cuda, pytest.mark.slow, pytest.mark.front, since(2, 9)]

START = f"""
import contextlib, ctypes, faulthandler, os, sys, threading, time, torch
if {ON_STAND_IN}:
    from tests.drygpu import values
    values.compute()
x, bad = torch.zeros(3).cuda(), torch.tensor([0, 7]).cuda()
def step():
    x[bad]  # guilty
def notice():
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        pass
"""
ABORT = "threading.Thread(target=ctypes.CDLL(None).abort).start(); time.sleep(60)"  # as NCCL's watchdog does
SCENES = {
    "uncaught": ("step(); torch.cuda.synchronize()", 1, "CUDA error"),
    "the program's own hook": (
        "sys.excepthook = lambda *_: print('mine', file=sys.stderr); step(); torch.cuda.synchronize()",
        *(1, "mine"),
    ),
    "a hook that is set later": (
        "step(); sys.excepthook = lambda *_: print('mine', file=sys.stderr); torch.cuda.synchronize()",
        *(1, "mine"),
    ),
    "in a thread": (
        "thread = threading.Thread(target=lambda: (step(), torch.cuda.synchronize())); thread.start(); thread.join(); "
        "os._exit(0)",
        *(0, "Exception in thread"),
    ),
    "never noticed": ("step(); sys.exit(7)", 7, ""),
    "an abort": (f"faulthandler.enable(); step(); notice(); {ABORT}", -signal.SIGABRT, "Fatal Python error: Aborted"),
    "an abort, with faulthandler on top": (
        f"step(); faulthandler.enable(); notice(); {ABORT}",
        *(-signal.SIGABRT, "Fatal Python error: Aborted"),
    ),
    "an abort after the explanation": (
        f"step()\ntry: torch.cuda.synchronize()\nexcept RuntimeError: sys.excepthook(*sys.exc_info())\n{ABORT}",
        *(-signal.SIGABRT, "CUDA error"),
    ),
    "swallowed": (
        "step(); notice()\nwith contextlib.suppress(RuntimeError): step()",
        *(0, ""),
    ),
    "swallowed, and raised again": (
        "step(); notice()\nwith contextlib.suppress(RuntimeError): step()\nstep()",
        *(1, "Traceback"),
    ),
    "an abort while the error unwinds": (
        "step(); notice()\ntry: step()\nfinally: os.abort()",
        *(-signal.SIGABRT, ""),
    ),
    "a hook that calls the one before it": (
        "earlier = sys.excepthook; sys.excepthook = lambda *a: earlier(*a); step(); torch.cuda.synchronize()",
        *(1, "CUDA error"),
    ),
    "an error of a framework's own": (
        "step()\ntry: torch.cuda.synchronize()\nexcept RuntimeError as error: raise ValueError('theirs') from error",
        *(1, "ValueError: theirs"),
    ),
    "IPython": (
        "from IPython import InteractiveShell; shell = InteractiveShell.instance(user_ns=globals()); "
        "shell.run_cell('step(); torch.cuda.synchronize()'); sys.stdout.flush(); os._exit(0)",
        *(0, ""),
    ),
}


@pytest.mark.parametrize("scene", SCENES)
def test_it_is_explained_once(scene, tmp_path):
    if scene == "IPython" and not importlib.util.find_spec("IPython"):
        pytest.skip("needs IPython")
    code, status, also = SCENES[scene]
    finished = python("-m", "torchguard", "run", "--no-wait", script(tmp_path, START + code), cwd=tmp_path)
    printed = finished.stdout if scene == "IPython" and "index[1]" in finished.stdout else ""
    printed += finished.stderr
    assert printed.count("x[...]: index[1] is 7") == 1, printed
    assert "x[bad]  # guilty" in printed and also in printed
    assert finished.returncode == status


def test_a_good_run_says_nothing_and_the_variable_turns_it_on(tmp_path):
    code = "import torchguard\n" + START.replace("[0, 7]", "[0, INDEX]") + "step()"
    good, bad = (python(script(tmp_path, code.replace("INDEX", index)), TORCHGUARD="nowait") for index in "17")
    assert (good.returncode, bad.returncode) == (0, 0)
    assert "torchguard" not in good.stderr and "torchguard.KernelError: x[...]: index[1] is 7" in bad.stderr


def test_an_abort_while_the_interpreter_shuts_down_stays_an_abort(tmp_path):
    code = "\nclass Late:\n    def __del__(self, abort=ctypes.CDLL(None).abort): abort()\nlate = Late(); step()"
    finished = python(script(tmp_path, "import torchguard\n" + START + code), TORCHGUARD="nowait")
    assert finished.returncode == -signal.SIGABRT and finished.stderr.count("index[1] is 7") == 1
