"""Running a program once, and noting all that can be seen of it."""

import contextlib
import dataclasses
import gc
import logging
import random
import re
import sys
import time
import warnings

import numpy
import torch

import torchguard

from . import snapshots


@dataclasses.dataclass
class Outcome:
    recorded: dict = dataclasses.field(default_factory=dict)  # by path
    alive: dict = dataclasses.field(default_factory=dict)  # by moment, the names of the tensors not yet freed
    random_state: dict = dataclasses.field(default_factory=dict)
    warnings: set = dataclasses.field(default_factory=set)
    said: list = dataclasses.field(default_factory=list)  # what the guard logged, or counted as unchecked


class Run:
    """A program's argument. The lifetime of each tensor that it makes, places or records is followed."""

    def __init__(self, device, outcome, with_values, is_patient):
        self.device = device
        self._outcome, self._with_values, self._is_patient = outcome, with_values, is_patient
        self._storages = []

    def place(self, value):
        """Move a tensor or a module to the device."""
        return self.follow(value.to(self.device))

    def randn(self, *shape, dtype=torch.float32):
        return self.place(torch.randn(shape).to(dtype))

    def leaf(self, *shape, dtype=torch.float32):
        return self.randn(*shape, dtype=dtype).requires_grad_()

    def ids(self, count, *shape):
        return self.place(torch.randint(count, shape))

    def follow(self, value):
        with torchguard.paused():
            for path, leaf in snapshots.leaves(value, f"input {len(self._storages)}"):
                self._follow(path, leaf)
        return value

    def record(self, value, name=None):
        """The value, as it is now, must be the same in every mode."""
        name = name or f"record {len(self._outcome.alive)}"
        self.note_what_is_alive(f"at {name}")
        with torchguard.paused():
            for path, leaf in snapshots.leaves(value, name):
                is_tensor = isinstance(leaf, torch.Tensor)
                self._outcome.recorded[path] = snapshots.snapshot(leaf, self._with_values) if is_tensor else leaf
                self._follow(path, leaf)
        return value

    def note_what_is_alive(self, moment):
        if self._is_patient:
            time.sleep(0.05)  # torch's own threads let go of a tensor only after they have reported their work done
            if _has_compiled():
                gc.collect()  # Dynamo leaves cycles, and when it collects them depends on how many frames it saw
        self._outcome.alive[moment] = {path for path, storage in self._storages if not storage.expired()}

    def _follow(self, path, leaf):
        if isinstance(leaf, torch.Tensor):
            self._storages += [(path, storage) for storage in snapshots.storage_references(leaf)]


def outcome_of(program, device, mode, with_values=True, is_patient=False):
    outcome = Outcome()
    run = Run(device, outcome, with_values, is_patient)
    _forget_compiled_code()
    _seed(device)
    with _collector_off(), _logging_into(outcome.said), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with mode() as report:
                run.record(program(run), "result")
                run.note_what_is_alive("after the program")
        finally:
            _forget_compiled_code()
    outcome.random_state = _random_state(device)
    outcome.warnings = {_without_addresses(f"{warning.category.__name__}: {warning.message}") for warning in caught}
    outcome.said += [f"unchecked: {reason}" for reason in getattr(report, "unchecked", ())]
    return outcome


def _without_addresses(text):
    return re.sub("0x[0-9a-f]+", "0x", text)


def _has_compiled():
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and any(utilities.counters.values())


def _forget_compiled_code():
    """Each mode has to compile for itself, and the guard would rightly report the graphs of the plain run."""
    if _has_compiled():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()


def _seed(device):
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)
    if device == "cuda":
        torch.cuda.manual_seed_all(0)


def _random_state(device):
    _, keys, *position = numpy.random.get_state()
    return {
        "Python": random.getstate(),
        "numpy": (keys.tobytes(), position),
        "torch": snapshots.bits(torch.get_rng_state()),
        "CUDA": snapshots.bits(torch.cuda.get_rng_state()) if device == "cuda" else None,
    }


@contextlib.contextmanager
def _collector_off():
    """A tensor that is left in a cycle lives longer, however soon the collector would come."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _logging_into(lines):
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(f"logged: {handler.format(record)}")
    logging.getLogger("torchguard").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("torchguard").removeHandler(handler)
