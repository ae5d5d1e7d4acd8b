"""The wording of InvalidInputError."""

import gc
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchguard
from torchguard.checks import refusing
from torchguard.introspect import modules
from torchguard.messages import invalid_input

from ..support import output_of, refusal, since


class Model(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.body = nn.Linear(4, 2048)
        self.fc = nn.Linear(2048, 512, bias=bias)

    def forward(self, x):
        return self.fc(self.body(x))


def test_the_whole_message_and_the_next_batch(device):
    model, criterion = Model().to(device), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    inputs, good = torch.ones(32, 4).to(device), torch.zeros(32, dtype=torch.long).to(device)
    bad = torch.tensor([3, 695, 725, 600, 513, 640, 701, *range(25)]).to(device)

    def step(targets):
        outputs = model(inputs)
        loss = criterion(outputs, targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    error = refusal(step, bad)
    assert re.sub(r"py:\d+", "py:N", str(error)) == (
        "cross_entropy: target[1] is 695, but the logits have 512 classes (valid: 0 to 511).\n"
        "  6 of 32 targets are out of range; the largest is 725.\n"
        f"  logits  float32[32, 512] on {inputs.device}, from Model.fc (Linear, 2048 -> 512)\n"
        "  called  tests/messages/test_messages.py:N, loss = criterion(outputs, targets)\n"
        "  If each number up to 725 is a class, give Model.fc 726 outputs, or more if the dataset has larger labels. "
        "If they are ids with gaps, renumber them from 0."
    )
    assert (error.value, error.position, error.count, error.module) == (695, (1,), 6, None)
    with torchguard.guard():
        assert step(good) > step(good)


def test_the_layer_is_found_without_a_bias_and_inside_another_object():
    class Trainer:
        def __init__(self):
            self.model = Model(bias=False)

        def step(self):
            F.cross_entropy(self.model(torch.ones(1, 4)), torch.tensor([600]))

    assert "from Model.fc" in str(refusal(Trainer().step))


def test_no_layer_is_named_unless_its_width_is_the_class_count():
    model = Model()
    message = str(refusal(F.cross_entropy, model(torch.ones(1, 4))[:, :10], torch.tensor([10])))
    assert "Model" not in message and "give the last layer 11" in message


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.ModuleDict({"wte": nn.Embedding(8, 2), "wpe": nn.Embedding(8, 2)})

    def forward(self, ids, positions):
        return self.transformer.wte(ids) + self.transformer.wpe(positions)


def test_only_the_module_tells_a_bad_id_from_a_long_sequence():
    model, fine, bad = Transformer(), torch.tensor([[7]]), torch.tensor([[8]])
    by_id, by_position = refusal(model, bad, fine), refusal(model, fine, bad)
    assert (by_id.module, by_position.module) == ("transformer.wte", "transformer.wpe")
    assert "module  Transformer.transformer.wpe (Embedding)" in str(by_position)
    assert "If these are positions" not in str(by_id)
    assert "If these are positions" in str(by_position)


def labels(values, classes, **options):
    return lambda: F.cross_entropy(torch.zeros(len(values), classes), torch.tensor(values), **options)


@pytest.mark.parametrize(
    "values, tally",
    [
        ([0, 7], "1 of 2 targets is out of range."),
        ([7, 7, 0], "2 of 3 targets are out of range; all of them are 7."),
        ([9, -1, 7, 7], "4 of 4 targets are out of range; their values are -1, 7 and 9."),
        (list(range(2000)), "1,997 of 2,000 targets are out of range; the largest is 1999."),
        (list(range(-5, 9)), "11 of 14 targets are out of range; they run from -5 to 8."),
    ],
)
def test_the_tally(values, tally):
    assert str(refusal(labels(values, 3))).splitlines()[1].strip() == tally


@since(2, 4)
def test_a_value_just_past_the_end_is_not_rounded_to_it():
    assert "is 1.0000001" in str(refusal(torch.bernoulli, torch.tensor([1.0000001])))


@since(2, 4)
def test_a_broadcast_index_is_counted_in_full():
    error = refusal(torch.zeros(2, 5).gather, 0, torch.tensor([[0], [2]]).expand(2, 5))
    assert (error.count, error.position) == (5, (1, 0))


def test_positions_follow_the_shape_and_not_the_memory():
    target = torch.zeros(3, 2, dtype=torch.long)
    target[2, 0] = 9
    assert refusal(F.cross_entropy, torch.zeros(2, 4, 3), target.t()).position == (0, 2)


@pytest.mark.slow
def test_a_hundred_million_bad_labels_need_little_memory_and_few_lines():
    growth, lines, count = output_of("""
        import resource, torch, torchguard
        torchguard.enable()
        target, scores = torch.arange(1, 10**8 + 1), torch.zeros(10**8, 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        try:
            torch.nn.functional.nll_loss(scores, target)
        except torchguard.InvalidInputError as error:
            growth = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
            print(growth / (8 * len(target)), len(str(error).splitlines()), error.count)
    """).split()
    assert float(growth) < 1.5 and int(lines) <= 12 and int(count) == 10**8


@pytest.mark.parametrize(
    "owner, name",
    [(modules, "layer_that_made"), (modules, "module_of"), (refusing, "value_stats"), (refusing, "bad_data_script")]
    + [(invalid_input, name) for name in ("hint", "whereabouts", "summary")],
)
def test_a_failure_while_explaining_does_not_hide_the_error(owner, name, monkeypatch, guards_own_errors):
    calls = []

    def broken(*_):
        calls.append(name)
        raise MemoryError

    monkeypatch.setattr(owner, name, broken)
    assert "but the logits have 3 classes" in str(refusal(labels([7], 3))).replace(":", ", but")
    assert calls and guards_own_errors == {"explaining an error"}


def test_a_skipped_batch_is_freed_without_the_collector():
    torchguard.enable()

    def step():
        scores = torch.zeros(1, 3)
        reference = weakref.ref(scores)
        try:
            F.cross_entropy(scores, torch.tensor([7]))
        except torchguard.InvalidInputError:
            assert reference() is not None
            return reference

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_the_reproducer_holds_no_valid_data_and_runs_on_its_own():
    error = refusal(F.cross_entropy, torch.full((3, 9000), 0.31415), torch.tensor([8675, 9999, 5309]))
    code = error.reproducer()
    assert "9999" in code and not re.search("8675|5309|31415", code)
    catch = "try:\n    exec({!r})\nexcept IndexError as error:\n    print(type(error).__name__)"
    assert output_of(catch.format(code)) == "InvalidInputError"
    assert output_of("import sys; sys.modules['torchguard'] = None\n" + catch.format(code)) == "IndexError"


@since(2, 4)
def test_a_model_has_one_name_in_every_message_whatever_wraps_it():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Embedding(5, 2))
            self.head = nn.Linear(2, 3)

        def forward(self, ids):
            return self.head(self.body(ids))

    model, ids = nn.DataParallel(Net()), torch.tensor([1, 2])
    error = refusal(model, ids + 5)
    assert error.module == "module.body.0" and "module  Net.body.0 (Embedding)" in str(error)
    error = refusal(lambda: model.module.body(ids + 5))
    assert error.module == "0" and "module  Net.body.0 (Embedding)" in str(error)
    assert "from Net.head (Linear" in str(refusal(lambda: F.cross_entropy(model(ids), ids + 5)))
    model.module.head.weight.data[0, 0] = float("nan")
    with pytest.raises(torchguard.NonFiniteError, match="the parameter Net.head.weight ") as caught:
        with torchguard.guard(finite="step"):
            model(ids).sum().backward()
    assert caught.value.module == "module.head"
