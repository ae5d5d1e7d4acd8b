"""From the bad value to the bad sample."""

import enum
import gc
import itertools
import types
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, Subset

import torchguard

from ..support import RELEASE, ended_by, said_in, settle, since

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
BAD = 123


def samples(count=200, **bad):
    data = [{"ids": torch.arange(7, 15), "label": at % 3, "nested": [torch.tensor([at % 2])]} for at in range(count)]
    data[BAD].update(bad or {"label": 7})
    return data


def classify(labels):
    F.cross_entropy(torch.zeros(len(labels), 3, device=labels.device), labels)


def caught_error(loader, step=lambda batch: classify(batch["label"]), kind=torchguard.InvalidInputError, **settings):
    torchguard.enable(**settings)
    batches = iter(loader)
    with pytest.raises(kind) as raised:
        for batch in batches:
            step(batch)
    getattr(batches, "_shutdown_workers", bool)()  # left to the garbage collector, this can hang on old torch
    return raised.value


def failure(*args, **settings):
    return ended_by(caught_error(*args, **settings))


def test_the_message():
    error = caught_error(DataLoader(samples(), 16))
    assert error.samples == (BAD,) and '\n  sample  dataset[123]["label"], in batch 8 of this pass\n' in str(error)


LOADERS = {
    "shuffled": lambda data: DataLoader(data, 16, shuffle=True),
    "workers": lambda data: DataLoader(data, 16, shuffle=True, num_workers=2),
    "batch sampler": lambda data: DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data), 9, False)),
    "distributed sampler": lambda data: DataLoader(data, 8, sampler=DistributedSampler(data, 2, 1, shuffle=False)),
    "subsets": lambda data: DataLoader(Subset(Subset(data, range(100, 200)), torch.randperm(100).tolist()), 8, True),
    "one sample": lambda data: DataLoader(data, 1, shuffle=True),
}


@pytest.mark.parametrize("name", LOADERS)
def test_each_kind_of_loader(name):
    assert caught_error(LOADERS[name](samples())).samples == (BAD,)


def test_a_nested_field_and_a_second_pass_with_persistent_workers():
    options = {"persistent_workers": True} if RELEASE >= (1, 10) else {}
    loader = DataLoader(samples(nested=[torch.tensor([5])]), 16, True, num_workers=2, **options)
    torchguard.enable()
    next(iter(loader))
    assert 'dataset[123]["nested"][0][0],' in str(failure(loader, lambda batch: classify(batch["nested"][0][:, 0])))


def test_a_trainer_that_gathers_batches_names_only_the_one_that_failed():
    data = samples()
    data[BAD + 30]["label"] = 7  # fetched later, and at another position
    torchguard.enable()
    error = failure(list(DataLoader(data, 16)))
    assert error.samples == (BAD,) and "batch 8 of" in str(error)


def test_a_block_around_the_step_alone():
    batches = iter(DataLoader(samples(), 16, num_workers=1))
    with pytest.raises(torchguard.InvalidInputError) as caught:
        for batch in batches:
            with torchguard.guard():
                classify(batch["label"])
    batches._shutdown_workers()
    assert caught.value.samples == (BAD,)


@pytest.mark.parametrize(
    "use",
    [
        lambda labels: labels.flatten(),
        lambda labels: labels[:, 1:].flatten(),
        lambda labels: F.pad(labels, (0, 1), value=-100)[:, 1:].flatten(),
        lambda labels: labels.masked_fill(labels == 1, -100).flatten(),
        lambda labels: labels[labels != 1],
    ],
    ids=["flattened", "shifted", "shifted and padded", "masked", "selected"],
)
def test_labels_that_the_model_rearranges(use):
    data = [{"label": torch.randint(3, (6,)), "ids": torch.randint(50, (6,))} for _ in range(200)]
    data[BAD]["label"][4] = 7
    assert failure(DataLoader(data, 16, True), lambda batch: classify(use(batch["label"]))).samples == (BAD,)


@pytest.mark.parametrize(
    "side, host_copy_survives",
    [(8, False), pytest.param(256, True, marks=since(2, 4)), pytest.param(256, False, marks=since(2, 4))],
)
def test_masks_and_no_large_tensor_is_kept(side, host_copy_survives):
    data = [torch.randint(3, (side, side)) for _ in range(12)]
    data[6][5, 5] = 9
    torchguard.enable()
    with pytest.raises(torchguard.InvalidInputError) as caught:
        for masks in DataLoader(data, 4, True):
            host = weakref.ref(masks)
            masks = masks if host_copy_survives else masks.clone()  # as `.to(device)` does
            gc.collect()
            assert (host() is not None) == host_copy_survives
            F.cross_entropy(torch.zeros(4, 3, side, side), masks)
    assert caught.value.samples == ((6,) if side == 8 or host_copy_survives else ())
    assert ended_by(caught.value).samples == (6,)


