"""What the tests share."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import hypothesis
import pytest
import torch

import torchguard
from torchguard import failures
from torchguard.runtime.installed import BUILD

from . import drygpu, forking

ROOT = Path(__file__).resolve().parents[1]
RELEASE = BUILD.release
# The suite runs without the compiled front, whatever is in the cache, unless it is asked for.
WITH_FRONT = os.environ.setdefault("TORCHGUARD_FRONT", "0") == "1"
ON_STAND_IN = drygpu.is_loaded()
_READ_AFTER_TORCH = re.compile("TORCHGUARD|TORCHINDUCTOR|PROGRAM_|IPYTHON|XDG_")  # of the variables
REFUSED_LAUNCH = "invalid (configuration )?argument"

# A decorator and not a profile, because importing PyTorch's test helpers loads a profile of their own.
seeded = hypothesis.settings(
    derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(hypothesis.HealthCheck)
)

if ON_STAND_IN:
    from .drygpu import controls  # noqa: F401  (it prepares torch for the stand-in)


def since(*release):
    return pytest.mark.skipif(release > RELEASE, reason=f"needs torch {release[0]}.{release[1]}")


def before(*release):
    return pytest.mark.skipif(release <= RELEASE, reason=f"concerns torch before {release[0]}.{release[1]}")


def assert_close(actual, expected, tolerance=1e-5):
    """`torch.testing.assert_close`, where torch has it."""
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if hasattr(torch.testing, "assert_close"):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert torch.allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def raises_plainly(match=None):
    """The control: the call fails with torch's own error."""

    @contextlib.contextmanager
    def expectation():
        with pytest.raises((IndexError, RuntimeError, ValueError), match=match) as caught:
            yield caught
        assert not isinstance(caught.value, torchguard.GuardError)

    return expectation()


USES_INDUCTOR = [
    since(2, 4),
    pytest.mark.slow,
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore"),
]
ON_A_CARD = [pytest.mark.cuda, pytest.mark.skipif(ON_STAND_IN, reason="the stand-in does not run Triton")]


def refusal(function, *args, **kwargs):
    with torchguard.guard(), pytest.raises(torchguard.InvalidInputError) as caught:
        function(*args, **kwargs)
    return caught.value


def ended_by(error):
    """The error, after all that happens when it ends the program."""
    failures.load_again(error)
    return error


def said_in(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


@contextlib.contextmanager
def fallback_warnings():
    """Yield a list that, on exit, holds the block's FallbackWarnings."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [each for each in caught if each.category is torchguard.FallbackWarning]


def python_entries(call):
    """How many times the call enters a hook in Python."""
    codes = []
    sys.setprofile(lambda frame, event, _: event == "call" and codes.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return sum(code.co_name == "kernel" and code.co_filename.endswith("dispatcher.py") for code in codes)


def python(*arguments, cwd=None, timeout=600, fresh=False, **variables):
    """Run this Python, with the checkout importable. Give `fresh=True` where its start is the subject."""
    path = os.pathsep.join(filter(None, [variables.pop("PYTHONPATH", None), str(ROOT)]))
    environment, arguments = {**os.environ, "PYTHONPATH": path, **variables}, list(map(str, arguments))
    is_a_program = arguments[:2] == ["-m", "pytest"] or arguments[0] == "-c" or arguments[0].endswith(".py")
    if is_a_program and not fresh and path == str(ROOT) and all(map(_READ_AFTER_TORCH.match, variables)):
        return forking.run(arguments, cwd, environment, timeout)
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=timeout)


def output_of(code, **options):
    finished = python("-c", textwrap.dedent(code), **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


def script(folder, code, name="script.py"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(code).lstrip())
    return path


def empty(*shape, **options):
    return torch.empty(*shape, device="cuda", **options)


def settle():
    """Raise any error that the GPU has pending."""
    empty(1).fill_(1)
    torch.cuda.synchronize()
