"""The known-bad table's decisions, for builds that cannot be run here."""

from types import SimpleNamespace

import pytest

from torchguard import rules
from torchguard.reroute import known_bugs
from torchguard.reroute.known_bugs import Evidence, KnownBug, Symptom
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
BACKWARD = {"backward": True}


def first_exceeded(build, rule, **sizes):
    measured = SimpleNamespace(**{"backward": False, **sizes})
    return next(
        (row for row in known_bugs.applying(KNOWN_BUGS, build) if row.rule == rule and row.is_exceeded(measured)), None
    )


def invented(**fields):
    return KnownBug("op", "", "", "rows", 100, Symptom.WRONG, "", Evidence.REPORTED, example=None, **fields)


@pytest.mark.parametrize(
    "fields, affected, unaffected",
    [
        ({}, [cuda("1.5"), cuda("3.0")], [rocm("2.5"), parse_build("2.14.1+cpu")]),
        ({"since": (2, 4), "fixed": (2, 10)}, [cuda("2.4"), cuda("2.9.1")], [cuda("2.3.1"), cuda("2.10")]),
        ({"toolkit_fixed": (13, 2)}, [cuda("2.16", "13.1")], [cuda("2.16", "13.2")]),
        ({"backends": (Backend.ROCM,)}, [rocm("2.5")], [cuda("2.5")]),
    ],
)
def test_the_builds_that_a_row_applies_to(fields, affected, unaffected):
    table = [invented(**fields)]
    assert [build for build in affected + unaffected if known_bugs.applying(table, build)] == affected


def test_the_calls_that_a_row_applies_to():
    bug = invented(backward=True, when=lambda sizes: sizes.is_odd)
    call = {"rows": 100, "backward": True, "is_odd": True}
    assert bug.is_exceeded(SimpleNamespace(**call))
    for change in ({"rows": 99}, {"backward": False}, {"is_odd": False}):
        assert not bug.is_exceeded(SimpleNamespace(**{**call, **change}))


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


def test_a_bug_with_no_known_fix_is_refused_only_where_it_is_established():
    sizes = {"elements": 2**31, "last_start": 0, "is_along_last": True}
    found = {version: first_exceeded(cuda(version), "cummax", **sizes) for version in ("2.4", "2.11", "2.16")}
    assert {version: bug.is_certain for version, bug in found.items()} == {
        "2.4": False,
        "2.11": True,
        "2.16": False,
    }


@pytest.mark.parametrize("bug", KNOWN_BUGS, ids=lambda bug: f"{bug.call}: {bug.condition}")
def test_every_row_belongs_to_a_rule_and_has_evidence(bug):
    forms = {rule.sizes.form for rule in rules.RULES if rule.name == bug.rule and not rule.checks_values}
    assert forms and forms >= set(bug.forms)
    assert bug.link.startswith("https://github.com/") and bug.since < bug.fixed


SILENT = [row for row in KNOWN_BUGS if "silently" in row.symptom.value and row.fixed > (2, 4)]


@since(2, 4)
@pytest.mark.parametrize("row", SILENT, ids=lambda row: row.call)
def test_a_graph_cannot_reach_a_silently_wrong_kernel_unseen(row):
    from torchguard.runtime.internals.dispatch import find_op

    def sees_it(rule):
        if rule.escapes_in_graphs and row.measure in ("elements", "rows", "half_targets"):
            return True
        if row.backward:
            return rule.sizes.is_backward_kernel
        return any(not internals.dispatch.is_composite(op) for op in filter(None, map(find_op, rule.ops)))

    of_its_name = [rule for rule in rules.RULES if rule.name == row.rule and not rule.checks_values]
    assert any(sees_it(rule) for rule in of_its_name if not row.forms or rule.sizes.form in row.forms)
