"""The fast paths of the rules on values: what they pass, what they count, and what they record."""

import collections
import contextlib
import gc
import random
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchguard
from torchguard import rules
from torchguard.checks import records
from torchguard.checks.recorder import recorder
from torchguard.messages import invalid_input

from ..support import RELEASE, empty, python_entries, raises_plainly, settle
from .sides import guarded, needs_front

pytestmark = [needs_front, pytest.mark.filterwarnings("ignore")]


class Draw:
    """Arguments that are mostly fine, and often just beyond what is."""

    def __init__(self, seed, device):
        self.random, self.device = random.Random(seed), device

    def __call__(self, *choices):
        return self.random.choice(choices)

    def data(self, *shape):
        return torch.ones(shape).to(self.device)

    def size(self):
        return self(0, 1, 2, 3, 3, 4, 5, 5)

    def ids(self, size, *shape, dtypes=(torch.int64, torch.int64, torch.int32)):
        values = [self.random.randrange(size or 1) for _ in range(torch.Size(shape).numel())]
        if values and self.random.random() < 0.5:
            values[self.random.randrange(len(values))] = self(size, size - 1, -1, -size, -size - 1, -100, size + 1)
        ids = torch.tensor(values, dtype=self(*dtypes)).view(shape).to(self.device)
        return ids[..., :1].expand(shape) if shape and shape[-1] and self.random.random() < 0.2 else ids


def labels(draw):
    classes, spatial = draw.size() or 1, draw((), (), (2, 3))
    logits, targets = draw.data(2, classes, *spatial), draw.ids(classes, 2, *spatial, dtypes=[torch.int64])
    ignored = draw(-100, -1, 0, classes)
    return lambda: F.cross_entropy(logits, targets, ignore_index=ignored)


def embedding(draw):
    rows = draw.size()
    table, ids = draw.data(rows, draw(0, 2, 2, 2)), draw.ids(rows, *draw((), (3,), (2, 2), (0,)))
    return lambda: F.embedding(ids, table)


def bag(draw):
    table, ids, has_last = draw.data(4, 2), draw.ids(4, 5, dtypes=[torch.int64]), draw(False, True)
    starts = draw([0, 2, 5], [0, 0, 5], [0, 5], [0, 3, 2, 5], [0, 6, 5], [0, 2, 6], [0, -1, 5], [0])
    offsets = torch.tensor(starts).to(draw.device)
    return lambda: F.embedding_bag(ids, table, offsets, include_last_offset=has_last)


def subscript(draw):
    shape = [draw.size() for _ in range(3)]
    x, mask = draw.data(*shape), torch.ones(shape[1], dtype=torch.bool)
    first, last = draw.ids(shape[0], draw(2, 1, 0)), draw.ids(shape[2], 1)
    index = draw((first,), (first, slice(None), last), (..., last), (first.cpu(),), (slice(None), mask, last))
    return draw(lambda: x[index], lambda: x.__setitem__(index, 1.0))


def along_a_dim(draw):
    dim, shape = draw(0, 1, -1, -2), [draw.size(), draw.size()]
    x, ids = draw.data(*shape), draw.ids(shape[dim], 2)
    shape[dim] = 2
    source = draw.data(*shape)
    return draw(
        lambda: x.index_select(dim, ids),
        lambda: x.index_add(dim, ids, source),
        lambda: x.index_add_(dim, ids, source),
        lambda: x.index_copy_(dim, ids.long(), source),
        lambda: x.index_fill_(dim, ids.long(), 1.0),
    )


def elements(draw):
    dim, shape = draw(0, 1, -1), [draw.size(), draw.size()]
    x, ids = draw.data(*shape), draw.ids(shape[dim], *shape, dtypes=[torch.int64])
    return draw(
        lambda: x.gather(dim, ids),
        lambda: x.scatter(dim, ids, x),
        lambda: x.clone().scatter_(dim, ids, 2.0),
        lambda: x.clone().scatter_add_(dim, ids, x),
        lambda: x.scatter_reduce(dim, ids, x, "amax"),
    )