@pytest.mark.parametrize("side", [8, 300])
def test_a_value_that_the_program_writes_into_the_batch_names_no_sample(side):
    def step(masks):
        masks[1, 5, 5] = 9
        F.cross_entropy(torch.zeros(4, 3, side, side), masks)

    assert failure(DataLoader([torch.randint(3, (side, side)) for _ in range(4)], 4), step).samples == ()


def test_a_detectors_targets():
    data = [(torch.zeros(2), {"labels": torch.tensor([1, 2][: 1 + at % 2])}) for at in range(200)]
    data[BAD][1]["labels"][1] = 7

    def step(batch):
        labels = torch.cat([target["labels"] for target in batch[1]])
        classify(torch.cat([labels, labels.flip(0), torch.zeros(5).long()]))

    error = failure(DataLoader(data, 4, True, collate_fn=lambda batch: tuple(zip(*batch))), step)
    assert error.samples == (BAD,) and 'dataset[123][1]["labels"]' in said_in(error)


def test_a_collate_function_of_ones_own():
    loader = DataLoader(samples(), 16, True, collate_fn=lambda batch: torch.tensor([each["label"] for each in batch]))
    assert failure(loader, classify).samples == (BAD,)


def test_an_object_that_the_collate_function_uses_is_not_called_even_after_a_failure():
    class Tokenizer:
        def __len__(self):
            raise NotImplementedError

        def __getattr__(self, name):
            raise NotImplementedError

        def __call__(self, batch):
            return torch.tensor([sample["label"] for sample in batch])

    tokenizer = Tokenizer()
    assert failure(DataLoader(samples(), 16, collate_fn=lambda batch: tokenizer(batch)), classify).samples == (BAD,)


@pytest.mark.parametrize("make_indices", [torch.tensor, numpy.array, lambda indices: list(torch.tensor(indices))])
def test_a_batch_sampler_may_yield_tensors_or_arrays(make_indices):
    batches = [make_indices(list(range(start, start + 8))) for start in range(0, 200, 8)]
    assert failure(DataLoader(samples(), batch_sampler=batches)).samples == (BAD,)


def test_in_torchs_own_order_nothing_is_fetched_again():
    class Counted(torch.utils.data.Dataset):
        def __init__(self):
            self.asked = []

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.asked.append((index, torch.rand(()).item()))
            return 7 * (len(self.asked) == 30)

    def run():
        torch.manual_seed(0)
        dataset = Counted()
        with pytest.raises((IndexError, RuntimeError)) as caught:
            for labels in DataLoader(dataset, 4, True):
                classify(labels)
        return dataset.asked, torch.rand(()).item(), getattr(caught.value, "samples", None)

    plain = run()
    torchguard.enable()
    assert run() == (*plain[:2], (plain[0][29][0],))


class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        index += 1000
        return {}["key"] if index == 1000 + BAD else 0


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_while_loading_names_its_index(workers):
    error = failure(DataLoader(Subset(Broken(), range(100, 200)), 8, num_workers=workers), lambda _: None, Exception)
    said = "\n".join([str(error), *getattr(error, "__notes__", ())])
    assert isinstance(error, KeyError) and "dataset[123], while it was being loaded" in said
    assert workers or error.args == ("key",)


@pytest.mark.parametrize(
    "given, shown",
    [
        ("https://user:SECRET@store.example/a.jpg?sig=SECRET", "https://store.example/a.jpg"),
        ("s3://key:SEC/RET@bucket/a b.jpg?token=SECRET&mail=a@b", "s3://bucket/a b.jpg"),
        ("zip://a.jpg::https://SECRET@host/all.zip?SECRET", "zip://a.jpg::https://host/all.zip"),
        ("//user:p@ss/SECRET@host/a.jpg#token=SECRET", "//host/a.jpg"),
        ("cdn.example/a.jpg?name=my cat&sig=SECRET", "cdn.example/a.jpg"),
        ("http://host:8080/icon@2x.png", "http://host:8080/icon@2x.png"),
        ("C:/data/who?.jpg", "C:/data/who?.jpg"),
    ],
)
def test_a_url_is_printed_without_its_secrets(given, shown):
    data = [{"path": given, "label": label} for label in (0, 7)]
    keyed = DataLoader({"good": 0, given: 7}, batch_sampler=[["good", given]])
    assert f'(path "{shown}")' in str(caught_error(DataLoader(data, 2)))
    assert f'(path "{shown}")' in str(torchguard.scan(DataLoader(data, 2), lambda batch: classify(batch["label"])))
    assert f"dataset['{shown}']" in str(caught_error(keyed, classify))
    keyed = DataLoader({(given, 224): 7}, batch_sampler=[[(given, 224)]])
    assert f"dataset[('{shown}', 224)]" in str(caught_error(keyed, classify))


