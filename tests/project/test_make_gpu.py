"""`make gpu`, at toy sizes."""

import pytest

from ..support import ROOT, python, script, since

pytestmark = [pytest.mark.slow, since(2, 9)]


def test_with_no_card_it_says_so(tmp_path):
    finished = python("-m", "benchmarks.gpu", "--report", tmp_path / "report.md", cwd=ROOT, CUDA_VISIBLE_DEVICES="")
    assert finished.returncode == 1 and "There is no GPU" in finished.stderr and not (tmp_path / "report.md").exists()


@pytest.mark.cuda
def test_a_lost_context_and_a_crash_do_not_reach_the_next_test(stand_in, tmp_path):
    code = """
        import os, pytest, torch
        from tests.drygpu import controls
        pytestmark = [pytest.mark.cuda, pytest.mark.large]  # so that they run in order
        def test_loses_the_context(): torch.empty(1, device="cuda"); controls.fail_assert(); controls.catch_up()
        def test_has_a_gpu(): torch.empty(1, device="cuda").fill_(1)
        def test_crashes(): os.abort()
        def test_has_one_again(): torch.empty(1, device="cuda").fill_(1)
    """
    options = "--toy", "--seconds", "0", "--parts", "tests", "calls", "tiles", "--report", tmp_path / "report.md"
    tests = "--tests", script(tmp_path, code, "test_it.py")
    finished = python("-m", "benchmarks.gpu", *options, *tests, cwd=ROOT, XDG_CACHE_HOME=str(tmp_path))
    report = (tmp_path / "report.md").read_text()
    assert finished.returncode == 1 and "3 passed, 1 failed, 0 skipped" in report and "test_crashes" in report
    assert report.startswith("# drygpu") and "toy sizes" in report and "| cross_entropy |" in report
    assert "With the compiled front" in report and "Front, waiting" in report
