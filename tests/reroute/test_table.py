"""The known-bad table's decisions, for builds and limits that cannot be run here."""

from types import SimpleNamespace

import pytest

from torchguard import rules
from torchguard.reroute import known_bugs
from torchguard.reroute.table import KNOWN_BUGS
from torchguard.runtime import internals
from torchguard.runtime.releases import Backend, Build, parse_build

from ..support import since


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (("1.5.0", "10.2"), Build((1, 5), Backend.CUDA, (10, 2))),
        (("2.14.1+cu130", "13.0"), Build((2, 14), Backend.CUDA, (13, 0))),
        (("2.6.0a0+git1234", "12.6"), Build((2, 6), Backend.CUDA, (12, 6), prerelease=True)),
        (("2.17.0.dev20261201+cpu",), Build((2, 17), Backend.CPU, prerelease=True)),
        (("2.5.0+rocm6.2", None, "6.2.41133-dd7f95766"), Build((2, 5), Backend.ROCM, (6, 2))),
    ],
)
def test_versions_parse(arguments, expected):
    assert parse_build(*arguments) == expected


def test_an_unreadable_version_is_named():
    with pytest.raises(ValueError, match="'unknown'"):
        parse_build("unknown")


def cuda(version, toolkit="12.1"):
    return parse_build(version, toolkit)


def rocm(version):
    return parse_build(version, None, "6.2")


DISTANCE = {"backward_bytes": 0, "last_offset": 0, "distances": 0}
SOLVE = {"batch": 2, "batched_size": 3}
TRIANGULAR = {"batch": 2, "uses_batched_kernel": True}
LOSS = {"is_spatial": True, "is_reduced": True}
SCAN = {"elements": 2**31, "last_start": 0}
BACKWARD = {"backward": True}
SOFTMAX = {**BACKWARD, "odd_float64_width": 0}
NORM = {**BACKWARD, "elements": 0, "has_odd_parameters": True, "is_narrow": True}

# rule, other sizes, the size that varies, its last safe value, builds that are affected, builds that are not
BOUNDARIES = [
    ("cdist", {**DISTANCE, **BACKWARD}, "last_offset", 2**31 - 1, [cuda("1.10"), cuda("2.14.1")], [cuda("2.15")]),
    ("cdist", DISTANCE, "distances", 2**24 - 1, [rocm("2.14")], [rocm("2.15"), cuda("2.14")]),
    ("pdist", DISTANCE, "distances", 2**24 - 1, [rocm("2.5")], [rocm("2.15"), cuda("2.5")]),
    ("inverse", {}, "batch", 65536, [rocm("2.5"), rocm("3.0")], [cuda("2.5")]),
    ("solve", SOLVE, "batch", 65536, [rocm("2.16")], [cuda("2.16")]),
    ("solve", SOLVE, "batched_size", 1024, [cuda("1.5"), cuda("1.9.1")], [cuda("1.10")]),
    (
        *("solve_triangular", {**TRIANGULAR, "batch": 1}, "right_hand_sides", 524280),
        *([cuda("2.2", "11.8")], [cuda("2.2", "12.1"), cuda("2.3", "11.8")]),
    ),
    (
        *("solve_triangular", TRIANGULAR, "right_hand_sides", 524280),
        *([cuda("2.3"), cuda("2.16", "13.1")], [cuda("2.16", "13.2")]),
    ),
    ("eigh", {}, "batch", 32000, [cuda("2.8"), cuda("3.1")], [cuda("2.7.1")]),
    ("large_cross_entropy", {**LOSS, "is_spatial": False}, "elements", 2**31 - 1, [cuda("1.12")], [cuda("1.13")]),
    ("large_cross_entropy", LOSS, "elements", 2**31 - 1, [cuda("2.1.2")], [cuda("2.2")]),
    ("large_cross_entropy", {"is_spatial": False, "is_reduced": False}, "elements", 2**32, [], [cuda("2.1")]),
    ("large_cross_entropy", {**LOSS, **BACKWARD}, "elements", 2**31 - 1, [cuda("2.13")], [cuda("2.14")]),
    ("large_cross_entropy", {**LOSS, **BACKWARD, "is_reduced": False}, "elements", 2**31 - 1, [], [cuda("2.13")]),
    ("softmax", {**SOFTMAX, "is_along_last": False}, "elements", 2**32, [cuda("2.14.1"), rocm("2.14")], [cuda("2.15")]),
    ("softmax", {**SOFTMAX, "is_along_last": True}, "elements", 2**32, [], [cuda("2.11")]),
    ("softmax", {"elements": 0}, "odd_float64_width", 512, [cuda("2.4"), cuda("2.6")], [cuda("2.3"), cuda("2.7")]),
    ("conv3d", {"cudnn_version": 91002}, "elements", 2**30 - 1, [cuda("2.8")], [cuda("2.9"), rocm("2.8")]),
    ("conv3d", {"cudnn_version": 90701}, "elements", 2**30 - 1, [], [cuda("2.7.1")]),
    ("cumsum", {**SCAN, "is_along_last": False}, "last_start", 2**32 - 1, [cuda("2.9.1")], [cuda("2.10")]),
    ("cumsum", {**SCAN, "is_along_last": True}, "last_start", 2**32 - 1, [cuda("2.6")], [cuda("2.7")]),
    ("cummax", {**SCAN, "is_along_last": True}, "elements", 2**31 - 1, [cuda("2.4"), cuda("2.16")], []),
    ("cummax", {**SCAN, "is_along_last": False}, "last_start", 2**32 - 1, [cuda("2.4"), cuda("2.16")], []),
    ("layer_norm", NORM, "rows", 65536, [cuda("2.8"), cuda("2.14.1")], [cuda("2.7"), cuda("2.15")]),
    ("layer_norm", {"elements": 0, "width": 3}, "rows", 2**23 - 1, [rocm("2.12")], [rocm("2.14"), cuda("2.12")]),
    ("layer_norm", {"elements": 0, "width": 4}, "rows", 2**23 - 1, [], [rocm("2.12")]),
    ("arange", {}, "elements", 2**32, [cuda("2.14.1")], [cuda("2.15")]),
    ("grid_sample", {"cudnn_version": 8902}, "batch", 65535, [cuda("1.5"), cuda("2.3")], [rocm("2.3")]),
    ("grid_sample", {"cudnn_version": 91900}, "batch", 65535, [], [cuda("2.10"), cuda("2.11")]),
    ("grid_sample", {"cudnn_version": 0}, "batch", 65535, [], [cuda("2.3")]),
]


