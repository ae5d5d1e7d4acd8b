"""The note on torch's errors about devices, dtypes and shapes."""

import re
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchguard
from torchguard.messages import notes

from ..support import since


def failure_of(run, *arguments):
    with pytest.raises(Exception) as caught, torchguard.guard(), torchguard.guard():
        run(*arguments)
    return caught.value


def note_of(run, *arguments):
    (note,) = notes.own_notes(failure_of(run, *arguments))
    return re.sub(r"(?<=\S) +", " ", note)


def ones(*shape, **options):
    return torch.ones(*shape, **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 3)

    def forward(self, features):
        return self.fc(features)


class Net(nn.Module):
    def __init__(self, block=None):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList([block or Block()])

    def forward(self, x):
        return self.blocks[0](x)


def test_a_layer_of_the_wrong_width():
    with pytest.raises(RuntimeError) as plain:
        Net()(ones(4, 5))
    error = failure_of(Net(), ones(4, 5))
    assert (type(error), error.args) == (plain.type, plain.value.args)
    lines = note_of(Net(), ones(4, 5)).splitlines()
    assert lines[:5] == [
        "torchguard: these tensors were at that line",
        "  features float32[4, 5] on cpu",
        "  Linear's weight float32[3, 8] on cpu",
        "  Linear's bias float32[3] on cpu",
        "  module Net.blocks.0.fc (Linear, 8 -> 3)",
    ]
    assert lines[5].endswith("return self.fc(features)") and len(lines) == 6


def test_the_input_of_a_layer_that_the_line_does_not_name():
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(10, 3)), ones(2, 3, 4)
    note = note_of(lambda: model(images))
    assert "images float32[2, 3, 4]" in note and "Linear's input float32[2, 12]" in note and "Sequential.1" in note


x, ids, doubles = ones(4, 6), ones(4, dtype=torch.long), ones(4, 6, dtype=torch.float64)
MISTAKES = {
    "matmul": lambda: x @ x,
    "bmm": lambda: torch.bmm(x[None], x[None]),
    "broadcast": lambda: x + ids.float(),
    "in place": lambda: x[:1].clone().add_(x),
    "a generator": lambda: list(x + row for row in [ones(3)]),  # noqa: C400
    "view": lambda: x.view(5, -1),
    "cat": lambda: torch.cat([x, x.t()]),
    "stack": lambda: torch.stack([x, x.t()]),
    "dim": lambda: x.sum(2),
    "indices": lambda: x[0, 0, 0],
    "permute": lambda: x.permute(0, 2, 1),
    "mask": lambda: x[ones(3) > 0],
    "assignment": lambda: x.clone().__setitem__(ids, ones(3, 6)),
    "item": lambda: x.item(),
    "channels": lambda: nn.Conv2d(3, 8, 1)(x[None, None]),
    "rank": lambda: nn.Conv2d(3, 8, 1)(x),
    "kernel": lambda: nn.Conv2d(1, 8, 7)(x[None, None]),
    "layer norm": lambda: nn.LayerNorm(5)(x),
    "batch norm": lambda: nn.BatchNorm1d(5)(x),
    "batch norm's rank": lambda: nn.BatchNorm2d(6)(x),
    "a batch of one": lambda: nn.BatchNorm1d(6)(x[:1]),
    "lstm": lambda: nn.LSTM(5, 2)(x[None]),
    "labels": lambda: F.cross_entropy(x, ids[:3]),
    "labels' rank": lambda: F.cross_entropy(x, ids[:, None]),
    "class weights": lambda: F.cross_entropy(x, ids, ones(2)),
    "targets": lambda: F.binary_cross_entropy_with_logits(x, x.t()),
    "backward": lambda: x.clone().requires_grad_().backward(),
    "double": lambda: nn.Linear(6, 2)(doubles),
    "double image": lambda: nn.Conv2d(1, 1, 1)(doubles[None, None]),
    "float labels": lambda: F.cross_entropy(x, x[:, 0]),
    "float ids": lambda: nn.Embedding(3, 2)(x),
    "float index": lambda: x[x[0]],
    "mean": lambda: ids.mean(),
    "softmax": lambda: ids.softmax(0),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MISTAKES)
def test_torchs_words_are_known(name):
    error = failure_of(MISTAKES[name])
    assert re.search(r"\n  (x|ids|doubles) +\w+\[4(, 6)?\] on cpu", "".join(notes.own_notes(error))), error