MAKERS = [labels, embedding, bag, subscript, along_a_dim, elements]
each_maker = pytest.mark.parametrize("make", MAKERS)
SEEDS = range(150)
Symptom = collections.namedtuple("Outcome", "raised checks waits entries")


def outcomes(make, device, front, **settings):
    found = []
    with guarded(front, **settings):
        for seed in SEEDS:
            with torchguard.paused():
                call = make(Draw(seed, device))
            with torchguard.guard(**settings) as report:
                try:
                    raised, entries = None, python_entries(call)
                except (RuntimeError, IndexError, ValueError) as error:
                    raised, entries = (type(error), str(error)), None
            is_torchs = raised and not issubclass(raised[0], torchguard.GuardError)
            found.append(Symptom(raised, report.checks, None if is_torchs else report.wait_sites, entries))
    return found


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@each_maker
def test_whatever_the_front_passes_the_rule_passes_too(make, device, request):
    if device == "cuda" and make in (bag, subscript):  # their rules compute on the device
        request.getfixturevalue("gpu_values")
    in_python, with_front = (outcomes(make, device, front) for front in (False, True))
    kinds = collections.Counter()
    for seed, (expected, actual) in enumerate(zip(in_python, with_front)):
        assert actual._replace(entries=None) == expected._replace(entries=None), seed
        kinds["refused" if actual.raised else "passed" if actual.entries < expected.entries else "left"] += 1
    assert kinds["refused"] >= 10 and kinds["passed"] >= 10


def test_each_rule_with_the_front_is_drawn():
    drawn = {rule for make in MAKERS for outcome in outcomes(make, "cpu", True) for rule in outcome.checks}
    assert drawn == {rule.name for rule in rules.RULES if getattr(rule, "fast_path", None)}


def in_words(slot):
    finding = records.finding_in(slot)
    return finding and invalid_input.message(finding)


def recorded_by(call, front):
    with guarded(front, wait=False):
        empty(1)[torch.zeros(1, dtype=torch.long).cuda()]  # Python makes a process's first record
        known = {id(slot): slot for slot in recorder.slots()}
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            call()
    settle()
    return [slot for slot in recorder.slots() if id(slot) not in known and slot.record]


@pytest.mark.cuda
@each_maker
def test_a_record_is_the_one_that_python_makes(make, stand_in):
    """The stand-in's kernels do not assert here, so that each bad record can be read."""
    bad = 0
    for seed in SEEDS[:40]:
        call = make(Draw(seed, "cuda"))
        expected, actual = (recorded_by(call, front) for front in (False, True))
        assert len(actual) == len(expected), seed
        for ours, theirs in zip(actual, expected):
            if not theirs.record.packing.is_marked:  # which takes values that the stand-in does not compute
                assert ours.record._replace(call_site=None) == theirs.record._replace(call_site=None), seed
                assert ours.record.call_site.calls == theirs.record.call_site.calls and in_words(ours) == in_words(
                    theirs
                )
                bad += in_words(ours) is not None
    assert bad or (make is bag and RELEASE < (2, 11))


@pytest.mark.cuda
@pytest.mark.parametrize("offsets", [(0, 3, 2, 5), (4, 1, 2, 5), (0, 1, 3, 2)])
@pytest.mark.parametrize("has_last", [False, True])
def test_offsets_that_decrease_are_read_as_python_marks_them(offsets, has_last, gpu_values, stand_in):
    ids, table, offsets = torch.zeros(5, dtype=torch.long).cuda(), empty(3, 2), torch.tensor(offsets).cuda()

    def messages(front):
        with guarded(front, wait=False), contextlib.suppress(RuntimeError):
            table[ids]
            known = len(recorder.slots())
            F.embedding_bag(ids, table, offsets, include_last_offset=has_last)
        stand_in.catch_up()
        stand_in.heal()
        return [in_words(slot) for slot in recorder.slots()[known:]]

    expected, actual = (messages(front) for front in (False, True))
    assert actual == expected and len(actual) == 3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 2), nn.Embedding(9, 2)

    def forward(self, words, places):
        return [table(ids) for table, ids in ((self.words, words), (self.places, places))]


