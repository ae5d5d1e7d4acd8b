"""Other dispatch modes, function modes and observers, inside the guard and around it."""

import collections
import contextlib

import pytest
import torch

from ..support import since
from .comparison import differences_by_mode, in_words
from .modes import MODES
from .rows import CPU, correct_program
from .training import Classifier, train


def counting(base, method):
    class Counting(base):
        def __init__(self):
            super().__init__()
            self.calls = collections.Counter()

    def count(self, function, types, args=(), kwargs=None):
        self.calls[getattr(function, "__name__", "")] += 1
        return function(*args, **(kwargs or {}))

    setattr(Counting, method, count)
    return Counting()


def dispatch_counter():
    from torch.utils._python_dispatch import TorchDispatchMode

    mode = counting(TorchDispatchMode, "__torch_dispatch__")
    return mode, lambda: dict(mode.calls)


def function_counter():
    mode = counting(torch.overrides.TorchFunctionMode, "__torch_function__")
    return mode, lambda: dict(mode.calls)


def flop_counter():
    from torch.utils.flop_counter import FlopCounterMode

    mode = FlopCounterMode(display=False)
    return mode, mode.get_total_flops


OBSERVERS = {"dispatch": dispatch_counter, "function": function_counter, "flops": flop_counter}


def step(model, optimizer, ids):
    torch.nn.functional.cross_entropy(model(ids), ids[:, 0]).backward()
    optimizer.step()


def observed_step(run, around, count):
    model, ids = run.place(Classifier()), run.ids(3, 4, 5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with around:
        step(model, optimizer, ids)
    assert count()
    return model, count()


@correct_program(since=(2, 4), cases=OBSERVERS)
def test_a_mode_inside_the_guard_sees_only_the_program(run, make):
    return observed_step(run, *make())


@since(2, 4)
@pytest.mark.parametrize("name", OBSERVERS)
def test_a_mode_around_the_guard(name, device):
    """Its counts are not compared: it also sees the harness at work."""

    def inside_an_observer(mode):
        @contextlib.contextmanager
        def nested():
            with OBSERVERS[name]()[0], mode() as report:
                yield report

        return nested

    modes = {label: inside_an_observer(mode) for label, mode in MODES.items()}
    plain = inside_an_observer(contextlib.nullcontext)
    differences = differences_by_mode(lambda run: train(run, run.place(Classifier())), device, modes, plain_mode=plain)
    if differences:
        pytest.fail(in_words(differences), pytrace=False)


@correct_program(since=(2, 4), devices=CPU)
def test_a_dispatch_mode_sees_only_the_loaders_ops(run):
    mode, count = dispatch_counter()
    loader = torch.utils.data.DataLoader(run.randn(4, 3), 2)
    with mode:
        return list(loader), count()


@correct_program(since=(2, 4))
def test_a_default_device(run):
    with torch.device(run.device):
        model, ids = Classifier(), torch.randint(3, (4, 5))
        step(model, torch.optim.Adam(model.parameters()), ids)
    return model


@correct_program(since=(2, 4))
def test_meta_as_the_default_device(run):
    model, ids = run.place(Classifier()), run.ids(3, 4, 5)
    with torch.device("meta"):
        step(model, torch.optim.SGD(model.parameters(), lr=0.1), ids)
    return model


@correct_program()
def test_float64_as_the_default_dtype(run):
    torch.set_default_dtype(torch.float64)
    try:
        return train(run, run.place(Classifier()))
    finally:
        torch.set_default_dtype(torch.float32)


@correct_program(since=(2, 4))
def test_deterministic_algorithms(run):
    """They also fill `torch.empty` with NaN."""
    table, ids = run.leaf(10, 4), run.ids(10, 6)
    torch.use_deterministic_algorithms(True)
    try:
        table.index_add(0, ids, table[ids]).sum().backward()
        torch.optim.SGD([table], lr=0.1).step()
    finally:
        torch.use_deterministic_algorithms(False)
    return table


@correct_program(devices=CPU)
def test_the_profiler(run):
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        result = train(run, Classifier())
    assert any("embedding" in event.name for event in profile.function_events)
    return result
