"""The batch and the samples behind a NaN that the model made."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchguard

from ..support import ended_by, since

pytestmark = [since(2, 4), pytest.mark.filterwarnings("ignore")]
each_level = pytest.mark.parametrize("level", ["step", "op"])
GUILTY = 11


def features(*shape, guilty=(GUILTY,)):
    rows = [{"x": torch.rand(*shape) + 1} for _ in range(16)]
    for at in guilty:
        rows[at]["x"].view(-1)[2] = -50.0
    return rows


def failure(level, rows, loss, device="cpu", accumulates=1, **options):
    with pytest.raises(torchguard.NonFiniteError) as caught, torchguard.guard(finite=level):
        weight = nn.Parameter(torch.rand(8, 8).to(device) + 1)
        optimizer = torch.optim.SGD([weight], 0.0)
        for number, batch in enumerate(DataLoader(rows, 8, **options)):
            batch = {name: tensor.to(device) for name, tensor in batch.items()}
            loss(batch["x"], weight).mean().backward()
            if (number + 1) % accumulates == 0:
                optimizer.step()
    return caught.value


@each_level
def test_the_log_of_one_rows_negative_feature(level, device):
    error = failure(level, features(8), lambda x, weight: x.log() @ weight, device, shuffle=True)
    assert (error.phase, error.op, error.samples) == ("forward", "log", (GUILTY,))
    assert f"sample  dataset[{GUILTY}], in batch" in str(error)


def lowered_row():
    shift = torch.zeros(8, 8)
    shift[3] = -99
    return shift


PROVEN = {
    "after a layer": ((8,), lambda x, weight: F.relu((x @ weight).sqrt())),
    "tokens folded into rows": ((3, 8), lambda x, weight: F.linear(F.linear(x, weight).log(), weight)),
    "with nothing saved after it": ((8,), lambda x, weight: (x * weight[0]).log()),
    "ahead of a norm over the batch": (
        (8,),
        lambda x, weight: F.batch_norm(x.log(), None, None, weight[0], None, True),
    ),
    "a column": ((8,), lambda x, weight: x[:, 2].sqrt() * weight[0, 0]),
    "a large field": ((2048, 8), lambda x, weight: x.log() @ weight),
}
UNPROVEN = {
    "rows in another order": lambda x, weight: x.flip(0).log() @ weight,
    "a transposed batch": lambda x, weight: (x.t() @ weight).log() @ weight,
    "the least of the batch": lambda x, weight: (x - x.min()).log() @ weight,
    "noise for each row": lambda x, weight: (x.abs() * torch.tensor([1.0] * 7 + [-1.0])[:, None]).log() @ weight,
    "a count": lambda x, weight: (x.abs() * torch.arange(8)[:, None]).log() @ weight,
    "a parameter for each row": lambda x, weight: (x.abs() + nn.Parameter(-99 * torch.eye(8, 1))).log() @ weight,
    "a constant for one row": lambda x, weight: (x.abs() + lowered_row()).log() @ weight,
    "most rows": lambda x, weight: (-x @ weight).log() @ weight,
}


@pytest.mark.parametrize("name", PROVEN)
def test_rows_that_the_bad_elements_prove(name, device):
    shape, loss = PROVEN[name]
    assert ended_by(failure("op", features(*shape), loss, device)).samples == (GUILTY,)
    assert failure("step", features(*shape), loss, device).samples in ((), (GUILTY,))


@each_level
@pytest.mark.parametrize("name", UNPROVEN)
def test_otherwise_it_gives_the_batch_and_its_indices(name, level):
    error = failure(level, features(8, guilty=[1]), UNPROVEN[name])
    assert error.samples == () and "batch 1 of this pass, with the samples 0 to 7" in str(error)


def test_rows_that_were_moved_after_the_op_do_not_mislead():
    error = failure("op", features(8), lambda x, weight: (x * 2).log().roll(1, 0) @ weight)
    assert error.samples in ((), (GUILTY,))


def test_several_rows():
    assert failure("op", features(8, guilty=[9, 14]), lambda x, weight: x.log() @ weight).samples == (9, 14)


@each_level
def test_a_collate_function_that_sorts(level):
    def collate(samples):
        return {"x": torch.stack([sample["x"] for sample in reversed(samples)])}

    error = failure(level, features(8), lambda x, weight: x.log() @ weight, collate_fn=collate)
    assert error.samples == () and ended_by(error).samples == (GUILTY,)


def test_a_sample_that_is_all_padding():
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    rows = [{"x": torch.randn(3, 8), "padding": torch.arange(3) >= (0 if at == 2 else 2)} for at in range(4)]
    with pytest.raises(torchguard.NonFiniteError) as caught, torchguard.guard(finite="op"):
        for batch in DataLoader(rows, 4):
            scores = (batch["x"] @ attention.out_proj.weight).sum(-1).masked_fill(batch["padding"], -torch.inf)
            scores.softmax(-1).sum().backward()
    assert (caught.value.op, caught.value.samples) == ("softmax", (2,))


@each_level
def test_accumulated_gradients_give_the_earlier_batch_too(level):
    def loss(x, weight):
        return (x.relu() * weight[0]).sqrt()

    said = str(failure(level, features(8, guilty=[1]), loss, accumulates=2))
    if level == "op":
        assert "batch 1 of this pass" in said and "batch 2" not in said and "1 backward pass before the last" in said
    else:
        assert "batch 2 of this pass" in said and "earlier batch. Those had the samples 0 to 7" in said
    assert "earlier" not in str(failure(level, features(8), loss))
