"""From an error that is not the guard's to its batch, and from a sample to its file."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchguard

from ..support import ended_by, refusal, said_in, since


def said_of(run, *arguments):
    with pytest.raises(Exception) as caught, torchguard.guard():
        run(*arguments)
    return said_in(ended_by(caught.value))


class Picky(nn.Module):
    def forward(self, x):
        assert (x != 21).all(), "a bad box"
        return x


def rows(count=40):
    return DataLoader(torch.arange(float(count))[:, None], 8)


def in_a_loop():
    for x in rows():
        Picky()(x * 1)


def fetched_ahead():
    for x in list(rows(24)):
        Picky()(x)


def in_a_loss():
    def my_loss(x):
        assert (x != 21).all()

    for x in rows():
        my_loss(x)


@pytest.mark.parametrize("run", [in_a_loop, in_a_loss])
def test_the_batch_and_its_samples(run):
    assert "batch 3 of this pass, with the samples 16 to 23." in said_of(run)


def test_also_where_the_loader_is_ahead_of_the_loop():
    assert "batch 3 of this pass" in said_of(fetched_ahead)


def in_a_window():
    window = []
    for x in rows():
        window.append(x)
        if len(window) == 4:
            Picky()(torch.cat(window))


def beside_another_loader():
    for x, other in zip(rows(), DataLoader(torch.arange(100.0, 200)[:, None], 8)):
        Picky()(torch.cat([x, other]))


@pytest.mark.parametrize("run, count", [(in_a_window, 4), (beside_another_loader, 2)])
def test_all_the_batches_that_the_model_was_given(run, count):
    said = said_of(run)
    assert "one of these" in said and "the samples 16 to 23" in said and said.count("of this pass") == count


def test_a_batch_that_the_call_was_not_given_as_it_came_is_in_doubt():
    def run():
        for x in rows():
            changed = x + 1
            Picky()(changed)

    assert "perhaps batch 3" in said_of(run) and "perhaps" not in said_of(in_a_loop)


def test_the_attributes_of_an_error_still_go_into_json():
    with pytest.raises(torchguard.InvalidInputError) as caught, torchguard.guard():
        [F.cross_entropy(torch.zeros(8, 15), y) for y in DataLoader(torch.arange(16), 8)]
    assert json.loads(json.dumps(vars(caught.value)))["samples"]


OTHER = torch.full((8, 1), 21.0)


def after_the_loop(fail):
    for _ in range(2):
        for x in rows(16):
            Picky()(x)
        fail(OTHER)


def after_a_break(fail):
    for x in rows(16):
        if Picky()(x) is not None:
            break
    fail(OTHER)


@pytest.mark.parametrize("run", [after_the_loop, after_a_break])
@pytest.mark.parametrize(
    "fail", [Picky(), lambda x: F.cross_entropy(torch.zeros(8, 3), x[:, 0].long())], ids=["any", "refusal"]
)
def test_a_loader_that_has_finished_is_not_named(run, fail):
    assert "batch" not in said_of(run, fail).replace("a bad box", "")


def test_nor_is_one_whose_batch_the_model_was_not_given():
    def run():
        for x in rows():
            Picky()(torch.full((101, 1), 21.0) + 0 * len(x))

    assert "of this pass" not in said_of(run)


def test_nor_for_an_error_outside_the_model():
    def run():
        for x in rows():
            {}[len(x)]

    assert "of this pass" not in said_of(run)


def test_one_batch_that_was_taken_by_hand_is():
    def run():
        y = next(iter(rows()))
        F.cross_entropy(torch.zeros(8, 3), y[:, 0].long() + 50)

    assert "batch 1 of this pass" in said_of(run)


def padded(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


@pytest.mark.parametrize("lengths, is_named", [([4, 5, 6, 3, 30, 4], True), ([4, 9, 6, 3, 7, 4], False)])
def test_the_sample_that_sets_a_size_is_named_if_none_so_long_has_passed(lengths, is_named):
    loader, calls = DataLoader([torch.ones(length) for length in lengths], 3, collate_fn=padded), []

    class Model(nn.Module):
        def forward(self, x):
            calls.append(1)
            return x + torch.ones(16 if calls[1:] else 1)

    said = said_of(lambda: [Model()(x) for x in loader])
    assert "batch 2 of this pass" in said and ("dataset[4] (length" in said) == is_named and "truncate" not in said


def train(model, count, **options):
    return [F.mse_loss(model(x), x) for x in DataLoader(torch.randn(count, 2), 4, **options)]


def test_a_last_batch_of_one_row_in_a_batch_norm():
    said = said_of(train, nn.BatchNorm1d(2), 9)
    assert "It has 1 sample, and those before it had 4" in said and "drop_last=True" in said
    assert len(train(nn.BatchNorm1d(2), 9, drop_last=True)) == 2
    assert "drop_last" not in said_of(train, nn.BatchNorm1d(2), 1)


class Squeezed(nn.Module):
    def __init__(self, *dim):
        super().__init__()
        self.dim = dim

    def forward(self, x):
        return x[:, None].squeeze(*self.dim).softmax(1)


def test_or_in_a_squeeze():
    said = said_of(train, Squeezed(), 9)
    assert "give that a `dim`" in said and "drop_last" not in said
    assert len(train(Squeezed(1), 9)) == 3


class Files(torch.utils.data.Dataset):
    def __init__(self):
        self.images, self.labels = [f"img/{row}.png" for row in range(8)], [0, 1, 2, 0, 1, 7, 0, 1]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return len(self.images[index]), self.labels[index]


class Derived(Files):
    def __getitem__(self, index):
        return super().__getitem__(index)


class Reversed(Files):
    def __getitem__(self, index):
        index = 7 - index
        return len(self.images[index]), self.labels[index]


@pytest.mark.parametrize("kind, is_known", [(Files, True), (Derived, True), (Reversed, False)])
def test_the_file_of_a_dataset_that_lists_them(kind, is_known):
    message = str(refusal(lambda: [F.cross_entropy(torch.zeros(4, 3), y) for _, y in DataLoader(kind(), 4)]))
    assert ('(path "img/5.png")' in message) == ("path" in message) == is_known


def test_the_file_that_a_failing_load_had_built(tmp_path):
    class Built(Files):
        def __getitem__(self, index):
            path = tmp_path / f"{index}.txt"
            path.write_text("x" if index == 2 else "1")
            return int(path.read_text())

    assert f'dataset[2] (path "{tmp_path}/2.txt")' in said_of(lambda: list(DataLoader(Built(), 4)))


def test_a_none_is_called_a_missing_value_by_scan_too():
    data = [{"label": None if row == 5 else 1.0} for row in range(8)]
    assert 'dataset[5] (sample["label"] is None, a missing value)' in str(
        torchguard.scan(DataLoader(data, 4), lambda batch: batch["label"])
    )


@since(2, 4)
def test_two_inputs_that_hold_the_same_samples_nan():
    data = [(torch.randn(4) / (row != 5) * (row != 5), torch.randn(4) / (row != 5) * (row != 5)) for row in range(8)]
    model = nn.Linear(4, 4)
    with pytest.raises(torchguard.NonFiniteError) as caught, torchguard.guard(finite="op"):
        for x, y in DataLoader(data, 4):
            F.mse_loss(model(x.abs().pow(0.3).clamp(max=9)), y.abs().clamp(max=9)).backward()
    assert caught.value.samples == (5,) and "already held it when it was loaded" in str(caught.value)
