"""The docs' code prints what they show, their generated tables are current, and their links lead somewhere.

A block marked `python` is a whole program. One marked `py` only illustrates, and tests/libraries runs some of those.
"""

import doctest
import re
import shlex

import pytest
import torch

from docs import generate

from ..support import ON_STAND_IN, ROOT, before, python, script, since

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "tests" / "drygpu" / "README.md"]
# By a word in the program.
NEEDS = {
    "compile": [pytest.mark.slow],
    "avg_pool2d": [pytest.mark.cuda, before(2, 14)],
    "wait=False": [pytest.mark.cuda, since(2, 9)],
    "4096": [pytest.mark.cuda, since(2, 14), before(2, 15), pytest.mark.skipif(not ON_STAND_IN, reason="its sizes")],
}
FRAMES_AND_TORCHS_LOGS = r"(?m)^Traceback .*\n( .*\n)+|^\[?W\d{3,4} .*\n"  # the month has no leading zero
COMPUTING_VALUES = (
    "from tests.drygpu import controls, values; values.compute(); import runpy; runpy.run_path('train.py')"
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def examples():
    """Each program, with the block of output that comes before any other block."""
    for page in PAGES[:-1]:
        found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)
        for at, (language, program) in enumerate(found):
            if language == "python":
                marks = [mark for word, some in NEEDS.items() if word in program for mark in some]
                marks += [] if page == README else [since(2, 4)]
                assert found[at + 1][0] == "text", f"a program in {page.name} shows no output"
                yield pytest.param(program, found[at + 1][1], marks=marks, id=f"{page.stem}-{at}")


def printed_by(program, folder):
    script(folder, program, "train.py")
    needs_values = ON_STAND_IN and "wait=False" in program
    finished = python(*(["-c", COMPUTING_VALUES] if needs_values else ["train.py"]), cwd=folder)
    without_frames = re.sub(FRAMES_AND_TORCHS_LOGS, "", finished.stderr).replace(f"{folder}/", "")
    return without_frames + finished.stdout


def is_shown(shown, printed):
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)


@pytest.mark.parametrize("program, shown", list(examples()))
def test_a_program_prints_what_follows_it(program, shown, tmp_path, without_front):
    shown = shown.replace("2.11.0+cu130", str(torch.__version__))
    if "is_available" in program and not torch.cuda.is_available():
        shown = shown.replace("cuda:0", "cpu")
    printed = printed_by(program, tmp_path)
    assert is_shown(shown, printed), printed


def test_output_has_to_be_whole_and_in_order():
    assert is_shown("a\n...\nd\n", "a\nb\nc\nd\n")
    assert not is_shown("b\na\n", "a\nb\n") and not is_shown("a\n", "a\nb\n")


@pytest.mark.slow
def test_the_readmes_command_guards_its_example(tmp_path):
    script(tmp_path, re.sub(r".*torchguard.*\n", "", blocks(README, "python")[0]), "train.py")
    (command,) = re.findall(r"^torchguard run .*", README.read_text(), re.M)
    assert "InvalidInputError" in python("-m", *shlex.split(command, comments=True), cwd=tmp_path).stderr
    assert "InvalidInputError" not in python("train.py", cwd=tmp_path).stderr


@pytest.mark.parametrize("page", generate.TABLES, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    assert page.read_text() == generate.updated(page), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