@pytest.mark.cuda
@pytest.mark.loses_context
def test_a_post_mortem_names_the_module_among_two_that_one_line_calls(gpu_values):
    model, good, bad = Model().cuda(), torch.tensor([1]).cuda(), torch.tensor([9]).cuda()
    with pytest.raises(torchguard.KernelError) as caught, guarded(True, wait=False):
        model(good, good)
        assert python_entries(lambda: model(good, bad)) == 0
        settle()
    assert "Model.places" in str(caught.value) and "return [table(ids)" in str(caught.value)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("value", [0, 5, -1])
def test_an_index_of_any_size(dtype, value, device):
    index = torch.zeros(records.SMALL + 9, dtype=dtype)
    index[-2] = value
    x, index, source = torch.zeros(5).to(device), index.to(device), torch.ones(len(index)).to(device)
    with guarded(True), pytest.raises(torchguard.InvalidInputError) if value else contextlib.nullcontext():
        assert python_entries(lambda: x.index_add_(0, index, source)) == 0


@pytest.mark.cuda
def test_several_indices_cost_one_wait(stand_in):
    x, index = empty(3, 3, 3), torch.tensor([0, 2]).cuda()
    with guarded(True) as report:
        x[index, index]  # which makes the ring
        with stand_in.measure() as seen:
            assert python_entries(lambda: x[index, index, index]) == 0
    assert seen.stream_waits + seen.event_waits == 1 and sum(report.wait_sites.values()) == 2


@pytest.mark.cuda
def test_the_record_of_a_call_that_torch_rejects_is_withdrawn():
    x, bad = empty(3, 2), torch.tensor([7]).cuda()

    def rejected():
        with raises_plainly("shape mismatch"):
            x[bad] = empty(5, 5)

    assert not recorded_by(rejected, True) and recorded_by(lambda: x[bad], True)


@pytest.mark.cuda
def test_torch_reports_none_of_its_waits():
    x, index = empty(3), torch.tensor([1]).cuda()
    with guarded(True), warnings.catch_warnings():
        torch.cuda.set_sync_debug_mode("error")
        try:
            x[index]
            with raises_plainly("synchronizing"):
                index.cpu()
        finally:
            torch.cuda.set_sync_debug_mode(0)


def test_blocks_and_threads_have_their_own_settings_and_counts():
    x, index, reports = torch.zeros(3), torch.tensor([1]), []

    def work():
        with torchguard.guard() as report:
            for _ in range(500):
                x[index]
            with torchguard.paused():
                x[index]
            with torchguard.guard(skip="index"):
                x[index]
        reports.append(report.checks)

    everything = torchguard.enable()
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert reports == [{"index": 500}] * 4 and everything.checks == {"index": 2000}
    assert python_entries(lambda: x[index]) == 0


@pytest.mark.cuda
def test_threads_share_the_ring(monkeypatch):
    monkeypatch.setattr(recorder.ring(0), "most_slots", 16)

    def work(size):
        x, index = empty(size), torch.full((size,), size - 1).cuda()
        for _ in range(400):
            x[index]

    torchguard.enable(wait=False)
    threads = [threading.Thread(target=work, args=(size,)) for size in (3, 50, 700)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    settle()
    slots = recorder.slots()
    assert len(slots) > 100 and all((slot.read() == slot.record.requirement.high).all() for slot in slots)


@pytest.mark.cuda
def test_a_record_keeps_no_module_and_no_tensor():
    model, ids = Model().cuda(), torch.tensor([1]).cuda()
    with guarded(True, wait=False):
        for _ in range(2):
            model(ids, ids)
        alive = [weakref.ref(model.words), weakref.ref(ids)]
        del model, ids
        gc.collect()
        assert recorder.slots() and [reference() for reference in alive] == [None, None]


@pytest.mark.cuda
@pytest.mark.parametrize("wait", [True, False])
def test_a_check_that_meets_an_earlier_failure_is_counted_and_says_so(wait, stand_in):
    x, index = empty(3), torch.tensor([1]).cuda()
    with guarded(True, wait=wait) as report:
        x[index]
        stand_in.fail_assert()
        stand_in.catch_up()
        with pytest.raises(torchguard.KernelError):
            x[index]
    torchguard.uninstall()
    assert report.checks == {"index": 2} and "compiled front" in str(report)