def test_padding_that_the_dataset_holds_is_not_blamed():
    def sample(*ids):
        return {"input_ids": torch.tensor([*ids, 9, 9][:3]), "attention_mask": torch.arange(3) < len(ids)}

    def step(batch):
        F.embedding(batch["input_ids"], torch.ones(9, 1))

    assert caught_error(DataLoader([sample(1, 2, 3), sample(1, 2)], 2), step).samples == ()
    assert caught_error(DataLoader([sample(1, 2, 9), sample(1, 2)], 2), step).samples == (0,)


def test_disabling_lets_go():
    original = vars(torch.utils.data.dataloader._BaseDataLoaderIter)["__next__"]
    torchguard.enable()
    assert vars(torch.utils.data.dataloader._BaseDataLoaderIter)["__next__"] is not original
    torchguard.disable()
    assert vars(torch.utils.data.dataloader._BaseDataLoaderIter)["__next__"] is original


@since(2, 4)
@pytest.mark.parametrize("level", [None, "step", "op"])
@pytest.mark.parametrize("width", [4, 8192])
def test_a_nan_input(level, width, device):
    data, model = torch.randn(200, width), nn.Linear(width, 1).to(device)
    data[BAD, 2] = float("nan")

    def step(x):
        out = model(x.to(device)).sigmoid()
        (out.mean() if level else F.binary_cross_entropy(out, torch.ones_like(out))).backward()

    error = failure(DataLoader(data, 16, True), step, torchguard.GuardError, finite=level)
    assert error.samples == (BAD,) and str(error).count("dataset[123][2], in batch") == 1


@since(2, 4)
def test_a_nan_input_whose_host_copy_is_gone(device):
    data, model = torch.randn(200, 4), nn.Linear(4, 1).to(device)
    data[BAD, 2] = float("nan")
    torchguard.enable(finite="op")
    with pytest.raises(torchguard.NonFiniteError) as caught:
        for x in DataLoader(data, 16, True):
            x = x.to(device, copy=True)
            model(x).mean().backward()
    assert caught.value.samples == (BAD,)


@since(2, 4)
@pytest.mark.cuda
@pytest.mark.loses_context
def test_a_host_that_has_run_ahead(gpu_values):
    torchguard.enable(wait=False)
    batches = [batch["label"].cuda() for batch in DataLoader(samples(), 16, True, pin_memory=False)]
    with pytest.raises(torchguard.KernelError, match=r'dataset\[123\]\["label"\]'), torchguard.guard(wait=False):
        for labels in itertools.chain(batches):
            classify(labels)
        settle()


class Key(str, enum.Enum):
    LABEL = "label"


@pytest.mark.parametrize("key", [Key.LABEL, ("paper", "y"), frozenset()], ids=["enum", "tuple", "other"])
def test_a_field_may_have_any_key(key):
    data = [{key: label, "id": number} for label, number in [(0, 0), (7, 1), (1, 7), (2, 2)]]
    assert failure(DataLoader(data, 4), lambda batch: classify(batch[key])).samples == (1,)


def test_another_field_is_not_blamed_for_one_that_was_not_remembered():
    def collate(rows):
        labels, numbers = map(torch.tensor, zip(*rows))
        return {"id": numbers, "hidden": types.SimpleNamespace(labels=labels)}

    loader = DataLoader([(0, 0), (7, 1), (1, 7), (2, 2)], 4, collate_fn=collate)
    assert failure(loader, lambda batch: classify(batch["hidden"].labels)).samples == (1,)


@pytest.mark.parametrize("keeps_the_tensor", [True, False])
def test_rows_that_were_moved_through_numpy_name_no_sample(keeps_the_tensor):
    data = torch.arange(80_000).view(4, -1) % 3
    data[2, 5] = 7
    torchguard.enable()
    batch = next(iter(DataLoader(data, 4)))
    array, batch = batch.numpy(), batch if keeps_the_tensor else None
    array[:] = array[::-1].copy()
    with pytest.raises(torchguard.InvalidInputError) as caught:
        classify(torch.from_numpy(array).flatten())
    assert caught.value.samples == ()


@pytest.mark.parametrize("count, named", [(2**13, (BAD,)), (2**13 + 1, ())])
def test_a_long_tensor_of_indices_is_not_unpacked(count, named):
    labels = [7 * (at == BAD) for at in range(count)]
    assert failure(DataLoader(labels, batch_sampler=[torch.arange(count)]), classify).samples == named
