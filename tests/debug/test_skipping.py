"""`skipping()`."""

import gc
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchguard

from ..support import settle, since


def classify(*labels):
    return F.cross_entropy(torch.zeros(len(labels), 3), torch.tensor(labels))


def said(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def test_it_guards_skips_and_logs_one_line_that_names_the_sample(caplog):
    skip, done = torchguard.skipping(), []
    for labels in DataLoader([0, 1, 2, 7, 0, 1], 2):
        with skip:
            done.append(F.cross_entropy(torch.zeros(2, 3), labels))
    assert len(done) == 2
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == [
        "torchguard skipped a batch: cross_entropy: target[1] is 7, but the logits have 3 classes (valid: 0 to 2). "
        "(sample dataset[3], in batch 2 of this pass)"
    ]


def test_it_takes_the_settings_around_it_and_is_counted():
    report, skip = torchguard.enable(skip="embedding"), torchguard.skipping()
    with skip:
        classify(7)
    with pytest.raises(IndexError, match="index out of range"), skip:
        F.embedding(torch.tensor([7]), torch.zeros(1, 1))
    assert report.errors == {"cross_entropy": 1}


def test_the_limit_counts_skips_in_a_row():
    skip = torchguard.skipping(limit=2)
    for label in (7, 7, 0, 7, 7):
        with skip:
            classify(label)
    with pytest.raises(torchguard.InvalidInputError) as caught, skip:
        classify(7)
    assert "not skipped, because 2 in a row were skipped before it" in said(caught.value)


@pytest.mark.parametrize("limit", [-1, 1.5, True, None])
def test_a_wrong_limit(limit):
    with pytest.raises(ValueError, match="limit must be a whole number"):
        torchguard.skipping(limit)


def test_an_error_that_ours_caused_is_skipped_and_an_unrelated_one_is_not():
    def reraise(link):
        try:
            classify(7)
        except IndexError as error:
            raise ValueError("a library's own words") from link(error)

    with torchguard.skipping():
        reraise(lambda error: error)
    with pytest.raises(ValueError), torchguard.skipping():
        reraise(lambda error: KeyError())


@since(2, 4)
def test_a_spoilt_buffer_stops_the_run():
    model, x = nn.Sequential(nn.BatchNorm1d(2), nn.Sigmoid()), torch.tensor([[0.0, 1], [float("nan"), 2]])
    with pytest.raises(torchguard.InvalidInputError) as caught, torchguard.skipping():
        F.binary_cross_entropy(model(x), torch.ones(2, 2))
    assert "because Sequential.0.running_mean is already NaN" in said(caught.value)


def test_a_spoilt_model_counts_while_it_is_alive_and_not_once_it_is_garbage(request):
    def hidden_model():
        model = nn.Linear(1, 1)
        model.bias.data.fill_(float("nan"))
        model.cycle = [model]
        return lambda: model

    gc.disable()
    request.addfinalizer(gc.enable)
    holder, skip = hidden_model(), torchguard.skipping()
    model = weakref.ref(holder())
    with pytest.raises(torchguard.InvalidInputError) as caught, skip:
        classify(7)
    assert "because Linear.bias is already NaN" in said(caught.value)
    del holder
    assert model() is not None
    with skip:
        classify(7)
    assert skip.count == 1


@since(2, 4)
def test_bad_gradients_do_not_outlive_the_skipped_step():
    model, skip = nn.Linear(2, 1), torchguard.skipping(limit=1)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.weight.clone()
    torchguard.enable(finite="step")
    for factor in (0, 1):
        with skip:
            (model(torch.ones(1, 2)).abs() * factor).sqrt().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert model.weight.isfinite().all() and not torch.equal(model.weight, before)


@pytest.mark.cuda
def test_a_lost_context_stops_the_run(stand_in):
    settle()
    with pytest.raises(torchguard.InvalidInputError) as caught, torchguard.skipping():
        stand_in.fail_assert()
        classify(7)
    assert "because the GPU context is lost" in said(caught.value)


def two_models():
    first, second = nn.Linear(1, 3, bias=False), nn.Linear(1, 3, bias=False)
    bare = nn.Parameter(torch.ones(1))
    return first, second, bare, torch.optim.SGD([first.weight, second.weight, bare], 0.1)


def test_a_skip_leaves_no_gradient_of_its_step_in_any_parameter():
    *parts, optimizer = two_models()
    with torchguard.skipping():
        (parts[0](parts[2]) + parts[1](parts[2])).sum().backward()
        classify(7)
    assert [parameter.grad for parameter in optimizer.param_groups[0]["params"]] == [None] * 3


def test_a_step_that_made_no_gradient_leaves_those_that_were_accumulated():
    model, skip = nn.Linear(1, 3), torchguard.skipping()
    for label in (0, 7):
        with skip:
            F.cross_entropy(model(torch.ones(1, 1)), torch.tensor([label])).backward()
    assert skip.count == 1 and model.bias.grad.abs().sum() > 0


@since(2, 4)
def test_a_nan_gradient_of_a_parameter_outside_any_module_is_cleared():
    *_, bare, optimizer = two_models()
    skip = torchguard.skipping(limit=1)
    torchguard.enable(finite="step")
    for factor in (1, 0, 1, 1):
        with skip:
            (bare * factor).sqrt().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert skip.count == 1 and 0 < bare < 1


@since(2, 4)
@pytest.mark.parametrize("updates_inside", [True, False])
def test_a_grad_scaler_goes_on_working(updates_inside):
    first, second = nn.Linear(2, 3), nn.Linear(2, 3)
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (first, second)]
    scaler, skip = torch.amp.GradScaler("cpu"), torchguard.skipping()
    for label in (0, 7, 1):
        before = second.bias.clone()
        with skip:
            scaler.scale(first(torch.ones(2)).sum()).backward()
            scaler.step(optimizers[0])
            scaler.scale(F.cross_entropy(second(torch.ones(1, 2)), torch.tensor([label]))).backward()
            scaler.step(optimizers[1])
            updates_inside and scaler.update()
        updates_inside or scaler.update()
    assert skip.count == 1 and not torch.equal(second.bias, before)