def first_exceeded(build, rule, **sizes):
    measured = SimpleNamespace(**{"backward": False, **sizes})
    return next(
        (row for row in known_bugs.applying(KNOWN_BUGS, build) if row.rule == rule and row.is_exceeded(measured)), None
    )


@pytest.mark.parametrize("rule, sizes, name, last_safe, affected, unaffected", BOUNDARIES)
def test_the_decision_at_the_boundary(rule, sizes, name, last_safe, affected, unaffected):
    def is_rerouted(build, value):
        return first_exceeded(build, rule, **{**sizes, name: value}) is not None

    for build in affected:
        assert is_rerouted(build, last_safe + 1) and not is_rerouted(build, last_safe)
    for build in [*unaffected, parse_build("2.14.1+cpu")]:
        assert not is_rerouted(build, last_safe + 1)


def test_a_nightly_may_lack_its_releases_fix_so_it_is_rerouted_but_never_refused():
    def bug(version):
        return first_exceeded(cuda(version), "cdist", **{**DISTANCE, "distances": 2**31})

    assert bug("2.14.0a0+git1234").is_certain
    assert not bug("2.15.0.dev20260901").is_certain
    assert bug("2.15.0") is None and bug("2.16.0a0") is None


def test_a_kernel_that_rocm_shares_is_rerouted_there_but_never_refused():
    sizes = {**BACKWARD, "padding": 1, "is_channels_last": True}
    assert first_exceeded(cuda("2.11"), "avg_pool", **sizes).is_certain
    assert not first_exceeded(rocm("2.11"), "avg_pool", **sizes).is_certain
    assert first_exceeded(rocm("2.11"), "inverse", batch=65537).is_certain
    assert first_exceeded(rocm("2.11"), "fractional_max_pool", planes=65536) is None  # a limit of CUDA's launches


def test_a_limit_with_no_known_fix_is_refused_only_where_it_is_established():
    sizes = {"elements": 2**31, "last_start": 0, "is_along_last": True}
    found = {version: first_exceeded(cuda(version), "cummax", **sizes) for version in ("2.4", "2.11", "2.16")}
    assert {version: bug.is_certain for version, bug in found.items()} == {
        "2.4": False,
        "2.11": True,
        "2.16": False,
    }


@pytest.mark.parametrize("bug", KNOWN_BUGS, ids=lambda bug: f"{bug.call}: {bug.condition}")
def test_every_limit_belongs_to_a_rule_and_has_evidence(bug):
    forms = {rule.sizes.form for rule in rules.RULES if rule.name == bug.rule and not rule.checks_values}
    assert forms and forms >= set(bug.forms)
    assert bug.link.startswith("https://github.com/") and bug.since < bug.fixed


SILENT = [row for row in KNOWN_BUGS if "silently" in row.symptom.value and row.fixed > (2, 4)]


@since(2, 4)
@pytest.mark.parametrize("row", SILENT, ids=lambda row: row.call)
def test_a_graph_cannot_reach_a_silently_wrong_kernel_unseen(row):
    from torchguard.runtime.internals.dispatch import find_op

    def sees_it(rule):
        if rule.escapes_in_graphs and row.measure in ("elements", "rows"):
            return True
        if row.backward:
            return rule.sizes.is_backward_kernel
        return any(not internals.dispatch.is_composite(op) for op in filter(None, map(find_op, rule.ops)))

    of_its_name = [rule for rule in rules.RULES if rule.name == row.rule and not rule.checks_values]
    assert any(sees_it(rule) for rule in of_its_name if not row.forms or rule.sizes.form in row.forms)
