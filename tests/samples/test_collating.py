"""The sample that keeps a batch from being collated."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

import torchguard
from torchguard.messages import notes
from torchguard.runtime.internals.loaders import stop_workers

from ..support import ended_by, said_in, since


def sample(number, **changes):
    return {"id": f"s{number}", "image": torch.ones(3, 4, 4), "label": 1, "box": [0, 0, 1, 1], **changes}


def samples(**changes):
    return [sample(number, **changes if number == 6 else {}) for number in range(8)]


def failure_of(dataset, batch_size=4, **options):
    with pytest.raises(Exception) as caught, torchguard.guard(), torchguard.guard():
        batches = iter(DataLoader(dataset, batch_size, **options))
        list(batches)
    stop_workers(batches)  # left to the garbage collector, that can hang on old torch
    return ended_by(caught.value)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"image": torch.ones(1, 4, 4)}, 'sample["image"] is [1, 4, 4], and in most samples it is [3, 4, 4]'),
        ({"label": None}, 'sample["label"] is None (a missing value), and in most samples it is a number'),
        pytest.param(
            {"box": [0, 0, 1]}, 'sample["box"] has 3 items, and in most samples it has 4 items', marks=since(1, 7)
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_sample_that_differs(changes, difference, workers):
    error = failure_of(samples(**changes), num_workers=workers)
    assert said_in(error).count(f'dataset[6] (id "s6"): {difference}') == 1
    assert notes.samples_named_in(error) == (6,) and not isinstance(error, torchguard.GuardError)


def test_a_missing_key_and_a_missing_sample_in_a_subset():
    data = samples()
    del data[5]["label"]
    data[7] = None
    error = failure_of(Subset(data, [0, 1, 5, 2, 7, 3, 4, 6]), 6)
    assert 'dataset[5] (id "s5"): sample["label"] is missing' in said_in(error)
    assert "dataset[7]: the sample is None (a missing value), and in most samples it is a mapping\n" in said_in(error)
    assert notes.samples_named_in(error) == (5, 7)


def test_a_harmless_difference_is_not_blamed():
    data = samples(label=None)
    data[5]["remark"] = "blurred"
    assert notes.samples_named_in(failure_of(data)) == (6,)


def test_what_is_usual_is_judged_by_the_dataset():
    images = [torch.ones(1 if index in (40, 41, 42) else 3, 4, 4) for index in range(100)]
    assert notes.samples_named_in(failure_of(images)) == (40, 41, 42)


def test_a_sequence_of_the_wrong_width_among_those_of_many_lengths():
    sequences = [torch.ones(1 + index % 7, 5 if index == 9 else 4) for index in range(40)]
    error = failure_of(sequences, collate_fn=torch.nn.utils.rnn.pad_sequence)
    assert "dataset[9]: the sample has size 5 in dimension 1, and in most samples it has size 4" in said_in(error)


def sorts_and_pads(batch):
    batch.sort(key=lambda item: -len(item["ids"]))
    ids = torch.nn.utils.rnn.pad_sequence([item.pop("ids") for item in batch])
    return ids, torch.tensor([item["label"] for item in batch])


class Texts:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        random.random()
        return {"ids": torch.ones({1: 2, 4: 9}.get(index, 5)), "label": None if index == 2 else 0}


@pytest.mark.parametrize("workers", [0, 1])
def test_under_a_collate_function_that_sorts_pads_and_changes_the_samples(workers):
    error = failure_of(Texts(), 8, collate_fn=sorts_and_pads, num_workers=workers)
    assert notes.samples_named_in(error) == (2,) and 'sample["label"] is None' in said_in(error)


def test_the_random_state_is_as_after_the_plain_failure():
    random.seed(0)
    with pytest.raises((RuntimeError, TypeError)):
        list(DataLoader(Texts(), 8, collate_fn=sorts_and_pads))
    expected = random.getstate()
    random.seed(0)
    assert notes.own_notes(failure_of(Texts(), 8, collate_fn=sorts_and_pads)) and random.getstate() == expected


@pytest.mark.parametrize("batch_size", [2, 4])
def test_where_all_differ_nobody_is_named(batch_size):
    error = failure_of([torch.ones(length) for length in range(1, 9)], batch_size)
    assert "the sample is [1] in dataset[0]" in said_in(error) and "pad them" in said_in(error)
    assert notes.samples_named_in(error) == ()


def test_a_collate_functions_own_bug_blames_no_sample():
    said = said_in(failure_of(samples(label=None), 8, collate_fn=lambda batch: batch["image"]))
    assert "the samples 0 to 7" in said and "dataset[" not in said


def test_an_iterable_dataset():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(samples(label=None))

    error = failure_of(Stream())
    assert 'item 2 of the batch (id "s6"): sample["label"] is None' in said_in(error)
    assert notes.samples_named_in(error) == ()


def test_an_error_that_the_program_catches_loads_nothing_again():
    calls = []

    def collate(batch):
        calls.append(len(batch))
        return sorts_and_pads(batch)

    with pytest.raises((RuntimeError, TypeError)), torchguard.guard():
        list(DataLoader(Texts(), 8, collate_fn=collate))
    assert calls == [8]
    failure_of(Texts(), 8, collate_fn=collate)
    assert calls[2:]


@pytest.mark.parametrize("workers", [0, 1])
def test_one_that_is_shown_names_what_is_at_hand(workers):
    with pytest.raises((TypeError, RuntimeError)) as caught, torchguard.guard():
        list(batches := iter(DataLoader(samples(label=None), 4, num_workers=workers)))
    stop_workers(batches)
    said = said_in(caught.value)
    assert said.count("could not be collated") == 1 and "it has the samples 4, 5, 6, 7" in said
    assert ('dataset[6]: sample["label"] is None' in said) == (not workers)
    assert said_in(ended_by(caught.value)).count("could not be collated") == 1
