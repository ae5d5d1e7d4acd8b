"""Over random datasets, collate functions, samplers and bugs, no innocent sample is named."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset

import torchguard

from ..support import RELEASE, ended_by
from .test_proof import ReadInOrder, fetching_ahead


def stack(rows, time_first=False, padding=-100):
    def column(values):
        values = [torch.as_tensor(value) for value in values]
        if values[0].dim():
            return pad_sequence(values, batch_first=not time_first, padding_value=padding)
        return torch.stack(values)

    if isinstance(rows[0], dict):
        return {key: column([row[key] for row in rows]) for key in rows[0]}
    return [column(values) for values in zip(*rows)]


class Trial:
    def __init__(self, seed):
        self.random = random.Random(seed)
        choice = self.random.choice
        self.classes, self.count = choice([2, 3, 5, 20]), choice([12, 30, 70])
        self.batch_size, self.key = choice([1, 2, 3, 4, 8, 16]), choice(["label", "y", "species", 0])
        self.lengths = choice([None, None, [self.batch_size], [5], [1, 2, 4, 7]])
        self.cause = choice(["data", "data", "collate", "step"])
        self.guilty = self.random.sample(range(self.count), choice([1, 1, 2, 3])) if self.cause == "data" else []
        self.rows = [self.row(at) for at in range(self.count)]

    def values(self, low, high, length):
        values = [self.random.randint(low, high) for _ in range(length or 1)]
        return torch.tensor(values) if length else values[0]

    def row(self, at):
        """Beside the labels it has numbers that are out of their range, and do no harm."""
        length = self.lengths and self.random.choice(self.lengths)
        label, stray = self.values(0, self.classes - 1, length), self.classes + self.random.choice([0, 0, 1, 250])
        if at in self.guilty and length:
            label[self.random.randrange(length)] = stray
        elif at in self.guilty:
            label = stray
        row = {self.key: label, "stars": self.values(1, self.classes, length), "id": at, "x": self.random.random()}
        return tuple(row.values()) if self.key == 0 else row

    def collate(self):
        key, classes = self.key, self.classes

        def changed(change):
            def collate(rows):
                batch = stack(rows)
                batch[key] = change(batch[key])
                return batch

            return collate

        sound = [
            stack,
            lambda rows: stack(rows, time_first=True),
            lambda rows: stack(rows[::-1]),
            lambda rows: stack(sorted(rows, key=lambda row: torch.as_tensor(row[key]).sum().item())),
            lambda rows: stack(rows[1:] or rows),
            lambda rows: stack((rows[1:] or rows) + rows[-1:]),
        ]
        faulty = [
            changed(lambda labels: labels.where(labels < 0, labels + 1)),
            changed(lambda labels: labels.masked_fill(labels == 0, classes)),
            lambda rows: stack(rows, padding=classes),
        ]
        can_be_torchs = not self.lengths or len(self.lengths) == 1
        return self.random.choice(faulty if self.cause == "collate" else sound + [None] * 4 * can_be_torchs)

    def use(self):
        """What the step makes of the batch's labels."""
        classes, feature = self.classes, 3 if self.key == 0 else "x"
        sound = [
            lambda labels, _: labels,
            lambda labels, _: labels.clone(),
            lambda labels, _: labels.transpose(0, -1).contiguous(),
            lambda labels, _: labels[labels != -100],
            lambda labels, _: labels.masked_fill(labels == 1, -100),
            lambda labels, _: labels[..., 1:].clone() if labels.dim() > 1 else labels,
        ]
        faulty = [
            lambda labels, _: labels.where(labels < 0, labels + 1),
            lambda labels, _: labels.where(labels < 0, labels * 2),
            lambda labels, _: labels.where(labels < 0, classes - labels),
            lambda _, batch: (batch[feature] * (classes + 0.5)).long(),
            lambda labels, _: torch.arange(labels.numel()),
            lambda labels, _: labels.masked_fill_(labels == 1, classes),
        ]
        return self.random.choice(faulty if self.cause == "step" else sound)

    def batches(self):
        indices = self.random.sample(range(self.count), self.count)
        dataset = self.random.choice(
            [self.rows, Subset(self.rows, indices), ReadInOrder(self.rows.__getitem__, self.count)]
        )
        # Drawn here, so that the trials are the same on every torch.
        order = self.random.choice([sorted(indices), indices[::-1], self.random.choices(indices, k=self.count)])
        batches = [order[start : start + self.batch_size] for start in range(0, self.count, self.batch_size)]
        if isinstance(dataset, ReadInOrder) and RELEASE < (2, 0):  # whose loader may not call `__getitems__`
            batches = [sorted(batch) for batch in batches]
        self.loader = DataLoader(dataset, batch_sampler=batches, collate_fn=self.collate())
        return self.random.choice([iter, fetching_ahead, list])(self.loader)

    def named_by_each_error(self):
        use = self.use()

        def step(batch):
            labels = use(batch[self.key], batch).reshape(-1)
            if len(labels):
                F.cross_entropy(torch.zeros(len(labels), self.classes), labels)

        named = []
        for batch in self.batches():
            try:
                step(batch)
            except torchguard.InvalidInputError as error:
                at_once = set(error.samples)
                named.append(at_once | set(ended_by(error).samples))
            if len(named) == 2:
                break
        return named


@pytest.mark.parametrize("trials, least_share", [(150, 0.9), pytest.param(1000, 0.95, marks=pytest.mark.slow)])
def test_no_innocent_is_named_and_the_guilty_nearly_always_is(trials, least_share):
    accused, found = [], []
    for seed in range(trials):
        torchguard.disable()
        torchguard.enable()
        trial = Trial(seed)
        for named in trial.named_by_each_error():
            accused += [seed] * (not named <= set(trial.guilty))
            found += [bool(named)] * (trial.cause == "data")
    print(f"{sum(found)} of {len(found)} errors from bad data named their sample")
    assert not accused
    assert len(found) > trials / 3 and sum(found) >= least_share * len(found)
