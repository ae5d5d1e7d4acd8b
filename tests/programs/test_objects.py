"""The guard runs no code of the program's objects. These count each call, or refuse it."""

import collections
import functools
from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from .rows import CPU, correct_program
from .training import Classifier, train

SPECIAL_METHODS = ["len", "bool", "iter", "getitem", "contains", "eq", "hash", "repr", "index", "getattr"]


def watched(base, calls, refuses, works=()):
    """A subclass that counts in `calls` each use of a special method, of `__class__` or of a missing attribute.

    If it `refuses`, each raises NotImplementedError, apart from those in `works`, which the program or torch needs.
    """

    def method(name):
        def counted(self, *arguments):
            calls[name] += 1
            if refuses and name not in works:
                raise NotImplementedError(name)
            if name == "class":
                return type(self)
            if name == "getattr" and not hasattr(base, "__getattr__"):
                raise AttributeError(arguments[0])
            inherited = getattr(base, f"__{name}__", None)
            return inherited(self, *arguments) if inherited else {"bool": True, "iter": iter(())}.get(name, 0)

        return counted

    methods = {f"__{name}__": method(name) for name in SPECIAL_METHODS}
    return type(base.__name__, (base,), {**methods, "__class__": property(method("class"))})


MANNERS = {"counting": False, "refusing": True}


class Callable:
    def __call__(self, samples):
        return torch.tensor(samples)

    def collate(self, samples):
        return torch.tensor(samples)


class EmptyMapping(Mapping):
    __getitem__, __iter__, __len__ = {}.__getitem__, lambda self: iter(()), lambda self: 0


class EmptySequence(Sequence):
    __getitem__, __len__ = lambda self, at: [][at], lambda self: 0


@correct_program(devices=CPU, cases=MANNERS)
def test_objects_in_a_batch(run, refuses):
    calls = collections.Counter()
    for base in (object, dict, list, tuple, str, int, EmptyMapping, EmptySequence):
        item = watched(base, calls, refuses)()
        for batch in (item, [item, torch.ones(2)], {"x": torch.ones(2), "extra": item}):
            assert all(fetched is batch for fetched in DataLoader(range(2), collate_fn=lambda _, batch=batch: batch))
    return calls


@correct_program(devices=CPU, cases=MANNERS)
def test_an_object_as_a_key_of_a_batch(run, refuses):
    calls = collections.Counter()
    batch = {watched(object, calls, refuses, works=["hash"])(): torch.ones(2)}
    return [fetched is batch for fetched in DataLoader(range(2), collate_fn=lambda _: batch)], calls


@correct_program(devices=CPU, cases=MANNERS)
def test_objects_behind_a_collate_function(run, refuses):
    calls = collections.Counter()
    tokenizer = watched(Callable, calls, refuses)()
    collates = [
        lambda samples: tokenizer(samples),
        functools.partial(lambda samples, tokenize: tokenize(samples), tokenize=tokenizer),
        tokenizer.collate,
        tokenizer,
    ]
    return [list(DataLoader(range(4), 2, collate_fn=collate)) for collate in collates], calls


class Squares:
    def __len__(self):
        return 4

    def __getitem__(self, at):
        return at * at


@correct_program(devices=CPU, cases=MANNERS)
def test_a_dataset(run, refuses):
    calls = collections.Counter()
    dataset = watched(Squares, calls, refuses, works=["len", "getitem", "getattr", "class"])()
    return [list(DataLoader(data, 2, shuffle=True)) for data in (dataset, Subset(dataset, [3, 1]))], calls


class Countdown(torch.utils.data.Sampler):
    def __init__(self):
        pass

    def __iter__(self):
        return iter([3, 2, 1, 0])


@correct_program(devices=CPU, cases=MANNERS)
def test_a_sampler(run, refuses):
    calls = collections.Counter()
    sampler = watched(Countdown, calls, refuses, works=["iter", "class"])()
    return [batch for batch in DataLoader(Squares(), 2, sampler=sampler)], calls  # noqa: C416  (list() asks for len)


@correct_program(devices=CPU, cases=MANNERS)
def test_indices_that_are_objects(run, refuses):
    class AnyKey:
        def __getitem__(self, key):
            return 1

    calls = collections.Counter()
    key = watched(object, calls, refuses)()
    keys = watched(list, calls, refuses, works=["iter"])([0, 1])
    return list(DataLoader(AnyKey(), batch_sampler=[[key, key], keys])), calls


@correct_program(cases=MANNERS)
def test_a_model_and_an_object_beside_it(run, refuses):
    calls = collections.Counter()
    model = watched(Classifier, calls, refuses, works=["hash", "getattr", "class"])()
    model.__dict__["tokenizer"] = watched(object, calls, refuses)()
    train(run, nn.Sequential(model).to(run.device))
    return calls


@correct_program(devices=CPU)
def test_the_arguments_of_an_error_from_a_dataset(run):
    class HasNoLabels(Squares):
        def __getitem__(self, at):
            return {}["label"]

    try:
        next(iter(DataLoader(HasNoLabels())))
    except KeyError as error:
        return error.args, str(error)
