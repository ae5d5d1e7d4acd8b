"""Each cause is named for its own scenes and for no other's, and its advice makes the scene run."""

import pytest

from ..support import since
from . import scenes
from .workloads import WORKLOADS

pytestmark = [pytest.mark.cuda, since(2, 4), pytest.mark.usefixtures("empty_card")]


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("name", scenes.SCENES)
def test_scene(name, workload, tmp_path):
    scenes.check(name, WORKLOADS[workload], tmp_path)
