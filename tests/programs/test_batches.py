"""Batches of unusual kinds and sizes."""

import collections
import dataclasses
import sys
from collections.abc import Mapping

import numpy
import torch
from torch.utils.data import DataLoader

from .rows import CPU, correct_program
from .training import CLASSES, TOKENS, Classifier, descend, train


def loader_of(make_batch, count=2):
    return DataLoader(range(count), collate_fn=lambda _: make_batch())


def ids_and_labels():
    return torch.randint(TOKENS, (4, 5)), torch.randint(CLASSES, (4,))


class AugmentsWhenRead(Mapping):
    def __len__(self):
        return 2

    def __iter__(self):
        return iter(["ids", "labels"])

    def __getitem__(self, key):
        return dict(zip(self, ids_and_labels()))[key]


class DictThatAugments(dict):
    def __init__(self):
        super().__init__(zip(["ids", "labels"], ids_and_labels()))

    def __getitem__(self, key):
        return super().__getitem__(key)[torch.randperm(4)]

    def items(self):
        return [(key, self[key]) for key in self]

    def values(self):
        return [self[key] for key in self]


@correct_program(cases={"mapping": AugmentsWhenRead, "dict": DictThatAugments})
def test_a_batch_that_is_made_when_it_is_read(run, kind):
    return train(run, run.place(Classifier()), batches=((batch["ids"], batch["labels"]) for batch in loader_of(kind)))


class ListThatDrains(list):
    def __iter__(self):
        while self:
            yield self.pop(0)


class MappingThatDrains(collections.UserDict):
    def __getitem__(self, key):
        return self.data.pop(key)

    def __iter__(self):
        return iter(list(self.data))


DRAINING = {
    "list": ListThatDrains,
    "mapping": lambda fields: MappingThatDrains(enumerate(fields)),
    "generator": lambda fields: (field for field in fields),
    "iterator": iter,
}


@correct_program(devices=CPU, cases=DRAINING)
def test_a_batch_that_can_be_read_once(run, wrap):
    batches = loader_of(lambda: wrap(ids_and_labels()))
    fields = (list(batch.values() if isinstance(batch, Mapping) else batch) for batch in batches)
    return train(run, Classifier(), batches=fields)


Pair = collections.namedtuple("Pair", "ids labels")


@dataclasses.dataclass
class Fields:
    ids: torch.Tensor
    labels: torch.Tensor

    def __iter__(self):
        return iter([self.ids, self.labels])


@correct_program(cases={"namedtuple": Pair, "dataclass": Fields, "deque": lambda *fields: collections.deque(fields)})
def test_a_batch_of_another_class(run, kind):
    return train(run, run.place(Classifier()), batches=loader_of(lambda: kind(*ids_and_labels())))


@correct_program(devices=CPU)
def test_a_defaultdict_gains_no_keys(run):
    return list(loader_of(lambda: collections.defaultdict(list, x=torch.randn(2))))


ODD_TENSORS = {
    "empty": lambda: torch.zeros(0, 3),
    "scalar": lambda: torch.tensor(1.0),
    "expanded": lambda: torch.randn(1).expand(1000, 1000),
    "large": lambda: torch.randn(2, 50_000),
    "large_and_transposed": lambda: torch.randn(2, 50_000).t(),
    "requires_grad": lambda: torch.randn(3, requires_grad=True),
    "parameter": lambda: torch.nn.Parameter(torch.randn(50_000)),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "quantized": lambda: torch.quantize_per_tensor(torch.randn(3), 0.1, 0, torch.qint8),
    "not_finite": lambda: torch.tensor([float("nan"), float("inf")]),
    "numpy": lambda: numpy.random.rand(3),
    "from_numpy": lambda: torch.from_numpy(numpy.random.rand(50_000)),
}


@correct_program(devices=CPU, cases=ODD_TENSORS)
def test_a_batch_that_holds_an_odd_tensor(run, make):
    for batch in loader_of(lambda: {"field": make()}):
        run.record(batch)


@correct_program(since=(2, 4), devices=CPU, cases={"small": 3, "large": 100_000})
def test_swapping_a_batch(run, size):
    for batch in loader_of(lambda: torch.randn(size)):
        other = torch.ones(2)
        torch.utils.swap_tensors(batch, other)
        run.record([batch, other])


@correct_program(devices=CPU, cases={"small": 3, "large": 100_000})
def test_changing_a_batch_in_place(run, size):
    for batch in loader_of(lambda: torch.randn(size)):
        run.record([batch._version, batch.mul_(2).resize_(2 * size).fill_(1)])


@correct_program()
def test_inputs_from_numpy(run):
    weight = run.leaf(8)
    for _ in range(3):
        inputs = run.follow(torch.from_numpy(numpy.random.rand(4, 8).astype("float32")))
        ids = run.follow(torch.from_numpy(numpy.arange(3)))
        descend(run, (inputs.to(run.device)[ids] * weight).sum(), weight)


class Endless(BaseException):
    """Not an Exception, which the guard would take for a fault of its own."""


def lines_run_to_fetch(batch):
    count = 0

    def count_line(frame, event, argument):
        nonlocal count
        count += 1
        if count > 500_000:
            raise Endless
        return count_line

    batches, earlier_tracer = iter(loader_of(lambda: batch)), sys.gettrace()
    sys.settrace(count_line)
    try:
        next(batches)
    except Endless:
        raise AssertionError(f"fetching one batch ran more than {count - 1} lines") from None
    finally:
        sys.settrace(earlier_tracer)
    return count


def boxes(scale):
    return [[{"bbox": [0.0, 1.0, 2.0, 3.0], "label": at} for at in range(500 * scale)] for _ in range(4)]


def tree_with_parents(scale):
    root = {}
    root["children"] = [{"parent": root, "x": torch.ones(1)} for _ in range(2000 * scale)]
    return root


LARGE_BATCHES = {
    "boxes": boxes,
    "tokens": lambda scale: [{"ids": list(range(4096 * scale))} for _ in range(4)],
    "cycles": tree_with_parents,
    "tensors": lambda scale: [torch.ones(1)] * 5000 * scale,
    "keys": lambda scale: dict.fromkeys(range(5000 * scale), "text"),
}


@correct_program(devices=CPU, cases=LARGE_BATCHES)
def test_a_batch_twice_as_large_costs_no_more(run, make):
    lines_run_to_fetch([])  # the first batch of a process may cost more
    work, work_for_double = lines_run_to_fetch(make(1)), lines_run_to_fetch(make(2))
    assert 0 < work_for_double < 1.1 * work


@correct_program(devices=CPU)
def test_a_batch_nested_deeper_than_python_recurses(run):
    nested = torch.ones(1)
    for _ in range(2 * sys.getrecursionlimit()):
        nested = [nested]
    return [batch is nested for batch in loader_of(lambda: nested)]
