"""`torchguard.scan`."""

import gc
import io
import itertools
import pickle
import random
import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torch.utils.data.dataloader import default_collate

import torchguard
from torchguard import scan

from ..samples.test_proof import Augmented, ReadInOrder, Rows
from ..support import RELEASE, since

pytestmark = pytest.mark.filterwarnings("ignore")

STRAYS = (3, 77, 120, 121, 299)


def rows(count=300, strays=STRAYS, stray=9):
    return [{"x": torch.randn(4), "label": stray if at in strays else at % 3} for at in range(count)]


def loss_of(batch):
    return F.cross_entropy(batch["x"][:, :3], batch["label"])


class Counted:
    def __init__(self, step=loss_of):
        self.step, self.calls = step, 0

    def __call__(self, batch):
        self.calls += 1
        return self.step(batch)


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        for row in self.data:
            yield row if row else row["key"]


LOADERS = {
    "in order": lambda data: DataLoader(data, 16),
    "shuffled": lambda data: DataLoader(data, 16, True),
    "drop_last": lambda data: DataLoader(data, 16, drop_last=True),
    "workers": lambda data: DataLoader(data, 16, True, num_workers=2),
    "one sample": lambda data: DataLoader(data),
    "a subset": lambda data: DataLoader(Subset(data, range(299, 0, -1)), 16),
    "a batch sampler": lambda data: DataLoader(data, batch_sampler=torch.arange(300).split(7)),
    "whole batches": lambda data: DataLoader(
        Rows(lambda indices: default_collate([data[at] for at in indices]), 300),
        None,
        sampler=[list(range(at, at + 10)) for at in range(0, 300, 10)],
    ),
    "an iterable": lambda data: DataLoader(Stream(data), 16, drop_last=True),
    "an iterable in a worker": lambda data: DataLoader(Stream(data), 16, num_workers=1),
}


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("name", LOADERS)
def test_it_finds_every_stray(name, quick):
    found = scan(LOADERS[name](rows()), loss_of, quick=quick)
    assert found.samples == STRAYS == tuple(found.errors)
    assert [(error.value, error.samples) for error in found.errors.values()] == [(9, (at,)) for at in STRAYS]


def test_on_each_device(device):
    found = scan(DataLoader(rows(), 16), lambda batch: loss_of({key: batch[key].to(device) for key in batch}))
    assert found.samples == STRAYS


def test_what_it_prints():
    data = [{**row, "id": f"r{at}"} for at, row in enumerate(rows(strays=(3, 77)))]
    data[77]["label"] = 5
    summary, group = str(scan(DataLoader(data, 16), loss_of)).split("\n\n")
    assert summary.splitlines() == [
        "torchguard.scan: 2 of 300 samples are bad.",
        "  dataset list of 300 samples",
        "  19 of 19 batches went through the model.",
    ]
    headline, samples, values, called, cause = group.splitlines()
    assert headline == "2 samples: cross_entropy: target[0] is 9, but the logits have 3 classes (valid: 0 to 2)."
    assert samples == '  samples dataset[3] (id "r3") and dataset[77] (id "r77")'
    assert values == "  values  5 and 9" and "return F.cross_entropy(batch" in called
    assert cause.startswith("  If 5 or 9 is a mistake, correct it in the data. If it is a rare class, ")


def test_a_clean_dataset():
    step = Counted()
    found = scan(DataLoader(rows(strays=()), 16), step)
    assert (found.samples, found.errors, step.calls) == ((), {}, 19) and "none of 300 samples is bad" in str(found)