@since(1, 10)
def test_a_lazy_module_or_an_infinite_parameter_does_not_stop_it():
    model, skip = nn.Sequential(nn.Embedding(3, 2), nn.LazyLinear(3)), torchguard.skipping()
    model.mask = nn.Parameter(torch.tensor([0, -float("inf")]))
    with skip:
        model(torch.tensor([7]))
    assert skip.count == 1


def loader(bad=9):
    return DataLoader([7 if at == bad else 0 for at in range(12)], 4)


def fit(batches):
    for labels in batches:
        classify(*labels.tolist())


@pytest.mark.parametrize("bad", [0, 9])
@pytest.mark.parametrize("gather", [iter, list])
def test_around_a_whole_loop_the_error_is_raised(bad, gather):
    with pytest.raises(torchguard.InvalidInputError) as caught, torchguard.skipping():
        fit(gather(loader(bad)))
    assert "the block holds a whole loop" in said(caught.value)


def test_a_step_may_fetch_its_own_batch_and_begin_the_next_pass():
    def forever():
        while True:
            yield from same

    same = loader(bad=0)
    torchguard.enable()
    skip, batches = torchguard.skipping(), forever()
    next(batches)
    for _ in range(6):
        with skip:
            fit([next(batches)])
    with skip, torchguard.skipping() as peeking:
        fit([next(iter(loader(bad=0)))])
    assert (skip.count, peeking.count) == (2, 1)


def test_count_and_samples():
    skip = torchguard.skipping()
    for _ in range(2):
        for labels in DataLoader([0, 7, 0, 0, 9, 0], 2, shuffle=False):
            with skip:
                F.cross_entropy(torch.zeros(2, 3), labels)
    assert (skip.count, skip.samples) == (4, (1, 4))


@pytest.mark.parametrize("every, warnings", [(5, 1), (10, 0)])
def test_it_warns_once_when_it_has_skipped_more_than_a_tenth(every, warnings, recwarn):
    skip = torchguard.skipping()
    for step in range(1, 101):
        with skip:
            classify(0 if step % every else 7)
    assert ["4 of 20 steps" in str(warning.message) for warning in recwarn] == [True] * warnings


def test_a_loop_is_known_although_it_draws_on_another_loader_or_its_iterator_was_made_earlier():
    torchguard.enable()
    other = iter(loader(bad=None))
    with pytest.raises(torchguard.InvalidInputError), torchguard.skipping():
        fit(labels for labels, _ in zip(loader(), other))
    batches = iter(loader())
    with pytest.raises(torchguard.InvalidInputError), torchguard.skipping():
        fit(batches)
