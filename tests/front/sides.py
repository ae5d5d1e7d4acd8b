"""The same call with the compiled front and without."""

import contextlib
import os
from unittest import mock

import pytest

import torchguard

from ..support import WITH_FRONT

needs_front = pytest.mark.skipif(not WITH_FRONT, reason="needs the compiled front; use `make test-front`")


@contextlib.contextmanager
def guarded(front, **settings):
    torchguard.uninstall()
    with mock.patch.dict(os.environ, TORCHGUARD_FRONT=str(int(front))), torchguard.guard(**settings) as report:
        yield report