@pytest.mark.parametrize("workers", [0, 1])
def test_faults_of_each_kind_are_grouped(workers):
    data = rows()
    data[10]["x"][0] = float("nan")
    data[40]["x"] = torch.zeros(5)
    data[41] = None
    dataset = Rows(lambda at: {}[f"file{at}"] if at in (200, 201) else data[at], 300)
    found = scan(DataLoader(dataset, 16, num_workers=workers), loss_of)
    assert found.samples == tuple(sorted((*STRAYS, 10, 40, 41, 200, 201)))
    assert isinstance(found.errors[10], torchguard.NonFiniteError) and isinstance(found.errors[200], KeyError)
    titles = [group.partition(":")[0] for group in str(found).split("\n\n")[1:]]
    assert titles == ["5 samples", "2 samples cannot be loaded", "1 sample", *["1 sample cannot be collated"] * 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterable_that_ends_at_an_error_loses_no_sample_before_it(workers):
    data = rows()
    data[124] = {}
    found = scan(DataLoader(Stream(data), 16, num_workers=workers), loss_of)
    assert found.samples == (3, 77, 120, 121, 124) and "scan it again" in str(found)


@since(2, 4)
def test_a_target_that_the_step_derives():
    prices = [{"price": 250.0 if at == 40 else float(at), "stars": 1 + at % 5} for at in range(64)]
    found = scan(DataLoader(prices, 64), lambda batch: F.one_hot((batch["price"] / 50).long(), 5))
    assert found.samples == (40,)


def test_a_pad_token_is_nobodys_fault_and_hides_no_bad_sample():
    data = [torch.ones(1 + at % 4).long() for at in range(64)]
    data[20][0] = 99
    loader = DataLoader(data, 8, collate_fn=lambda ids: pad_sequence(ids, padding_value=10))
    found = scan(loader, lambda ids: F.embedding(ids, torch.ones(10, 2)).sum())
    assert found.samples == (20,)
    assert "8 batches, and no single sample: embedding" in str(found) and "pad token" in str(found)


def test_a_sample_that_is_fine_in_a_batch_is_not_blamed_for_failing_alone():
    data = rows()
    data[4]["label"] = -100  # alone, its mean is NaN
    data[5] = None
    loader = DataLoader(data, 16, collate_fn=lambda samples: default_collate([row for row in samples if row]))
    assert scan(loader, loss_of).samples == STRAYS


STRICT_STEPS = {
    "BatchNorm": lambda batch: loss_of({**batch, "x": nn.BatchNorm1d(4)(batch["x"])}),
    "a fixed batch size": lambda batch: loss_of({**batch, "x": batch["x"].view(16, 4)}),
    "a spread": lambda batch: loss_of({**batch, "x": batch["x"] / (batch["x"] - batch["x"][0]).abs().sum(0)}),
}


@pytest.mark.parametrize("name", STRICT_STEPS)
def test_a_step_that_takes_no_small_batch(name):
    found = scan(DataLoader(rows(305, (0, 77, 303)), 16, drop_last=True), STRICT_STEPS[name])
    assert found.samples == (0, 77, 303)
    assert ("no single" in str(found)) == (name == "a spread")  # of the last sample, which is alone


def test_under_a_distributed_sampler_it_is_this_ranks_share():
    data = rows()
    loader = DataLoader(data, 16, sampler=DistributedSampler(data, 2, 1, shuffle=False), drop_last=True)
    assert scan(loader, loss_of).samples == (3, 77, 121, 299)


def test_a_fault_of_the_step_that_does_not_come_again():
    calls = itertools.count()
    found = scan(DataLoader(rows(strays=()), 8), lambda batch: loss_of(batch) / (next(calls) != 2))
    assert found.samples == () and "1 batch, only once" in str(found) and "[16, 17, " in str(found)


@pytest.mark.parametrize(
    "label, cause",
    [
        (lambda at: 3 if at % 5 == 0 else at % 3, "If 3 is a class, give the last layer 4 outputs"),
        (lambda at: 3 if at % 500 == 0 else at % 3, "If 3 is a mistake"),
        (lambda at: 1 + at % 3, "subtract 1 from all"),
        (lambda at: -1 if at % 5 == 0 else at % 3, "pass ignore_index=-1"),
        (lambda at: 99 if at % 5 == 0 else at % 3, "If 99 is a class, renumber"),
    ],
)
def test_the_whole_count_settles_the_hint(label, cause):
    data = [{"x": torch.ones(4), "label": label(at)} for at in range(1000)]
    assert cause in str(scan(DataLoader(data, 50), loss_of, limit=20))


def test_the_limit():
    found = scan(DataLoader(rows(), 16), loss_of, limit=3)
    assert found.samples == STRAYS[:3] and "It stopped at its limit of 3 bad samples" in str(found)


def test_an_error_that_every_batch_raises_is_raised_at_once():
    step = Counted(lambda batch: batch["labels"])
    with pytest.raises(KeyError) as caught:
        scan(DataLoader(rows(5000), 16), step)
    assert step.calls < 15 and "nothing that it tried passed" in caught.value.__notes__[0]


def test_so_is_one_that_only_whole_batches_raise():
    step = Counted(lambda batch: batch["label"].item())
    with pytest.raises((ValueError, RuntimeError)) as caught:
        scan(DataLoader(rows(5000), 4), step)
    assert step.calls < 60 and "its samples pass alone" in caught.value.__notes__[0]


def test_a_dataset_that_begins_with_many_bad_samples_is_no_bug_of_the_step():
    assert scan(DataLoader(rows(strays=range(100)), 16), loss_of).samples == tuple(range(100))


def test_a_dataset_that_raises_stop_iteration_does_not_end_it_in_silence():
    dataset = Rows(lambda at: next(iter([0] * (at != 20))))
    assert scan(DataLoader(dataset, 8), len).samples == (20,)
    with pytest.raises(RuntimeError, match="StopIteration"):
        scan(DataLoader(dataset, None), int)


LOSSES = {
    "a number": lambda losses: float(losses.mean()),
    "one for each sample": lambda losses: losses,
    "a dict": lambda losses: {"loss": losses.mean(), "target": torch.tensor(float("nan"))},
    "a dict of many": lambda losses: {"accuracy": 0.5, "losses": {"boxes": losses}},
    "beside masked logits": lambda losses: (losses.mean(), torch.full((2,), -float("inf"))),
    "many in a tuple": lambda losses: (losses, torch.tensor(0.5)),
    "neither first nor named": lambda losses: {"logits": torch.ones(2), "mse": losses, "aux_loss": 0.5},
    "an array": lambda losses: losses.numpy(),
    "one of numpy's numbers": lambda losses: losses.numpy().mean(),
    "an attribute": lambda losses: types.SimpleNamespace(loss=losses),
}


@pytest.mark.parametrize("form", LOSSES)
def test_the_loss_may_come_in_other_forms(form):
    data = rows(strays=())
    data[7]["x"][0] = float("nan")
    found = scan(DataLoader(data, 16), lambda batch: LOSSES[form](batch["x"].sum(1)))
    assert found.samples == (7,) and "no loss" not in str(found)


def test_it_says_what_a_clean_result_has_not_examined():
    loader = DataLoader(rows(strays=()), 16)
    assert "Not examined: the backward pass, and other outcomes of anything random" in str(scan(loader, loss_of))
    assert "The step returned no loss" in str(scan(loader, lambda batch: {"loss": None, "count": 16}))


class Lottery(Sampler):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return iter(random.choices(self.indices, k=len(self.indices)))


class Endless(Lottery):
    def __iter__(self):
        return itertools.cycle(self.indices)


EVERY, EVEN = range(300), range(0, 300, 2)
SAMPLERS = {
    "weighted": (lambda: WeightedRandomSampler([1.0] * 300, 20), EVERY),
    "weights of 0": (lambda: WeightedRandomSampler([1.0, 0.0] * 150, 2000), EVEN),
    "with replacement": (lambda: RandomSampler(EVERY, replacement=True), EVERY),
    "a random subset": (lambda: SubsetRandomSampler(EVEN), EVEN),
    "shuffled between ranks": (lambda: DistributedSampler(EVERY, 2, 1), EVERY),
    "a list with repeats": (lambda: [*EVEN, *EVEN], EVEN),
    "one's own": (lambda: Lottery(EVERY), EVERY),
    "one's own, of a part": (lambda: Lottery(EVEN), EVEN),
    "endless": (lambda: Endless(EVERY), EVERY),
    "endless, of a part": (lambda: Endless(EVEN), EVEN),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_it_covers_what_the_sampler_could_draw_and_counts_samples(name):
    random.seed(0)
    make, possible = SAMPLERS[name]
    if name == "a list with repeats" and RELEASE < (1, 7):
        pytest.skip("this DataLoader takes only a Sampler")
    found = scan(DataLoader(rows(), 16, sampler=make()), loss_of)
    assert found.samples == tuple(at for at in STRAYS if at in possible)
    assert f" of {len(possible)} samples " in str(found).splitlines()[0]
    assert ("did not draw the other 150" in str(found)) == (possible is EVEN)


def test_a_sampler_with_state_is_used_up_no_more_than_by_one_pass():
    class Pool(Lottery):
        def __iter__(self):
            return (self.indices.pop() for _ in range(min(10, len(self.indices))))

    pool = Pool(list(EVERY))
    assert scan(DataLoader(rows(), 5, sampler=pool), loss_of).samples == STRAYS and len(pool.indices) == 290


def test_a_subclass_is_refused_only_if_it_iterates_in_its_own_way():
    class Plain(DataLoader):
        pass

    class Shifting(DataLoader):
        def __iter__(self):
            return ({**batch, "label": batch["label"] - 1} for batch in super().__iter__())

    assert scan(Plain(rows(), 16), loss_of).samples == STRAYS
    with pytest.raises(TypeError, match="cannot run Shifting.__iter__"):
        scan(Shifting(rows(), 16), loss_of)


@pytest.mark.parametrize("workers", [0, 1])
def test_to_the_dataset_it_is_one_more_pass(workers, tmp_path):
    def write(line):
        with open(tmp_path / "log", "a") as log:
            print(line, file=log)

    data = rows()
    dataset = Rows(lambda at: write(at) or ({}["file"] if at == 200 else data[at]), 300)
    loader = DataLoader(dataset, 16, num_workers=workers, worker_init_fn=lambda _: write("set up"))
    assert scan(loader, loss_of).samples == tuple(sorted((*STRAYS, 200)))
    assert (tmp_path / "log").read_text().splitlines() == ["set up"] * workers + list(map(str, range(300)))


@since(2, 0)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_reads_whole_batches_in_its_own_order(workers):
    assert (
        scan(DataLoader(ReadInOrder(rows().__getitem__, 300), 16, True, num_workers=workers), loss_of).samples == STRAYS
    )


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.drop = nn.Embedding(3, 4, max_norm=0.1), nn.BatchNorm1d(4), nn.Dropout()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, labels):
        self.calls = self.calls + 1
        return self.drop(self.norm(self.table(labels))).sum()


def test_it_leaves_the_model_the_loader_and_every_random_state_as_they_were():
    def run(scans):
        for seed in (torch.manual_seed, random.seed, pytest.importorskip("numpy").random.seed):
            seed(0)
        model, dataset = Stateful(), Augmented()
        model.drop.eval()
        loader = DataLoader(dataset, 8, True)
        if scans:
            assert scan(loader, lambda labels: model.train()(labels)).samples == (13,)
        state = {name: value.tolist() for name, value in model.state_dict().items()}
        flags = [module.training for module in model.modules()]
        return state, flags, model.norm.weight.grad, [batch.tolist() for batch in loader], dataset.draw()

    assert run(scans=True) == run(scans=False)


def test_the_step_runs_guarded_and_without_gradients_and_the_guard_is_off_afterwards():
    modes = set()
    scan(DataLoader(rows(), 16), lambda batch: modes.add(torch.is_grad_enabled()) or loss_of(batch))
    with pytest.raises((IndexError, RuntimeError)) as caught:
        loss_of(default_collate(rows()))
    assert modes == {False} and not isinstance(caught.value, torchguard.GuardError)


@since(2, 4)
@pytest.mark.parametrize("settings", [{"wait": False}, {"finite": "op"}], ids=str)
def test_inside_other_settings(settings, device):
    torchguard.enable(**settings)
    found = scan(DataLoader(rows(), 16), lambda batch: loss_of({key: batch[key].to(device) for key in batch}))
    assert found.samples == STRAYS


def test_the_errors_hold_no_batch_and_can_be_pickled():
    batches = []
    found = scan(DataLoader(rows(), 16), lambda batch: batches.append(weakref.ref(batch["x"])) or loss_of(batch))
    gc.collect()
    assert batches and not any(batch() is not None for batch in batches)
    assert pickle.loads(pickle.dumps(found)).errors[77].samples == (77,)


@pytest.mark.parametrize("ignored, stray", [(255, 100), (-100, -1), (255, 20)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_quick_sees_a_value_in_the_hole_that_ignore_index_leaves(ignored, stray, dtype):
    labels = torch.tensor([ignored if at % 21 == 20 else at % 21 for at in range(2000)], dtype=dtype)
    labels[1500] = stray
    step = Counted(lambda batch: F.cross_entropy(torch.ones(len(batch), 20), batch.long(), ignore_index=ignored))
    found = scan(DataLoader(labels, 50), step, quick=True)
    assert found.samples == (1500,) and "2 of 40 batches went through the model" in str(found)
    assert "It can miss" in str(found) and step.calls < 30


@since(2, 4)
def test_quick_sees_a_new_length_and_a_nan():
    data = [torch.ones(30 if at == 150 else 5) for at in range(400)]
    data[300][2] = float("nan")
    loader = DataLoader(data, 8, collate_fn=pad_sequence)
    found = scan(loader, lambda x: x.sum() + torch.ones(10)[torch.arange(len(x))].sum(), quick=True)
    assert found.samples == (150, 300) and "3 of 50 batches" in str(found)


def test_ctrl_c_prints_what_was_found_and_puts_the_model_back(capsys):
    norm, calls = nn.BatchNorm1d(4), itertools.count()

    def step(batch):
        if next(calls) == 46:
            raise KeyboardInterrupt
        return loss_of({**batch, "x": norm(batch["x"])})

    with pytest.raises(KeyboardInterrupt):
        scan(DataLoader(rows(), 16), step)
    said = capsys.readouterr().err
    assert "It stopped at Ctrl-C" in said and "dataset[3] and dataset[77]" in said and norm.num_batches_tracked == 0


@pytest.mark.parametrize("is_a_terminal", [False, True])
def test_progress_is_shown_only_on_a_terminal(is_a_terminal, monkeypatch):
    class FastPath(io.StringIO):
        def isatty(self):
            return is_a_terminal

    monkeypatch.setattr(sys, "stderr", FastPath())
    scan(DataLoader(rows(), 16), loss_of)
    assert ("batch 1 of 19, bad samples: 1" in sys.stderr.getvalue()) == is_a_terminal


@pytest.mark.parametrize(
    "arguments, options, kind, words",
    [
        ((rows(), loss_of), {}, TypeError, "takes a DataLoader, not list"),
        ((DataLoader([0]), None), {}, TypeError, "step must be a function"),
        ((DataLoader([0]), len), {"limit": 0}, ValueError, "limit must be a whole number, 1 or more"),
        ((DataLoader([0]), len), {"quick": "yes"}, TypeError, "quick must be True or False"),
    ],
)
def test_a_misuse_is_a_clear_error(arguments, options, kind, words):
    with pytest.raises(kind, match=words):
        scan(*arguments, **options)


@pytest.mark.parametrize("make", [lambda data: data, Stream], ids=["indexed", "iterable"])
def test_padding_to_a_fixed_length_is_nobodys_fault_either(make):
    def pad(samples):
        return torch.stack([F.pad(row["ids"], (0, 4 - len(row["ids"])), value=10) for row in samples])

    data = [{"ids": torch.ones(4 - at % 3).long()} for at in range(48)]
    data[21]["ids"][3] = 10
    found = scan(DataLoader(make(data), 4, collate_fn=pad), lambda ids: F.embedding(ids, torch.ones(10, 2)).sum())
    assert found.samples == (21,) and "pad token" in str(found)


def test_a_collate_function_that_fails_at_random_gets_no_sample_blamed():
    def corrupt(samples):
        batch = default_collate(samples)
        return {**batch, "label": batch["label"].masked_fill(torch.rand(len(samples)) < 0.1, 3)}

    found = scan(DataLoader(rows(strays=()), 8, collate_fn=corrupt), loss_of)
    assert found.samples == () and "only once" in str(found)


def test_a_bad_value_that_a_random_crop_shows_only_at_times():
    data, loads = rows(strays=()), itertools.count()
    dataset = Rows(lambda at: {**data[at], "label": 9} if at == 70 and next(loads) % 3 == 0 else data[at], 300)
    assert scan(DataLoader(dataset, 8), loss_of).samples == (70,)


def test_a_hidden_state_that_a_nan_has_spoilt_blames_no_later_sample():
    class Recurrent(nn.Module):
        state = 0

        def forward(self, batch):
            self.state = self.state + batch["x"].sum()
            return self.state

    data, model, kept = rows(strays=()), Recurrent(), [0]
    data[20]["x"][0] = float("nan")
    assert scan(DataLoader(data, 16), model).samples == (20,) and model.state == 0
    with pytest.raises(RuntimeError, match="samples that have passed now fail too"):
        scan(DataLoader(data, 16), lambda batch: kept.append(kept[-1] + batch["x"].sum()) or kept[-1])


def test_several_samples_of_a_wrong_shape_in_one_batch():
    data = rows(strays=())
    data[40]["x"] = data[41]["x"] = torch.ones(5)
    assert scan(DataLoader(data, 4), lambda batch: nn.Linear(4, 1)(batch["x"]).sum()).samples == (40, 41)


def test_a_collate_function_changes_the_dataset_no_more_than_in_one_pass():
    def collate(samples):
        for row in samples:
            row["times"] = row.get("times", 0) + 1
        return default_collate([{"x": row["x"], "label": row["label"]} for row in samples])

    data = rows()
    assert scan(DataLoader(data, 16, collate_fn=collate), loss_of).samples == STRAYS
    assert {row["times"] for row in data} == {1}


def test_padding_that_is_stored_in_the_data_is_not_blamed_on_its_sample():
    def sample(length, last_token=1):
        ids = torch.tensor([1] * (length - 1) + [last_token] + [10] * (8 - length))
        return {"input_ids": ids, "attention_mask": (torch.arange(8) < length).long()}

    dataset = [sample(5) if at == 7 else sample(8, 10 if at == 30 else 1) for at in range(40)]
    found = torchguard.scan(DataLoader(dataset, 8), lambda batch: F.embedding(batch["input_ids"], torch.ones(10, 1)))
    assert found.samples == (30,) and "1 batch, and no single sample" in str(found)


def test_a_loss_that_is_named_only_within_a_part_hides_no_other():
    dataset = [float("nan") if at == 5 else 0.0 for at in range(16)]
    assert torchguard.scan(DataLoader(dataset, 4), lambda x: {"total": x.sum(), "aux": {"loss": 0.0}}).samples == (5,)


def test_a_subset_that_numbers_its_samples_in_its_own_way_keeps_those_numbers():
    class Reversed(torch.utils.data.Subset):
        __getitems__ = None

        def __getitem__(self, index):
            return self.dataset[self.indices[-1 - index]]

    part = Reversed([7 * (at == 3) for at in range(20)], range(16))
    (index,) = torchguard.scan(DataLoader(part, 4), lambda y: F.cross_entropy(torch.zeros(len(y), 3), y)).samples
    assert part[index] == 7


@since(2, 4)
@pytest.mark.parametrize(
    "op, step",
    [
        ("one_hot", lambda ids: F.one_hot(ids, 3)),
        ("sparse_coo_tensor", lambda ids: torch.sparse_coo_tensor(ids[None], torch.ones(len(ids)), (3,)) is None),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_it_checks_what_a_block_checks(op, step):
    found = torchguard.scan(DataLoader([0, 1, 2, 0, 7, 1, 2, 0], 4), step)
    assert found.samples == (4,) and found.errors[4].op == op


def test_keys_with_a_random_part_get_one_pass():
    class Seeded(torch.utils.data.Sampler):
        def __init__(self):
            pass

        def __iter__(self):
            return ((index, torch.rand(()).item()) for index in range(8))

    class Rows:
        def __len__(self):
            return 8

        def __getitem__(self, key):
            return key[0] % 3

    found = torchguard.scan(DataLoader(Rows(), 4, sampler=Seeded()), lambda labels: labels.float().mean())
    assert "none of 8 samples" in str(found)
