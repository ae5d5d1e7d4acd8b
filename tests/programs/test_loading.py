"""DataLoaders, their workers and iterators, and threads."""

import asyncio
import contextlib
import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import data

from .rows import CPU, correct_program
from .training import CLASSES, TOKENS, Classifier, batch, descend, train


def dataset():
    return data.TensorDataset(torch.randint(TOKENS, (8, 5)), torch.randint(CLASSES, (8,)))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(dataset())


LOADERS = {
    "shuffled": lambda: data.DataLoader(dataset(), 3, shuffle=True, drop_last=True),
    "subset": lambda: data.DataLoader(data.random_split(dataset(), [6, 2])[0], 4),
    "weighted": lambda: data.DataLoader(dataset(), 4, sampler=data.WeightedRandomSampler(torch.rand(8), 8)),
    "iterable": lambda: data.DataLoader(Stream(), 4),
    "whole_batches": lambda: data.DataLoader(dataset(), None, sampler=[[0, 1], torch.tensor([2, 3]), slice(4, 8)]),
}


@correct_program(devices=CPU, cases=LOADERS)
def test_a_loader(run, make):
    return train(run, Classifier(), batches=make())


@correct_program(since=(1, 10), devices=CPU)
def test_a_sampler_of_tensors(run):
    order = run.follow(torch.randperm(8))
    return train(run, Classifier(), batches=data.DataLoader(dataset(), 4, sampler=order))


@pytest.mark.slow
@correct_program(devices=CPU)
def test_workers(run):
    return train(run, Classifier(), batches=data.DataLoader(dataset(), 4, shuffle=True, num_workers=1))


@pytest.mark.slow
@correct_program(since=(1, 10), devices=CPU)
def test_a_persistent_worker_whose_first_pass_is_cut_short(run):
    loader = data.DataLoader(dataset(), 2, shuffle=True, num_workers=1, persistent_workers=True)
    return next(iter(loader)), train(run, Classifier(), batches=loader)


@correct_program(devices=CPU)
def test_an_error_that_the_program_provokes_and_catches(run):
    """After each, the guard may load the batch's samples again."""
    noise = torch.Generator().manual_seed(0)

    def collate(ids):
        return torch.tensor(ids) + torch.randint(2, (len(ids),), generator=noise) + (random.random() < 0.5)

    table = run.randn(6, 2)
    for ids in data.DataLoader(range(8), 4, shuffle=True, collate_fn=collate):
        with contextlib.suppress(IndexError):
            run.record(torch.nn.functional.embedding(ids, table))
    return noise.get_state()


@correct_program(devices=CPU)
def test_a_dataset_is_freed_with_an_abandoned_iterator(run):
    rows = run.randn(8, 2)
    batches = iter(data.DataLoader(data.Subset(data.TensorDataset(rows), [0, 1]), collate_fn=lambda samples: samples))
    return next(batches)


def outcome_of_copying(duplicate, value):
    try:
        return type(duplicate(value)).__name__
    except (NotImplementedError, TypeError) as error:
        return type(error).__name__


@correct_program(devices=CPU, cases={"deepcopy": copy.deepcopy, "pickle": pickle.dumps})
def test_copying_a_loader_and_its_iterator(run, duplicate):
    """torch refuses to copy the iterator, so libraries that resume a pass copy its attributes."""
    loader = data.DataLoader(data.Subset(dataset(), range(6)), 2)
    batches = iter(loader)
    next(batches)
    attributes = {name: value for name, value in vars(batches).items() if name != "_sampler_iter"}
    return [outcome_of_copying(duplicate, value) for value in (loader, batches, attributes)], list(batches)


@correct_program()
def test_training_in_another_thread(run):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(train, run, run.place(Classifier())).result()


@correct_program()
def test_threads_that_share_a_model(run):
    model, inputs = run.place(Classifier()), [batch(run)[0] for _ in range(6)]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(model, inputs))
    return outputs


@correct_program()
def test_backward_in_another_thread(run):
    table = run.leaf(10, 4)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(descend, run, table[run.ids(10, 3)].sum(), table).result()


@correct_program(devices=CPU)
def test_tasks_that_take_turns(run):
    async def learn(table):
        loss = table[run.ids(10, 3)].sum()
        await asyncio.sleep(0)
        descend(run, loss, table)

    async def both():
        await asyncio.gather(learn(run.leaf(10, 4)), learn(run.leaf(10, 4)))

    asyncio.run(both())


class NumbersItsBatches:
    def __init__(self):
        self.calls = 0

    def __call__(self, samples):
        self.calls += 1
        return torch.stack(samples) + self.calls


@correct_program(devices=CPU, cases={"no_workers": 0, "a_worker": 1})
def test_going_on_after_a_batch_that_cannot_be_collated(run, workers):
    samples = [torch.ones(3 if index == 1 else 2) for index in range(9)]
    batches = iter(data.DataLoader(samples, 3, collate_fn=NumbersItsBatches(), num_workers=workers))
    with pytest.raises(RuntimeError):
        next(batches)
    return list(batches)
