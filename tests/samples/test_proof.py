"""A sample is named only on proof: by its row in torch's own order, or by loading it again."""

import os
import random
import threading
import time
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torch.utils.data.dataloader import default_collate

import torchguard
from torchguard.samples import reloading

from ..support import ended_by, output_of, said_in, settle, since
from .test_samples import caught_error, classify, failure

pytestmark = pytest.mark.filterwarnings("ignore")

LABELS = [7 if at == 13 else at % 3 for at in range(40)]


def as_tensor(rows):
    return torch.tensor(rows)


def look_up(ids):
    F.embedding(ids, torch.zeros(10, 1, device=ids.device))


class Rows(Dataset):
    def __init__(self, row, count=40):
        self.row, self.count = row, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.row(index)


class ReadInOrder(Rows):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


def refilled(rows):
    good = [row for row in rows if row is not None]
    return torch.tensor(good + good[: len(rows) - len(good)])


def sequences(lengths):
    return [
        torch.tensor([70 if (at, step) == (13, 1) else 1 for step in range(n)]).long() for at, n in enumerate(lengths)
    ]


GUILTY = {
    "sorts": (lambda: DataLoader(LABELS, 8, True, collate_fn=lambda rows: as_tensor(sorted(rows))), classify),
    "reverses": (lambda: DataLoader(LABELS, 8, collate_fn=lambda rows: as_tensor(rows[::-1])), classify),
    "drops": (lambda: DataLoader([None, *LABELS[1:]], 16, collate_fn=lambda rows: refilled(rows)[:15]), classify),
    "refills": (lambda: DataLoader([*LABELS[:9], None, *LABELS[10:]], 8, collate_fn=refilled), classify),
    "__getitems__ sorts": (lambda: DataLoader(ReadInOrder(LABELS.__getitem__), 8, True), classify),
    "time first and square": (lambda: DataLoader(sequences([8] * 16), 8, collate_fn=pad_sequence), look_up),
    "ragged": (lambda: DataLoader(sequences([0, 2] * 8), 4, collate_fn=torch.cat), look_up),
    "in a worker": (lambda: DataLoader(LABELS, 8, True, collate_fn=as_tensor, num_workers=2), classify),
    "whole batches": (lambda: DataLoader(torch.tensor(LABELS), None, sampler=[[3, 13, 4, 5]]), classify),
    "transposed": (lambda: DataLoader(sequences([8] * 16), 8), lambda ids: look_up(ids.t().contiguous())),
    "one column": (lambda: DataLoader(sequences([3] * 16), 8), lambda ids: look_up(ids[:, 1].clone())),
}


@pytest.mark.parametrize("name", GUILTY)
def test_the_guilty_sample_is_named(name):
    make, step = GUILTY[name]
    assert failure(make(), step).samples == (13,)


@since(2, 4)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_refusal_inside_the_collate_function(workers):
    loader = DataLoader(LABELS, 8, collate_fn=lambda rows: F.one_hot(as_tensor(rows), 3), num_workers=workers)
    error = failure(loader, len)
    assert error.samples == (13,) and "dataset[13], in the batch that was being collated" in said_in(error)


@since(2, 4)
def test_a_collate_function_that_is_refused_for_its_own_fault():
    error = failure(DataLoader([0, 1, 2], 3, collate_fn=lambda rows: F.one_hot(as_tensor(rows) + 1, 3)), len)
    assert error.samples == () and "so the collate function" in said_in(error)


