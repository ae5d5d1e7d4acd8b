"""Every row of the case table, on the CPU and on CUDA."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import torchguard
from torchguard import hooks

from ..cases import CASES, FROM_2_4, each_case, prepare
from ..support import ON_STAND_IN, RELEASE, raises_plainly, refusal, settle, since

# These fail on the host, or silently, where the others assert on the device.
NO_DEVICE_ASSERT = {"ctc_loss", "multilabel_margin_loss", "segment_reduce", "normal", "pivots"}


def same(a, b):
    return a == b or (a != a and b != b)


def test_every_active_rule_has_a_case():
    active = [rule for rule in hooks.active_rules() if rule.checks_values and not rule.waits_for_import]
    too_new = {case.rule for case in FROM_2_4 if RELEASE >= (2, 4)} - {case.rule for case in CASES}
    assert {case.rule for case in CASES} == {rule.name for rule in active} - too_new  # tests/libraries has the rest


@each_case
def test_bad_value_is_refused_and_described(case, device):
    call, tensors = prepare(case, case.bad, device)
    random_state = torch.get_rng_state()
    error = refusal(call)
    assert (error.op, error.argument, error.position) == (case.op, case.argument, case.position)
    assert same(error.value, case.bad if case.value is None else case.value)
    assert str(error).startswith(f"{case.op}: {case.argument}")
    assert "called  tests/" in str(error)
    assert all(torch.equal(tensor, before) for tensor, before in tensors.written)
    assert torch.equal(torch.get_rng_state(), random_state)
    if device == "cuda":
        settle()


@each_case
def test_good_value_runs_bit_for_bit(case, device):
    def outcome():
        torch.manual_seed(1)
        call, tensors = prepare(case, case.good, device)
        result = call()
        # The control for the test above, in which nothing is written.
        assert all(not torch.equal(tensor, before) for tensor, before in tensors.written)
        return result, torch.get_rng_state()

    expected = outcome()
    with torchguard.guard() as report:
        actual = outcome()
    assert all(map(torch.equal, actual, expected))
    assert report.checks[case.rule] >= 1
    assert not report.unchecked


@each_case
def test_error_is_an_index_error_exactly_where_the_cpu_raises_one(case, device):
    error = refusal(prepare(case, case.bad, device)[0])
    if case.silent_on_cpu:
        assert not isinstance(error, IndexError)
        return
    with raises_plainly() as plain:
        prepare(case, case.bad, "cpu")[0]()
    assert isinstance(error, IndexError) == isinstance(plain.value, IndexError)


@each_case
def test_checking_first_finds_the_same_fault(case, check_first):
    error = refusal(prepare(case, case.bad, "cpu")[0])
    assert (error.argument, error.position) == (case.argument, case.position)
    with torchguard.guard():
        prepare(case, case.good, "cpu")[0]()


@each_case
def test_skipping_the_rule_leaves_the_call_to_torch(case):
    also = {"smoothing": "gather", "max_norm": "embedding_bag"}.get(case.form, case.rule)  # a second op of the call
    with torchguard.guard(skip=[case.rule, also]) as report:
        prepare(case, case.good, "cpu")[0]()
        if not case.silent_on_cpu:
            with raises_plainly():
                prepare(case, case.bad, "cpu")[0]()
    assert not report.checks


@each_case
def test_reproducer_fails_in_the_same_way(case, device):
    error = pickle.loads(pickle.dumps(refusal(prepare(case, case.bad, device)[0])))
    with pytest.raises(type(error)) as again:
        exec(error.reproducer(), {})
    assert same(again.value.value, error.value)
    assert again.value.argument == error.argument
    assert len(error.reproducer().splitlines()) < 22


@pytest.mark.cuda
@pytest.mark.loses_context
@each_case
def test_plain_torch_poisons_the_device(case, gpu_values):
    if case.silent_on_cpu or case.rule in NO_DEVICE_ASSERT or case.bad == 2**32 + 1:
        pytest.skip("CUDA has no assert for this")
    if not ON_STAND_IN:
        with pytest.raises(RuntimeError):
            prepare(case, case.bad, "cuda")[0]()
            settle()
        return
    with raises_plainly("device-side assert"):
        prepare(case, case.bad, "cuda")[0]()
        settle()
    with raises_plainly("device-side assert"):
        settle()


@pytest.mark.cuda
@each_case
def test_a_call_waits_at_most_once_more(case, gpu_values, stand_in):
    def waits():
        call, _ = prepare(case, case.good, "cuda")
        with stand_in.measure() as seen:
            call()
        return seen.stream_waits + seen.event_waits

    plain = waits()
    with torchguard.guard() as report:
        assert waits() - plain == 1
    assert list(report.wait_sites.values()) == [1]


@since(1, 9)
@each_case
def test_inference_mode(case, device):
    with torch.inference_mode():
        assert refusal(prepare(case, case.bad, device)[0]).position == case.position


def logits(*shape, device="cpu"):
    return torch.zeros(*shape, device=device)


def ints(*values, device="cpu", dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=device)


MALFORMED = {
    "batch sizes differ": lambda: F.cross_entropy(logits(2, 3), ints(7, 7, 7)),
    "int32 targets": lambda: F.cross_entropy(logits(2, 3), ints(7, 7, dtype=torch.int32)),
    "uint8 mask": lambda: F.cross_entropy(logits(1, 3, 1, 1), ints([[7]], dtype=torch.uint8)),
    "short weight": lambda: F.cross_entropy(logits(2, 3), ints(7, 7), torch.ones(2)),
    "2-D target": lambda: F.nll_loss(logits(2, 3), ints([7], [7])),
    "float ids": lambda: F.embedding(torch.tensor([7.0]), logits(2, 3)),
    "dim out of range": lambda: logits(2, 3).gather(5, ints([7])),
    "index rank": lambda: logits(2, 3).gather(0, ints(7)),
    "source shape": lambda: logits(2, 3).index_add_(0, ints(7), logits(4, 4)),
    "source dtype": lambda: logits(2).scatter_(0, ints(7), ints(7)),
    "too many indices": lambda: logits(2)[ints(7), ints(7)],
    "indices do not broadcast": lambda: logits(2, 3)[ints(7, 7), ints(7, 7, 7)],
    "3-D probabilities": lambda: torch.multinomial(-logits(1, 1, 1), 1),
    "cdist widths": lambda: torch.cdist(logits(2, 3), logits(2, 4)),
}


@pytest.mark.parametrize("name", MALFORMED)
@pytest.mark.parametrize("first", [False, True])
def test_a_malformed_call_gets_torchs_own_error(name, first, request):
    if first:
        request.getfixturevalue("check_first")
    with raises_plainly() as plain:
        MALFORMED[name]()
    with torchguard.guard() as report, raises_plainly() as guarded:
        MALFORMED[name]()
    assert (guarded.type, str(guarded.value).splitlines()[0]) == (plain.type, str(plain.value).splitlines()[0])
    assert not report.unchecked


LEGAL = {
    "probability targets": lambda d: F.cross_entropy(logits(2, 3, device=d), logits(2, 3, device=d) - 7),
    "empty batch": lambda d: F.cross_entropy(logits(0, 3, device=d), ints(device=d)),
    "all ignored": lambda d: F.cross_entropy(logits(2, 3, device=d), ints(-100, -100, device=d)),
    "NaN logits": lambda d: F.cross_entropy(logits(1, 3, device=d) / 0, ints(0, device=d)),
    "bool mask": lambda d: logits(1, device=d)[ints(1, device=d, dtype=torch.bool)],
    "uint8 mask": lambda d: logits(2, device=d)[ints(200, 0, device=d, dtype=torch.uint8)],
    "mask, then index": lambda d: logits(2, 2, 5, device=d)[logits(2, 2, device=d) == 0, ints(4, device=d)],
    "empty mask hides an index": lambda d: logits(2, 2, device=d)[logits(2, device=d) > 0, ints(7, device=d)],
    "empty index hides another": lambda d: logits(2, 2, device=d)[ints(device=d), ints(7, device=d)],
    "empty slices": lambda d: logits(2, 0, device=d)[ints(7, device=d)],
    "renorm alone wraps": lambda d: torch.embedding_renorm_(logits(2, 2, device=d), ints(-1, device=d), 1.0, 2.0),
    "larger source": lambda d: logits(2, device=d).masked_scatter(logits(2, device=d) == 0, logits(9, device=d)),
    "sparse negative index": lambda d: torch.eye(2).to_sparse().index_select(0, ints(-1)),
    "meta": lambda d: F.cross_entropy(logits(2, 3, device="meta"), ints(7, 7, device="meta")),
    "nested": lambda d: F.embedding(torch.nested.nested_tensor([ints(0), ints(1, 0)]), logits(2, 3)),
}


@since(2, 4)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", LEGAL)
def test_legal_oddities_pass(name, device, check_first):
    with torchguard.guard() as report:
        result = LEGAL[name](device)
    expected = LEGAL[name]("cpu")
    assert result.is_nested or result.shape == expected.shape
    assert not report.unchecked


@since(2, 4)
def test_an_index_beside_a_mask_is_checked(device, check_first):
    x = logits(2, 2, 5, device=device)
    error = refusal(lambda: x[logits(2, 2, device=device) == 0, ints(5, device=device)])
    assert "dimension 2 has size 5" in str(error)


@since(2, 4)
def test_a_uint8_label_that_torch_cannot_even_print():
    target = ints(156, dtype=torch.uint8)
    assert refusal(F.cross_entropy, logits(1, 3), target, reduction="none").value == 156


def test_nested_ops_are_checked_once(device):
    with torchguard.guard() as report:
        F.embedding(ints(0, device=device), logits(2, 3, device=device))
    assert report.checks == {"embedding": 1}
    if RELEASE >= (2, 4):
        with torchguard.guard() as report:
            logits(2, 3, device=device).index_select(0, ints(0, device=device))
        assert report.checks == {"index_select": 1}


@since(2, 4)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_tensors_are_checked_only_where_the_program_builds_them(device):
    indices, values = ints([0, 5], device=device), logits(2, device=device)
    assert refusal(lambda: torch.sparse_coo_tensor([[0, 5]], [1.0, 2.0], (3,), device=device)).value == 5
    assert refusal(lambda: torch.sparse_coo_tensor(indices, values, (3,), check_invariants=True)).value == 5
    with torchguard.guard() as report:
        unchecked = torch.sparse_coo_tensor(indices, values, (3,), check_invariants=False)
        pickle.loads(pickle.dumps(torch.eye(2).to_sparse()))
    assert unchecked.shape == (3,) and set(report.checks) <= {"index"}  # which to_sparse() calls


@since(2, 4)
@pytest.mark.parametrize("layout", ["csc", "bsr", "bsc"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_other_compressed_layouts(layout):
    def build(index):
        values, size = (
            (torch.ones(1), (3, 1))
            if layout == "csc"
            else (torch.ones(1, 2, 4), (6, 4) if layout == "bsc" else (2, 12))
        )
        return getattr(torch, f"sparse_{layout}_tensor")(ints(0, 1), ints(index), values, size)

    assert "(valid: 0 to 2)" in str(refusal(build, 3))
    with torchguard.guard():
        assert build(2).to_dense().sum() > 0


@since(2, 4)
def test_a_sparse_index_select_counts_from_the_end():
    error = refusal(torch.eye(3).to_sparse().index_select, 0, ints(-3, 3))
    assert (error.value, error.position) == (3, (1,)) and "(valid: -3 to 2)" in str(error)


@since(2, 10)
def test_take_along_dim_with_a_dim_wraps_in_recent_torch():
    x = torch.arange(3.0)
    with torchguard.guard():
        assert torch.take_along_dim(x, ints(-1), 0).item() == 2
