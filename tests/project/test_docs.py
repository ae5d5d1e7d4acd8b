"""The docs' code runs, their generated tables are current, and their links lead somewhere.

A block marked `python` is run. One marked `py` only illustrates. tests/libraries runs the README's two trainers.
"""

import re
import shlex

import pytest
import torch

import torchguard
from docs import generate

from ..support import ON_STAND_IN, RELEASE, ROOT, before, python, script, since

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "tests" / "drygpu" / "README.md"]
KNOWN_BAD, NOT_WAITING = NEED_A_GPU = ROOT / "docs" / "known-bad.md", ROOT / "docs" / "not-waiting.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", generate.TABLES, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    assert page.read_text() == generate.updated(page), "run `make docs`"


ENABLE, BAD_SAMPLE, SCAN, SKIPPING, TRAINER, LIGHTNING, NAN, MEMORY = blocks(README, "python")
BAD_SAMPLE_SHOWN, NAN_SHOWN, MEMORY_SHOWN = blocks(README, "text")
CPU_PAGES = [page for page in PAGES[1:-1] if page not in NEED_A_GPU and blocks(page, "python")]


def stderr_of(tmp_path, program):
    return python(script(tmp_path, program, "train.py").name, cwd=tmp_path).stderr.replace(f"{tmp_path}/", "")


def test_the_readme_shows_the_real_error(tmp_path):
    assert stderr_of(tmp_path, BAD_SAMPLE).replace("on cpu", "on cuda:0").endswith(BAD_SAMPLE_SHOWN)


def test_the_readmes_scan_drops_the_bad_row(capsys):
    names = {}
    with pytest.raises(torchguard.InvalidInputError):
        exec(BAD_SAMPLE, names)
    exec(SCAN, names)
    assert "1 of 2,000 samples is bad" in capsys.readouterr().out
    assert len(names["dataset"]) == 1999 and 1234 not in names["dataset"].indices


@since(2, 4)
def test_the_readme_shows_the_real_trace_of_a_nan(tmp_path):
    assert stderr_of(tmp_path, NAN).endswith(NAN_SHOWN)


@pytest.mark.cuda
@since(2, 14)
@before(2, 15)
def test_the_readme_shows_the_real_note_on_memory(tmp_path, stand_in):
    assert stderr_of(tmp_path, MEMORY).endswith(MEMORY_SHOWN)


@pytest.mark.cuda
@since(2, 4)
@before(2, 14)
def test_known_bad_shows_the_real_warning(tmp_path):
    (program,), (shown,) = blocks(KNOWN_BAD, "python"), blocks(KNOWN_BAD, "text")
    assert shown.replace("2.11.0+cu130", str(torch.__version__)) in stderr_of(tmp_path, program)


@pytest.mark.cuda
@since(2, 4)
def test_not_waiting_shows_the_real_note(tmp_path, gpu_values):
    (program,), (shown,) = blocks(NOT_WAITING, "python"), blocks(NOT_WAITING, "text")
    script(tmp_path, program, "train.py")
    with_values = "from tests.drygpu import controls, values; values.compute(); " if ON_STAND_IN else ""
    stderr = python("-c", f"{with_values}import runpy; runpy.run_path('train.py')", cwd=tmp_path).stderr
    assert "device-side assert triggered" in stderr and shown in stderr


def test_mismatches_shows_the_real_note_on_a_batch(tmp_path):
    page = ROOT / "docs" / "mismatches.md"
    (program,) = blocks(page, "py")
    assert stderr_of(tmp_path, f"import torch, torchguard\n{program}").endswith(blocks(page, "text")[-1])


def test_the_readmes_three_ways_guard_its_example(tmp_path, caplog):
    unguarded = re.sub(r".*torchguard.*\n", "", BAD_SAMPLE)
    script(tmp_path, unguarded, "train.py")
    (command,) = re.findall(r"^torchguard run .*", README.read_text(), re.M)
    assert "InvalidInputError" in python("-m", *shlex.split(command, comments=True), cwd=tmp_path).stderr
    assert "InvalidInputError" not in python("train.py", cwd=tmp_path).stderr

    def train_step(labels):
        torch.nn.functional.cross_entropy(torch.zeros(1, 3), labels)

    names = {"torchguard": torchguard, "batches": torch.tensor([[7], [0], [7]]), "train_step": train_step}
    exec(SKIPPING, names)
    assert caplog.text.count("skipped a batch: cross_entropy: target[0] is 7") == 2
    with pytest.raises(torchguard.InvalidInputError):
        exec(ENABLE + unguarded, {})


@pytest.mark.skipif(RELEASE < (2, 4), reason="the pages describe the full set of rules")
@pytest.mark.parametrize("page", CPU_PAGES, ids=lambda page: page.name)
def test_a_pages_code_prints_what_the_page_shows(page, capsys, without_front):
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    output = capsys.readouterr().out
    assert output and all(line in page.read_text() for line in output.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
