"""Programs that fail, catch the error and go on. All that follows must be as after plain torch's own error.

They run on the CPU, since a GPU is of no more use after torch's own error.
"""

import gc
import io
import os
import random
import tempfile
import threading
import traceback
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchguard
from torchguard.runtime.internals.loaders import stop_workers
from torchguard.state import policy

from ..support import RELEASE, ended_by
from .rows import CPU, correct_program

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 2), nn.Linear(2, 5)

    def forward(self, ids):
        return self.head(self.table(ids))


def not_finite(model, ids):
    """Plain torch has no such error, so there the program makes the test itself."""
    loss = (model(ids % 5).sum(1) * (4.5 - ids).sqrt()).sum()
    if getattr(policy.current(), "finite", None) is None and not loss.isfinite():
        raise RuntimeError("the loss is NaN")
    loss.backward()


def within_a_block(model, ids):
    with torchguard.paused() if policy.current() is None else torchguard.guard():
        model(ids)


def shown(step):
    def showing(model, ids):
        try:
            step(model, ids)
        except (IndexError, RuntimeError):
            traceback.format_exc()
            raise

    return showing


def mismatch(model, ids):
    model.head(model.table(ids % 5).repeat(1, 1 + int(ids.max() >= 5)))


# Each fails if an id is 5 or more.
REFUSALS = {
    "id": lambda model, ids: model(ids),
    "label": lambda model, ids: F.cross_entropy(model(ids % 5), ids),
    "index": lambda model, ids: model.head.bias[ids],
    "within a block": within_a_block,
}
if RELEASE >= (2, 4):
    REFUSALS["NaN"] = lambda model, ids: F.binary_cross_entropy(
        (model(ids % 5)[:, 0] * (4.5 - ids).sqrt()).sigmoid(), torch.ones(len(ids))
    )
    REFUSALS["not finite"] = not_finite
SHOWN = {"a refusal that is shown": shown(REFUSALS["label"]), "a mismatch that is shown": shown(mismatch)}

program_that_goes_on = correct_program(devices=CPU, cases={**REFUSALS, **SHOWN})


def fails(step, model, ids):
    try:
        step(model, ids)
    except (IndexError, RuntimeError):
        return True
    return False


def failures(run, step, loader):
    model, batches = run.place(Net()), iter(loader)
    outcomes = [(run.record(batch), fails(step, model, batch["ids"])) for batch in batches]
    stop_workers(batches)
    assert sum(has_failed for _, has_failed in outcomes) == 1
    return outcomes, model


def collate(samples):
    rows, ids = zip(*samples)
    return {"rows": list(rows), "ids": torch.tensor(ids)}


class Lines(Dataset):
    """Whatever the index, it gives the next line."""

    def __init__(self, log=None):
        self.file, self.log, self.asked = io.StringIO("".join(f"{row}\n" for row in range(99))), log, []

    def __len__(self):
        self.asked.append("len")
        return 24

    def __getitem__(self, index):
        row = int(self.file.readline())
        self.asked.append((index, random.random(), torch.rand(()).item()))
        if self.log:
            with open(self.log, "a") as log:
                print(index, file=log)
        return row, 70 if row == 13 else row % 5


@program_that_goes_on
def test_a_dataset_with_state(run, step):
    dataset = Lines()
    return failures(run, step, DataLoader(dataset, 8, True, collate_fn=collate)), dataset.asked


@program_that_goes_on
def test_a_worker_that_writes_a_file(run, step):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        options = {"num_workers": 1, "worker_init_fn": lambda _: log.write_text("set up\n")}
        outcomes = failures(run, step, DataLoader(Lines(log), 8, collate_fn=collate, **options))
        return outcomes, log.read_text(), os.listdir(folder)


@program_that_goes_on
def test_a_second_thread_that_has_failed_too(run, step):
    outcomes, before = [], threading.active_count()
    thread = threading.Thread(target=lambda: outcomes.append(fails(step, Net(), torch.tensor([1, 70]))))
    thread.start()
    thread.join()
    outcomes.append(failures(run, step, DataLoader(Lines(), 8, collate_fn=collate)))
    return outcomes, threading.active_count() <= before


@program_that_goes_on
def test_a_frozen_heap(run, step):
    model = run.place(Net())
    gc.freeze()
    try:
        return fails(step, model, torch.tensor([1, 70])), gc.get_freeze_count() > 0, model
    finally:
        gc.unfreeze()


@program_that_goes_on
def test_variables_that_are_deleted_afterwards(run, step):
    class Trainer:
        def fit(self):
            teacher, model, ids = run.place(Net()), run.place(Net()), run.follow(torch.tensor([1, 70]))
            run.record(fails(step, model, ids))
            del teacher, model, ids
            run.record("deleted")

    list(DataLoader(range(4), 2))
    Trainer().fit()


@program_that_goes_on
def test_settings_that_were_taken_from_locals(run, step):
    def main(rate=0.1):
        settings = locals()
        model, keys = Net(), sorted(settings)
        return fails(step, model, torch.tensor([1, 70])), keys, sorted(settings)

    list(DataLoader(range(4), 2))
    return main()


@program_that_goes_on
def test_no_method_of_the_programs_runs(run, step):
    calls = []

    class Watchful(Net):
        def __getattr__(self, name):
            calls.append(name)
            return super().__getattr__(name)

        def named_modules(self, *args, **kwargs):
            calls.append("named_modules")
            return super().named_modules(*args, **kwargs)

    class Lazy(dict):
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

    model, settings = nn.Sequential(Watchful())[0], Lazy(rate=0.1)
    return (
        [fails(step, model, batch["ids"]) for batch in DataLoader(Lines(), 8, collate_fn=collate)],
        calls,
        len(settings),
    )


@pytest.mark.parametrize("name", REFUSALS)
def test_no_thread_is_started_and_no_heap_is_walked_until_the_program_ends(name, monkeypatch):
    done, errors = [], []
    for owner, function in ((threading.Thread, "start"), (gc, "get_objects"), (gc, "collect")):
        original = getattr(owner, function)
        monkeypatch.setattr(owner, function, lambda *args, f=original, name=function: done.append(name) or f(*args))
    torchguard.enable(**({"finite": "op"} if name == "not finite" else {}))
    model = Net()
    for batch in DataLoader(Lines(), 24, collate_fn=collate):
        try:
            REFUSALS[name](model, batch["ids"])
        except (IndexError, RuntimeError) as error:
            errors.append(error)
            break
    assert errors and not done
    if name in ("id", "label"):
        ended_by(errors[0])
        assert done == ["start"]