def with_ids():
    return [{"label": at % 3, "id": at, "objects": 1 + at * 7 // 3 % 3} for at in range(40)]


def pad(rows):
    return pad_sequence(rows, batch_first=True, padding_value=10)


def append_an_end(rows):
    return pad([F.pad(row, (0, 1), value=10) for row in rows])


def counted_from_one(rows):
    return as_tensor([row["label"] + 1 for row in rows])


BY_THE_COLLATOR, BY_THE_STEP, UNPROVEN = "so the collate function", "made or rearranged after", "no proof"
INNOCENT = {
    "padding": (lambda: DataLoader(sequences([1, 2, 3]), 3, collate_fn=pad), look_up, BY_THE_COLLATOR),
    "an end token": (lambda: DataLoader(sequences([2, 2]), 2, collate_fn=append_an_end), look_up, BY_THE_COLLATOR),
    "an id that equals the value": (
        lambda: DataLoader([{"label": 2, "id": 3}] * 4, 4, collate_fn=counted_from_one),
        classify,
        BY_THE_COLLATOR,
    ),
    "the step adds 1": (lambda: DataLoader(with_ids(), 8), lambda batch: classify(batch["label"] + 1), BY_THE_STEP),
    "one row that agrees by chance": (
        lambda: DataLoader([{"label": 2, "objects": 3}], 1),
        lambda batch: classify(batch["label"] + 1),
        UNPROVEN,
    ),
    "positions beside row numbers": (lambda: DataLoader(with_ids(), 11), lambda _: look_up(torch.arange(11)), UNPROVEN),
}


@pytest.mark.parametrize("name", INNOCENT)
def test_nobody_is_named_and_the_message_gives_the_batch_and_the_reason(name):
    make, step, reason = INNOCENT[name]
    error = failure(make(), step)
    assert (
        error.samples == () and reason in said_in(error) and "batch 1 of this pass, with the sample" in said_in(error)
    )


def fetching_ahead(loader):
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def test_the_batch_in_use_is_given_and_not_the_last_one_fetched():
    def step(batch):
        classify(batch["label"] + 5 * (batch["id"] == 9))

    error = failure(fetching_ahead(DataLoader(with_ids(), 4)), step)
    assert "batch   batch 3 of this pass, with the samples 8, 9, 10, 11. " in said_in(error)


@pytest.mark.parametrize("is_copied", [False, True])
def test_equal_batches_are_told_apart_in_each_epoch(is_copied):
    loader, named = DataLoader([{"labels": 7 * (at in (2, 3))} for at in range(6)]), []
    torchguard.enable()
    for _ in range(2):
        for batch in fetching_ahead({"labels": each["labels"].clone()} if is_copied else each for each in loader):
            try:
                classify(batch["labels"])
            except torchguard.InvalidInputError as error:
                named += error.samples
    assert named == [2, 3, 2, 3]


def test_threads_that_share_an_iterator():
    torchguard.enable()
    batches, named = iter(DataLoader(Rows(lambda at: time.sleep(0.002) or LABELS[at]), 4)), []

    def work():
        try:
            for labels in batches:
                classify(labels)
        except torchguard.InvalidInputError as error:
            named.extend(error.samples)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
        time.sleep(0.003)
    for thread in threads:
        thread.join()
    assert named == [13]


def sparse_mask(at, is_random=False):
    mask = torch.zeros(256, 256, dtype=torch.long)
    top = random.randrange(200) if is_random else 9 * at
    mask[top : top + 5, 40:45] = 255 if at == 5 else 1
    return mask


def segment(masks):
    F.cross_entropy(torch.zeros(len(masks), 2, 256, 256, device=masks.device), masks)


@pytest.mark.parametrize("is_random", [False, True])
def test_a_large_sparse_mask_whose_host_copy_is_gone_in_any_epoch(is_random, device):
    loader = DataLoader(Rows(lambda at: sparse_mask(at, is_random), 12), 4, True)
    for _ in range(3):
        moved = (masks.to(device, copy=True) for masks in loader)
        assert failure(fetching_ahead(moved), segment).samples == (5,)


@since(2, 4)
@pytest.mark.cuda
@pytest.mark.loses_context
def test_a_large_mask_of_which_only_the_extremes_were_recorded(gpu_values):
    torchguard.enable(wait=False)
    loader = DataLoader(Rows(sparse_mask, 24), 4)
    batches = [masks.cuda() for masks in loader]
    with pytest.raises(torchguard.KernelError) as caught, torchguard.guard(wait=False):
        for masks in batches:
            segment(masks)
        settle()
    assert "dataset[5][45, 40]" in said_in(ended_by(caught.value))


@pytest.mark.parametrize("lengths, named", [([3, 12, 10, 11], (1, 3)), ([12], (0,)), ([12, 12], ())])
def test_a_sequence_that_is_too_long(lengths, named):
    loader = DataLoader(sequences(lengths), 4, collate_fn=pad)
    error = failure(loader, lambda ids: look_up(torch.arange(ids.size(1))[None]))
    assert error.samples == named and "truncate" in said_in(error)
    assert "(length 12)" in said_in(error) if named else "equally long" in said_in(error)


class Augmented(Rows):
    def __init__(self):
        super().__init__(LABELS.__getitem__)
        self.generators = numpy.random.default_rng(0), torch.Generator().manual_seed(0), random.Random(0)

    def draw(self):
        numpys, torchs, pythons = self.generators
        own = numpys.random(), torch.rand((), generator=torchs).item(), pythons.random()
        return *own, numpy.random.rand(), torch.rand(()).item(), random.random()

    def __getitem__(self, index):
        self.draw()
        return super().__getitem__(index)


def test_loading_again_leaves_the_loader_and_every_random_state_as_they_were():
    def run():
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        dataset, seen, named = Augmented(), [], []
        for labels in DataLoader(dataset, 8, True, collate_fn=as_tensor):
            seen.append(labels.tolist())
            try:
                classify(labels)
            except IndexError as error:
                named += getattr(ended_by(error), "samples", ())
        return seen, dataset.draw(), named

    plain = run()
    torchguard.enable()
    assert run() == (*plain[:2], [13])


def test_a_collate_function_that_changes_its_samples_gets_copies():
    def collate(rows):
        for row in rows:
            row["times"] += 1
        return as_tensor([row["label"] for row in rows])

    data = [{"label": label, "times": 0} for label in LABELS]
    assert failure(DataLoader(data, 40, collate_fn=collate), classify).samples == (13,)
    assert {row["times"] for row in data} == {1}


def test_with_workers_it_loads_in_a_worker_and_does_not_set_it_up(tmp_path):
    def set_up(_):
        (tmp_path / str(os.getpid())).touch()

    main = os.getpid()
    dataset = Rows(lambda at: pytest.fail("loaded in the main process") if os.getpid() == main else LABELS[at])
    loader = DataLoader(dataset, 8, collate_fn=as_tensor, num_workers=1, worker_init_fn=set_up)
    assert failure(loader, classify).samples == (13,) and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_hangs_the_second_time_is_given_up(workers, monkeypatch, tmp_path):
    def row(at):
        while (tmp_path / "hang").exists():
            time.sleep(0.01)
        return LABELS[at]

    def step(labels):
        (tmp_path / "hang").touch()
        classify(labels)

    monkeypatch.setattr(reloading, "SECONDS", 0.1)
    error = failure(DataLoader(Rows(row), 40, collate_fn=as_tensor, num_workers=workers), step)
    (tmp_path / "hang").unlink()
    assert error.samples == () and UNPROVEN in said_in(error)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_caught_error_gives_the_indices_and_points_to_scan(workers):
    error = caught_error(DataLoader(LABELS, 4, collate_fn=as_tensor, num_workers=workers), classify)
    assert error.samples == () and "batch 4 of this pass, with the samples 12, 13, 14, 15. " in str(error)
    assert "torchguard.scan(loader, step) tries each" in str(error)
    assert "sample  dataset[13], in batch 4 of this pass" in said_in(ended_by(error))


def test_an_error_that_the_program_has_gone_on_from_keeps_no_dataset_and_loads_nothing():
    def run(goes_on):
        asked = []
        dataset = Rows(lambda at: asked.append(at) or LABELS[at])
        alive, error = weakref.ref(dataset), None
        for labels in DataLoader(dataset, 8, collate_fn=as_tensor):
            try:
                classify(labels)
            except IndexError as raised:
                error = raised.with_traceback(None)
                if not goes_on:
                    break
        del dataset
        return alive() is not None, ended_by(error).samples, asked.count(13) > 1

    torchguard.enable()
    assert run(goes_on=True) == (False, (), False)
    assert run(goes_on=False) == (True, (13,), True)


@pytest.mark.slow
@since(2, 4)
def test_the_search_takes_memory_in_proportion_to_the_tensor():
    code = """
        import resource, torch, torchguard
        torchguard.enable()
        for ids in torch.utils.data.DataLoader(torch.randint(50000, (64, 2048)), 64):
            before = resource.getrusage(0).ru_maxrss
            try:
                torch.nn.functional.embedding(ids.t(), torch.ones(30000, 1))
            except IndexError as error:
                print(len(error.samples), resource.getrusage(0).ru_maxrss - before < 150 << 10)
    """
    assert output_of(code) == "64 True"


class Stream(IterableDataset):
    def __iter__(self):
        return ({"label": label, "path": f"{at}.png"} for at, label in enumerate(LABELS))


def test_an_iterable_dataset_gives_the_row():
    error = failure(DataLoader(Stream(), 8))
    assert error.samples == ()
    assert 'batch   row 5 (path "13.png") of batch 2 of this pass, at batch["label"][5]\n  dataset Stream\n' in said_in(
        error
    )


@pytest.mark.parametrize("collate", [default_collate, lambda rows: default_collate(rows[::-1])], ids=["torchs", "own"])
@pytest.mark.parametrize("key, shown", [("id", "id 113"), ("file_name", 'file_name "113"'), ("path", 'path "113"')])
def test_the_dataset_the_samples_own_name_and_the_position(key, shown, collate):
    names = [at + 100 if key == "id" else str(at + 100) for at in range(40)]
    data = [{"label": torch.tensor([0, label]), key: name} for label, name in zip(LABELS, names)]
    loader = DataLoader(Subset(data, range(10, 40)), 8, collate_fn=collate)
    said = said_in(failure(loader, lambda batch: classify(batch["label"].flatten())))
    assert f'sample  dataset[13]["label"][1] ({shown}), in batch 1' in said
    assert "dataset list of 40 samples. The indices are its own, and not those of the loader's Subset of 30" in said


@since(2, 4)
def test_a_position_table_that_is_read_by_gather():
    def step(ids):
        positions = torch.arange(2, ids.size(1) + 2).expand_as(ids)
        torch.zeros(len(ids), 10).gather(1, positions)

    error = failure(DataLoader(sequences([8, 9]), 2, collate_fn=pad), step)
    assert error.samples == (1,) and "truncate" in said_in(error)


def test_a_module_for_positions_names_no_row_of_features():
    table = nn.Embedding(8, 2)
    assert failure(DataLoader(torch.zeros(4, 9), 1), lambda _: table(torch.arange(9))).samples == ()


def test_padding_that_the_collate_function_has_written_into_the_samples():
    def pad_in_place(rows):
        for row in rows:
            row += [10] * (4 - len(row))
        return as_tensor(rows)

    error = failure(DataLoader([[1], [1] * 4, [1] * 3], 3, collate_fn=pad_in_place), look_up)
    assert error.samples == () and "where padding" in said_in(error)


def test_a_dataset_that_gives_other_data_the_second_time():
    stored, loads = [torch.tensor([int(at != 20), 2, 3]) for at in range(40)], iter(range(1, 999))
    for row in (lambda at: stored[at].sub_(1), lambda _: torch.tensor([7 * (next(loads) % 20 == 0)])):
        assert failure(DataLoader(Rows(row), 8, collate_fn=torch.cat), classify).samples == ()
