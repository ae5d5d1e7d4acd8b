"""The public surface: what it is, and when the guard is on."""

import asyncio
import contextvars
import inspect
import json
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F

import torchguard
from torchguard import rules

from .support import ROOT, ended_by, output_of, python, refusal, since


def bad_batch():
    return F.cross_entropy(torch.zeros(2, 3), torch.tensor([0, 7]))


def good_batch():
    return F.cross_entropy(torch.zeros(2, 3), torch.tensor([0, 2]))


def is_guarded():
    with pytest.raises(IndexError) as caught:
        bad_batch()
    return isinstance(caught.value, torchguard.InvalidInputError)


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_public_surface_is_pinned():
    def parameters(function):
        return [(p.name, p.kind.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert set(torchguard.__all__) == {
        *("enable", "disable", "uninstall", "guard", "paused", "describe", "skipping", "check_indices", "Report"),
        "scan",
        *("GuardError", "InvalidInputError", "UnsafeCallError", "KernelError", "NonFiniteError", "FallbackWarning"),
    }
    released = [("strict", "KEYWORD_ONLY", False), ("skip", "KEYWORD_ONLY", ())]
    added = [("wait", "KEYWORD_ONLY", True), ("finite", "KEYWORD_ONLY", None)]
    assert parameters(torchguard.enable) == [*released, *added]
    assert parameters(torchguard.guard) == [*released, ("locate", "KEYWORD_ONLY", False), *added]
    assert parameters(torchguard.disable) == parameters(torchguard.uninstall) == parameters(torchguard.paused) == []
    assert parameters(torchguard.skipping) == [("limit", "POSITIONAL_OR_KEYWORD", 10)]
    assert [name for name, *_ in parameters(torchguard.scan)[:2]] == ["loader", "step"]
    assert parameters(torchguard.scan)[2:] == [("quick", "KEYWORD_ONLY", False), ("limit", "KEYWORD_ONLY", 1000)]
    assert [name for name, *_ in parameters(torchguard.describe)] == ["tensor"]
    assert [name for name, *_ in parameters(torchguard.check_indices)[:2]] == ["values", "size"]
    assert parameters(torchguard.check_indices)[2:] == [
        ("ignore", "KEYWORD_ONLY", None),
        ("name", "KEYWORD_ONLY", "index"),
    ]

    def public(value):
        return {name for name in dir(value) if not name.startswith("_") and not hasattr(RuntimeError, name)}

    assert public(torchguard.skipping()) == {"count", "samples"}
    assert public(torchguard.scan(torch.utils.data.DataLoader([0]), len)) == {"samples", "errors"}
    assert public(torchguard.Report()) == {
        "mistakes",
        *("checks", "errors", "fallbacks", "fallback_sites", "wait_sites", "unchecked", "as_dict"),
    }
    assert public(torchguard.InvalidInputError("")) == {
        *("op", "argument", "value", "position", "count", "module", "samples", "reproducer")
    }
    assert public(torchguard.NonFiniteError("")) == {"phase", "op", "module", "samples"}


def test_names_that_skip_has_taken_keep_working():
    names = """losses indexing sampling distance linalg layers cross_entropy large_cross_entropy binary_cross_entropy
    multi_margin_loss multilabel_margin_loss ctc_loss embedding embedding_bag index index_put index_select index_add
    index_reduce index_copy index_fill take put gather scatter one_hot masked_scatter max_unpool segment_reduce
    repeat_interleave multinomial bernoulli poisson normal cdist pdist inverse cholesky eigh solve solve_triangular
    attention reflection_pad fractional_max_pool grid_sample large_embedding_bag grouped_mm sparse assert_async pivots
    avg_pool adaptive_pool replication_pad interpolate roi layer_norm softmax cumsum cummax arange rnn
    check_indices conv3d"""
    assert set(names.split()) <= {*rules.NAMES, *rules.FAMILIES}


def test_errors_that_the_first_release_pickled_open_whole():
    with open(ROOT / "tests" / "released_errors.pickle", "rb") as file:
        bad_id, bad_probability, unsafe, kernel, kind = pickle.load(file)
    assert type(bad_id) is kind is type(refusal(bad_batch)) and isinstance(bad_id, IndexError)
    facts = bad_id.op, bad_id.argument, bad_id.value, bad_id.position, bad_id.count, bad_id.module, bad_id.samples
    assert facts == ("embedding", "input", 7, (0, 1), 2, "tokens", ())
    assert str(bad_id).startswith("embedding: input[0, 1] is 7") and "input[0, 1] = 7" in bad_id.reproducer()
    assert type(bad_probability) is torchguard.InvalidInputError and bad_probability.value == 1.5
    assert type(unsafe) is torchguard.UnsafeCallError and "torch.inverse(A)" in unsafe.reproducer()
    assert type(kernel) is torchguard.KernelError and "earlier code" in str(kernel)


def test_errors_that_the_second_release_pickled_open_whole():
    with open(ROOT / "tests" / "released_errors_0_2.pickle", "rb") as file:
        bad_label, not_finite = pickle.load(file)
    assert isinstance(bad_label, IndexError) and (bad_label.value, bad_label.samples) == (7, (3,))
    assert "dataset[3]" in str(bad_label) and "target[1] = 7" in bad_label.reproducer()
    assert type(not_finite) is torchguard.NonFiniteError and "the loss is NaN" in str(not_finite)
    assert vars(not_finite) == {"phase": "input", "op": None, "module": None, "samples": (2,)}


def test_errors_that_version_0_4_pickled_open_whole():
    with open(ROOT / "tests" / "released_errors_0_4.pickle", "rb") as file:
        bad_id, not_finite = pickle.load(file)
    assert isinstance(bad_id, IndexError) and (bad_id.value, bad_id.module, bad_id.samples) == (7, "0", (3,))
    assert "dataset[3]" in str(bad_id) and "input[3] = 7" in bad_id.reproducer()
    assert vars(not_finite) == {"phase": "parameter", "op": None, "module": "0", "samples": ()}


def test_an_error_that_awaits_the_programs_end_pickles_without_its_dataset():
    loader = torch.utils.data.DataLoader([0, 7], 2, collate_fn=lambda labels: torch.tensor(labels))
    error = refusal(lambda: [torch.nn.functional.cross_entropy(torch.zeros(2, 3), labels) for labels in loader])
    copy = pickle.loads(pickle.dumps(error))
    assert str(copy) == str(error) and (ended_by(copy).samples, ended_by(error).samples) == ((), (1,))


def test_enable_disable_and_uninstall():
    assert not is_guarded()
    for turn_off in (torchguard.disable, torchguard.uninstall):
        torchguard.enable()
        assert is_guarded() and in_thread(is_guarded)
        turn_off()
        turn_off()
        assert not is_guarded()


def test_enabling_again_replaces_the_settings():
    first = torchguard.enable(skip=["losses"])
    assert not is_guarded()
    second = torchguard.enable()
    assert is_guarded()
    assert (first.checks, second.checks) == ({}, {"cross_entropy": 1})


def test_the_innermost_block_decides():
    with torchguard.guard():
        assert is_guarded()
        assert not in_thread(is_guarded)
        with torchguard.paused():
            assert not is_guarded()
            with torchguard.guard():
                assert is_guarded()
            assert not is_guarded()
        with torchguard.guard(skip="cross_entropy"):
            assert not is_guarded()
        assert is_guarded()
    assert not is_guarded()


def test_pausing_leaves_other_threads_guarded():
    torchguard.enable()
    with torchguard.paused():
        assert not is_guarded() and in_thread(is_guarded)


def test_a_block_ends_on_an_error():
    with pytest.raises(torchguard.InvalidInputError), torchguard.guard():
        bad_batch()
    assert not is_guarded()


def test_one_object_serves_recursion_and_threads():
    @torchguard.guard()
    def recurse(depth):
        "Its docstring."
        return (depth == 0 or (recurse(depth - 1) and in_thread(lambda: recurse(0)))) and is_guarded()

    assert recurse(2) and not is_guarded()
    assert (recurse.__name__, recurse.__doc__) == ("recurse", "Its docstring.")


def test_tasks_do_not_share_blocks():
    async def plain():
        await asyncio.sleep(0)
        return is_guarded()

    guarded = torchguard.guard()(plain)

    async def main():
        return await asyncio.gather(guarded(), plain(), guarded())

    assert inspect.iscoroutinefunction(guarded)
    assert asyncio.run(main()) == [True, False, True]


def test_a_decorated_generator_is_guarded_only_while_it_runs():
    seen = []

    @torchguard.guard()
    def steps():
        seen.append((yield is_guarded()))
        with torchguard.paused():
            yield is_guarded()
            yield is_guarded()
        try:
            yield is_guarded()
        except KeyError:
            return is_guarded()

    generator = steps()
    assert next(generator) and not is_guarded()
    assert not generator.send("sent") and seen == ["sent"]
    with torchguard.guard():
        assert not next(generator) and is_guarded()
    assert in_thread(lambda: next(generator))
    with pytest.raises(StopIteration) as stop:
        generator.throw(KeyError())
    assert stop.value.value is True


def test_a_closed_generator_cleans_up_inside_the_block():
    seen = []

    @torchguard.guard()
    def steps():
        try:
            yield
        finally:
            seen.append(is_guarded())

    generator = steps()
    next(generator)
    generator.close()
    assert seen == [True]


def test_a_decorated_async_generator():
    closed = []

    @torchguard.guard()
    async def steps():
        try:
            await asyncio.sleep(0)
            yield (yield is_guarded())
        finally:
            closed.append(is_guarded())

    async def main():
        generator = steps()
        seen = [await generator.asend(None), is_guarded(), await generator.asend("sent")]
        await generator.aclose()
        return seen, [item async for item in steps()]

    assert asyncio.run(main()) == ([True, False, "sent"], [True, None])
    assert closed == [True, True]


def test_blocks_may_end_out_of_order_or_in_another_context():
    def holds_a_block():
        with torchguard.paused():
            yield

    generator = holds_a_block()
    next(generator)
    with torchguard.guard():
        generator.close()
        assert is_guarded()
    generator = holds_a_block()
    contextvars.copy_context().run(next, generator)
    generator.close()
    assert not is_guarded()


@pytest.mark.parametrize("function", [torchguard.enable, torchguard.guard])
def test_a_wrong_option_lists_the_valid_ones(function):
    with pytest.raises(ValueError, match="Did you mean 'cdist'.*Families: losses.*Rules: .*cross_entropy"):
        function(skip=["cdis"])
    with pytest.raises(TypeError, match="Rules: "):
        function(skip=None)
    with pytest.raises(TypeError, match="strict must be True or False, not 'no'"):
        function(strict="no")
    with pytest.raises(TypeError):
        function(True)
    assert not is_guarded()


def test_a_class_cannot_be_decorated():
    with pytest.raises(TypeError, match="decorate its methods"):
        torchguard.guard()(torch.nn.Linear)


def test_reports_include_nested_blocks(without_front):
    process = torchguard.enable()
    with torchguard.guard() as outer:
        good_batch()
        with torchguard.guard() as inner:
            good_batch()
        with torchguard.paused():
            good_batch()
    good_batch()
    assert [report.checks["cross_entropy"] for report in (process, outer, inner)] == [3, 2, 1]
    assert (
        str(inner) == "rule           checks  errors  fallbacks  waits\ncross_entropy       1       0          0      0"
    )
    assert str(torchguard.Report()) == "torchguard saw no guarded call."


ON, OFF = (False, True), None


@pytest.mark.parametrize(
    "setting, expected",
    [
        *((word, ON) for word in ("1", "true", "On", "YES")),
        *((word, OFF) for word in ("0", "", "False", "off", "NO")),
        ("Strict", (True, True)),
        pytest.param("nowait", (False, False), marks=since(2, 4)),
    ],
)
def test_environment_variable(setting, expected, monkeypatch):
    monkeypatch.setenv("TORCHGUARD", setting)
    torchguard.api.read_the_environment()
    active = torchguard.state.policy.current()
    assert (active and (active.strict, active.wait)) == expected
    with torchguard.guard():
        active = torchguard.state.policy.current()
    assert (active.strict, active.wait) == (expected or ON)


def test_the_variable_is_read_on_import_and_a_wrong_value_lists_the_valid_ones():
    assert output_of("import torchguard", TORCHGUARD="off") == ""
    finished = python("-c", "import torchguard", TORCHGUARD="maybe")
    assert finished.returncode == 1
    assert "TORCHGUARD is 'maybe'. Valid values: 1, true, on, yes; 0, false, off, no; strict" in finished.stderr


def test_refusals_are_counted_and_logged_but_not_printed(caplog):
    report = torchguard.enable()
    with caplog.at_level("INFO", "torchguard"):
        for _ in range(3):
            assert is_guarded()
    assert report.errors == {"cross_entropy": 3} and "cross_entropy       3       3" in str(report)
    assert [record.levelname for record in caplog.records] == ["INFO"] * 3 and "target[1] is 7" in caplog.text
    assert json.loads(json.dumps(report.as_dict())) == {
        **{"version": 1, "checks": {"cross_entropy": 3}, "errors": {"cross_entropy": 3}, "fallbacks": {}},
        **{"fallback_sites": [], "wait_sites": [], "unchecked": {}, "mistakes": {}},
    }


def test_each_rule_is_in_one_family():
    assert len(set(rules.NAMES)) == len(rules.NAMES)


def test_errors_pickle_and_can_be_built_from_one_string():
    error = refusal(bad_batch)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    for kind in (type(error), torchguard.InvalidInputError, torchguard.UnsafeCallError, torchguard.KernelError):
        assert issubclass(kind, torchguard.GuardError) and issubclass(kind, RuntimeError)
        assert str(pickle.loads(pickle.dumps(kind))("text")) == "text"
    with pytest.raises(ValueError, match="num_workers=0"):
        type(error)("text").reproducer()


def test_an_error_crosses_from_a_dataloader_worker():
    torchguard.enable()
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: bad_batch(), multiprocessing_context="fork"
    )
    with pytest.raises(torchguard.InvalidInputError, match=r"target\[1\] is 7"):
        list(loader)