DEVICE_MISTAKES = {
    "add": lambda there: there + x,
    "linear": lambda there: nn.Linear(6, 2)(there),
    "input": lambda there: nn.Linear(6, 2).to(there.device)(x) + there,
    "convolution": lambda there: nn.Conv2d(1, 1, 1)(there[None, None]),
    "cat": lambda there: torch.cat([there, x]),
    "labels": lambda there: F.cross_entropy(there, ids),
    "numpy": lambda there: there.numpy(),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", DEVICE_MISTAKES)
def test_torchs_words_for_devices_are_known(name):
    error = failure_of(DEVICE_MISTAKES[name], x.cuda())
    assert re.search(r"\n  there +float32\[4, 6\] on cuda:0", "".join(notes.own_notes(error))), error


def raises_in_torchs_words():
    raise RuntimeError(f"size mismatch in {x.shape}")


OTHERS = {
    "a key": lambda: {"x": x}["y"],
    "the program's own": raises_in_torchs_words,
    "numpy's": lambda: x.numpy() + numpy.ones(5),
    "a graph": lambda: x.sum().backward(),
    "a state dict": lambda: nn.Linear(2, 2).load_state_dict({"weight": x, "bias": x}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_error_gains_nothing(name):
    assert not notes.notes_of(failure_of(OTHERS[name]))


@since(2, 4)
def test_nothing_is_said_of_a_compilers_error(fresh_compiler):
    assert not notes.notes_of(failure_of(lambda: torch.compile(Net(), backend="eager")(x)))


def test_only_stored_values_are_read():
    class Lazy(dict):
        def __getitem__(self, key):
            reads.append(key)
            return x

        @property
        def first(self):
            return self[0]

    reads, batch, lazy = [], {"images": [x, ones(3)]}, Lazy()
    note = note_of(lambda: batch["images"][1] + lazy.first + lazy[1])
    assert 'batch["images"][1] float32[3]' in note and "lazy" not in note.partition("called")[0] and reads == [0]


def test_a_name_that_is_about_to_be_bound_is_left_out():
    def step():
        result = ones(9)
        result = x @ x
        return result

    assert "float32[9]" not in note_of(step)


def test_the_note_keeps_nothing_alive():
    kept = ones(4, 5)
    alive = weakref.ref(kept)
    try:
        with torchguard.guard():
            kept @ kept
    except RuntimeError as error:
        assert notes.own_notes(error)
    del kept
    assert alive() is None


@pytest.mark.cuda
def test_an_optimizer_whose_state_was_left_behind():
    layer = nn.Linear(6, 2)
    optimizer = torch.optim.Adagrad(layer.parameters())
    layer.cuda()(x.cuda()).sum().backward()
    note = note_of(lambda: optimizer.step())
    assert "on cpu" in note and "on cuda:0" in note


class Positions(nn.Module):
    def __init__(self, keep):
        super().__init__()
        keep(self, ones(10, 8))

    def forward(self, x):
        return x + self.table[: len(x)]


def as_an_attribute(module, table):
    module.table = table


def as_a_buffer(module, table):
    module.register_buffer("table", table)


@pytest.mark.cuda
def test_a_plain_attribute():
    note = note_of(Net(Positions(as_an_attribute)).cuda(), ones(4, 8).cuda())
    assert "x float32[4, 8] on cuda:0" in note and "self.table float32[10, 8] on cpu" in note
    assert "Net.blocks.0.table is a plain attribute, so it stayed on cpu" in note and 'register_buffer("table"' in note
    with torchguard.guard():
        assert Net(Positions(as_a_buffer)).cuda()(ones(4, 8).cuda()).is_cuda


def test_a_plain_attribute_of_another_dtype():
    class Projects(Positions):
        def forward(self, x):
            return project(x, self.table[:8])

    def project(rows, matrix):
        return rows @ matrix

    assert "so it stayed float32" in note_of(Net(Projects(as_an_attribute)).double(), ones(4, 8).double())


class Stack(nn.Module):
    def __init__(self, holder):
        super().__init__()
        self.layers = holder([nn.Linear(8, 8), nn.Linear(8, 8)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.cuda
@pytest.mark.parametrize(("wrap", "name"), [(Net, "Net.blocks.0.layers[0]"), (lambda stack: stack, "Stack.layers[0]")])
def test_a_layer_in_a_plain_list(wrap, name):
    note = note_of(wrap(Stack(list)).cuda(), ones(4, 8).cuda())
    assert f"module {name} (Linear, 8 -> 8)" in note and f"{name} is in a plain list" in note
    assert note.count("nn.ModuleList") == 1
    with torchguard.guard():
        assert wrap(Stack(nn.ModuleList)).cuda()(ones(4, 8).cuda()).is_cuda


class Gathers(Positions):
    def forward(self, x):
        return x[self.table] + ones(8)


def moved_by_hand():
    stack = Stack(list)
    for layer in stack.layers:
        layer.cuda()
    return stack


class Remembers(Block):
    def forward(self, x):
        self.last_input = x
        return self.fc(x)


INNOCENT = {
    "the attribute holds the input": lambda: Net(Remembers()).cuda()(ones(4, 8)),
    "the model was never moved": lambda: Net(Positions(as_an_attribute))(ones(4, 8).cuda()),
    "the input was not moved": lambda: moved_by_hand()(ones(4, 8)),
    "the shape is wrong": lambda: Net(Stack(list)).cuda()(ones(4, 5)),
    "the input's dtype is wrong": lambda: Net(Stack(list))(ones(4, 8).double()),
    "an index may stay": lambda: Net(Gathers(lambda own, _: as_an_attribute(own, ids))).cuda()(ones(4, 8).cuda()),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", INNOCENT)
def test_a_stray_that_is_not_the_odd_one_is_not_accused(name):
    assert " plain " not in note_of(INNOCENT[name])


class Folding(nn.Module):
    def __init__(self, inputs, flatten):
        super().__init__()
        self.features, self.head, self.flatten = nn.Conv2d(3, 6, 1), nn.Linear(inputs, 4), flatten

    def forward(self, pictures):
        return self.head(self.flatten(self.features(pictures)))


def classify(model):
    return F.cross_entropy(model(ones(32, 3, 4, 4)), torch.zeros(32, dtype=torch.long))


@since(2, 6)
def test_a_view_that_folds_the_batch():
    note = note_of(classify, Folding(384, lambda maps: maps.view(-1, 384)))
    assert "after Folding.features has turned [32, 6, 4, 4] into [8, 384]" in note
    inputs = int(re.search(r"flatten\(1\), and give the next layer (\d+) inputs", note)[1])
    assert torch.isfinite(classify(Folding(inputs, lambda maps: maps.flatten(1))))
    assert "flatten" not in note_of(classify, Folding(16, lambda maps: maps.view(-1, 16)))


@pytest.mark.cuda
@since(2, 4)
def test_an_optimizers_state_that_was_left_on_the_cpu():
    def resume(is_moved_first):
        model = nn.Sequential(nn.Linear(2, 2))
        optimizer = torch.optim.Adam(model.parameters())
        model(ones(2)).sum().backward()
        optimizer.step()
        saved, model = optimizer.state_dict(), nn.Sequential(nn.Linear(2, 2)).to("cuda" if is_moved_first else "cpu")
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.load_state_dict(saved)
        model.cuda()(ones(2).cuda()).sum().backward()
        optimizer.step()

    note = note_of(resume, False)
    assert "exp_avg is float32[2, 2] on cpu, and Sequential.0.weight is float32[2, 2] on cuda:0" in note
    assert "_single_tensor" not in note and "_multi_tensor" not in note
    resume(True)


@pytest.mark.cuda
def test_a_variable_or_a_model_that_was_never_moved():
    def step(model, inputs):
        return model(inputs)

    def train(model, move):
        batch = {"pixels": move(ones(4, 8))}
        return step(model, batch["pixels"])

    assert '`batch["pixels"]`' in note_of(train, Block().cuda(), lambda x: x)
    assert 'All of Block is on cpu. Call .to("cuda:0")' in note_of(train, Block(), torch.Tensor.cuda)
    assert train(Block().to("cuda:0"), lambda x: x.to("cuda:0")).is_cuda
    on_the_gpu = ones(2).cuda()
    assert note_of(lambda: on_the_gpu.numpy()).splitlines()[-1].startswith("  called")  # and nothing is blamed


@since(2, 6)
def test_a_view_that_splits_a_taggers_positions():
    def tag(width):
        states, labels = nn.Linear(5, 32)(ones(8, 10, 5)), torch.zeros(8, 10, dtype=torch.long)
        return F.cross_entropy(nn.Linear(width, 4)(states.reshape(-1, width)), labels.view(-1))

    assert tag(int(re.search(r"reshape\(-1, (\d+)\), and give", note_of(tag, 16))[1])).isfinite()


@pytest.mark.cuda
def test_what_has_to_be_trained_is_not_told_to_be_copied():
    def scale(needs_a_gradient):
        x, weight = ones(3).cuda(), ones(3, requires_grad=needs_a_gradient)
        return x * weight

    class Inline(nn.Module):
        def forward(self, x):
            layer = nn.Linear(3, 3)
            return layer(x)

    assert "use what .to" in note_of(scale, False) and "use what .to" not in note_of(scale, True)
    assert "make it in __init__" in note_of(Inline(), ones(3).cuda())
    assert "__init__" not in note_of(nn.Linear(3, 3), ones(3).cuda())
