"""Each row's example, at full size: the guard acts beyond the boundary and not within it."""

import pytest
import torch

import torchguard
from torchguard.reroute import examples, rule
from torchguard.reroute.known_bugs import Fallback, Symptom
from torchguard.reroute.rule import rows_for_this_torch
from torchguard.reroute.table import KNOWN_BUGS

from .. import support
from ..support import ON_STAND_IN, RELEASE, fallback_warnings, settle

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not ON_STAND_IN, reason="on a card, `doctor --verify` does this")]
RULES_ON_OLD_TORCH = {"cdist", "pdist", "attention", "fractional_max_pool", "avg_pool", "large_cross_entropy"}
UNWRITTEN = "embedding_bag"  # its offsets come from a kernel, which the stand-in does not run


def runs_here(row):
    """The stand-in has no cuDNN, its solvers report nothing, and no CPU holds these sizes quickly."""
    is_wrapped = RELEASE >= (2, 4) or (row.rule in RULES_ON_OLD_TORCH and "3d" not in row.call and RELEASE >= (1, 10))
    if row.on_cpu or row.shows_in_result:  # see test_cpu.py
        return False
    needs_more = "cuDNN" in row.call or row.rule in ("eigh", "solve") or (row.fails_with and RELEASE < (2, 4))
    return is_wrapped and not needs_more


ROWS = list(filter(runs_here, rows_for_this_torch()))
each_row = pytest.mark.parametrize("row", ROWS, ids=[f"{row.call}: {row.condition}" for row in ROWS])


def run(row, n):
    x = examples.make_input(row.example, n, "cuda", row.backward)
    result = examples.evaluate(row.example.code, x, n, row.example.dtype)
    if row.backward:
        result.backward(torch.empty_like(result))
    settle()
    return result.shape, result.dtype, result.stride()


@each_row
def test_the_guard_acts_beyond_the_boundary_and_not_within(row):
    with fallback_warnings() as warned, torchguard.guard(skip=UNWRITTEN):
        run(row, row.example.within)
    assert not any(row.condition in str(each.message) for each in warned)
    with fallback_warnings() as warned, torchguard.guard(skip=UNWRITTEN) as report:
        run(row, row.example.beyond)
    assert warned and report.fallbacks[row.rule] == 1


# A row for torch 1.x alone may concern a function that only the wrappers of those releases see.
HERE = {(row.call, row.condition) for row in ROWS}
ELSEWHERE = [
    row for row in KNOWN_BUGS if runs_here(row) and row.fixed > (2, 0) and (row.call, row.condition) not in HERE
]


@support.since(2, 14)
@support.before(2, 15)  # later releases lack a backend that an old row names
@pytest.mark.parametrize("row", ELSEWHERE, ids=[f"{row.call}: {row.condition}" for row in ELSEWHERE])
def test_so_it_does_for_the_rows_of_other_builds(row, monkeypatch):
    monkeypatch.setattr(rule, "rows_for_this_torch", lambda: [row])
    test_the_guard_acts_beyond_the_boundary_and_not_within(row)


@support.since(2, 4)
def test_a_shape_that_was_ordinary_is_measured_again_with_other_strides():
    memory = torch.empty(2**31 + 64, device="cuda", dtype=torch.uint8)
    dense, spread = memory[:32].view(1, 2, 4, 4), memory.as_strided((1, 2, 4, 4), (0, 2**31, 4, 1))
    with fallback_warnings(), torchguard.guard() as report:
        for x, fallbacks in ((dense, {}), (dense, {}), (spread, {"reflection_pad": 1})):
            torch.nn.functional.pad(x, (1, 1, 1, 1), "reflect")
            assert report.fallbacks == fallbacks


@each_row
def test_plain_torch_fails_where_its_host_code_can_show_it(row):
    if row.symptom not in (Symptom.REFUSED, Symptom.ERROR) or not row.is_certain:
        pytest.skip("not established for this torch, or only a real kernel fails")
    with support.raises_plainly():
        run(row, row.example.beyond)
    with torchguard.guard(strict=True, skip=UNWRITTEN), pytest.raises(
        torchguard.UnsafeCallError, match="turn strict mode off"
    ):
        run(row, row.example.beyond)


@each_row
def test_a_fallback_peaks_below_twice_the_whole_call(row, stand_in):
    if row.fallback is Fallback.CPU or row.symptom is Symptom.NO_MEMORY or "mask" in row.condition:
        pytest.skip("there is no whole call to compare with")
    within, beyond = row.example.within, row.example.beyond
    with fallback_warnings(), torchguard.guard(skip=UNWRITTEN):
        with stand_in.measure() as rerouted:
            run(row, beyond)
        torch.cuda.empty_cache()
        with stand_in.measure() as whole:
            run(row, within)
    growth = (beyond / within if "n" in row.example.shape else 1) if row.rule != "arange" else 1
    assert rerouted.peak_bytes <= 2 * whole.peak_bytes * growth + 2**20
