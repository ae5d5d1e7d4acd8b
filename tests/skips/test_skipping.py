"""`skipping()`."""

import copy
import gc
import itertools
import logging
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import torchguard

from ..support import said_in, settle, since


def classify(*labels):
    return F.cross_entropy(torch.zeros(len(labels), 3), torch.tensor(labels))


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
    assert "not skipped, because 2 in a row were skipped before it" in said_in(caught.value)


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
    assert "because Sequential.0.running_mean is already NaN" in said_in(caught.value)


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
    assert "because Linear.bias is already NaN" in said_in(caught.value)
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
    assert "because the GPU context is lost" in said_in(caught.value)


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
def test_a_grad_scaler_goes_on_working():
    model, scaler, skip = nn.Linear(1, 1), torch.amp.GradScaler("cpu"), torchguard.skipping()
    optimizer, before = torch.optim.SGD(model.parameters(), 1.0), model.bias.item()
    for label in (0, 7, 1):
        with skip:
            scaler.scale(model(torch.ones(1)).sum()).backward()
            scaler.unscale_(optimizer)
            classify(label)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert skip.count == 1 and model.bias.item() == pytest.approx(before - 2)


@since(2, 4)
def test_a_scaler_and_gradients_that_the_block_has_not_used_are_left_alone():
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scaler.scale(model(torch.ones(1)).sum()).backward()
    scaler.unscale_(optimizer)
    with torchguard.skipping():
        classify(7)
    scaler.step(optimizer)
    assert model.bias.grad.item() == 1


def refused(step):
    with pytest.raises(torchguard.GuardError) as caught, torchguard.skipping():
        step()
    return said_in(caught.value)


def test_only_the_gradients_of_this_threads_backward_pass_are_cleared():
    own, idle, threads = (nn.Linear(1, 1) for _ in range(3))
    idle(torch.ones(1)).backward()
    with torchguard.skipping():
        thread = threading.Thread(target=lambda: threads(torch.ones(1)).backward())
        thread.start()
        thread.join()
        own(torch.ones(1)).backward()
        classify(7)
    assert (own.bias.grad, idle.bias.grad.item(), threads.bias.grad.item()) == (None, 1, 1)


def test_a_gradient_that_is_a_view_of_a_flat_buffer_stays_one():
    model, flat = nn.Linear(2, 1, bias=False), torch.zeros(3)
    model.weight.grad = flat[1:].view(1, 2)
    with torchguard.skipping():
        model(torch.ones(2)).backward()
        classify(7)
    assert flat.tolist() == [0, 0, 0]
    model(torch.ones(2)).backward()
    assert flat.tolist() == [0, 1, 1]


def out_of_sight(value):
    for _ in range(2000):
        value = [value]

    def get(held=value):
        while type(held) is list:
            (held,) = held
        return held

    return get


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_model_that_no_variable_leads_to(is_sparse):
    table = out_of_sight(nn.Embedding(2, 1, sparse=is_sparse))

    def step():
        table()(torch.tensor([0])).sum().backward()
        classify(7)

    if is_sparse:
        assert "it is not known which gradients to clear" in refused(step)
    else:
        with torchguard.skipping():
            step()
        assert table().weight.grad.tolist() == [[0], [0]]


@since(2, 4)
def test_the_layers_within_a_reentrant_checkpoint_are_cleared(device):
    model = nn.Linear(1, 1).to(device)
    with torchguard.skipping():
        checkpoint(model, torch.ones(1, device=device, requires_grad=True), use_reentrant=True).backward()
        assert model.bias.grad is not None
        classify(7)
    assert model.bias.grad is None


@since(2, 4)
@pytest.mark.parametrize("is_stored, left", [(True, 0), (False, 1)])
def test_what_autograd_grad_gave_is_cleared_only_if_it_was_stored(is_stored, left):
    weight = nn.Parameter(torch.ones(1))
    weight.sum().backward()
    with torchguard.skipping():
        (gradient,) = torch.autograd.grad(weight.sum(), weight)
        if is_stored:
            weight.grad += gradient
        classify(7)
    assert weight.grad.item() == left


@since(2, 4)
def test_a_gradient_that_a_hook_has_taken_elsewhere_stops_it():
    weight, total = nn.Parameter(torch.ones(1)), []
    weight.register_post_accumulate_grad_hook(lambda own: total.append(own.grad) or setattr(own, "grad", None))
    assert "taken a parameter's gradient elsewhere" in refused(lambda: (weight.sum().backward(), classify(7)))


@pytest.mark.parametrize("is_by_hand", [False, True])
def test_a_step_that_has_updated_the_weights_is_not_skipped(is_by_hand):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(torch.ones(1)).backward()
        with torch.no_grad():
            model.bias.sub_(model.bias.grad) if is_by_hand else optimizer.step()
        classify(7)

    assert "the weights have already been updated in this block" in refused(step)


def test_statistics_that_have_overflowed_stop_it():
    models = {"trained": nn.Sequential(nn.BatchNorm1d(1))}

    def step():
        models["trained"](torch.tensor([[0.0], [1e25]]))
        classify(7)

    assert "Sequential.0.running_var is already inf" in refused(step)


@since(2, 4)
def test_so_do_those_of_a_model_that_no_variable_leads_to():
    norm, skip = out_of_sight(nn.BatchNorm1d(1)), torchguard.skipping()
    with pytest.raises(torchguard.InvalidInputError) as caught:
        for value, label in ((1.0, 0), (1.0, 7), (1e25, 7)):
            with skip:
                (norm()(torch.tensor([[0.0], [value]])).sum() + classify(label)).backward()
    assert skip.count == 1 and "running statistics are no longer finite" in said_in(caught.value)


class Stream(IterableDataset):
    def __init__(self, check):
        self.check = check

    def __iter__(self):
        for label in (0, 0, 7, 0, 0, 0):
            self.check(label)
            yield label


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_in_the_generator", [True, False])
def test_an_error_that_has_ended_a_stream_is_not_skipped(is_in_the_generator, workers):
    torchguard.enable()
    check, collate = (classify, list) if is_in_the_generator else (int, lambda labels: classify(*labels))
    batches, skip = iter(DataLoader(Stream(check), 2, collate_fn=collate, num_workers=workers)), torchguard.skipping()
    next(batches)
    if is_in_the_generator:
        assert "came out of a generator" in refused(lambda: next(batches))
    else:
        with skip:
            next(batches)
        assert skip.count == 1 and len(list(batches)) == 1
    getattr(batches, "_shutdown_workers", bool)()


def test_so_is_one_that_has_ended_a_generator_of_the_loops_but_not_one_of_the_steps():
    def losses():
        yield classify(7)

    batches = itertools.islice(losses(), 5)
    assert "came out of a generator" in refused(lambda: next(batches))
    with torchguard.skipping() as skip:
        sum(classify(label) for label in (0, 7))
    assert skip.count == 1


class Encoded(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return classify(7 * (index == 0))


WAYS_TO_FETCH = {
    "islice": lambda loader: itertools.islice(loader, 3),
    "zip": lambda loader: zip(loader, itertools.count()),
    "a function within islice": lambda loader: itertools.islice(map(classify, [7, 0]), 2),
}


@pytest.mark.parametrize("name", WAYS_TO_FETCH)
def test_so_is_one_that_has_passed_through_an_iterator_which_leaves_no_frame(name):
    batches, own = WAYS_TO_FETCH[name](DataLoader(Encoded(), 2)), iter(DataLoader(Encoded(), 2))

    def fetch(batches):
        return next(batches)

    assert "islice or zip" in refused(lambda: fetch(batches))
    with torchguard.skipping() as skip:
        fetch(own)
    assert skip.count == 1 and len(list(own)) == 3


def test_a_generator_expression_on_a_later_line_is_not_the_steps_own():
    def run():
        batches = iter(())
        for _ in range(2):
            next(batches, None)
            batches = (classify(label) for label in (7, 0))

    assert "came out of a generator" in refused(run)


def test_a_diverged_model_of_an_earlier_run_stops_no_skip():
    old, model = nn.Linear(1, 3), nn.Linear(1, 3)
    old.weight.data.fill_(float("nan"))

    def step(model):
        logits = model(torch.ones(1, 1))
        F.cross_entropy(logits, torch.tensor([7]))

    with torchguard.skipping() as skip:
        step(model)
    assert skip.count == 1 and "Linear.weight is already NaN" in refused(lambda: step(old))


def test_a_block_that_is_made_anew_for_each_step_keeps_its_limit():
    done = []
    with pytest.raises(torchguard.InvalidInputError):
        for label in (7, 7, 0, 7, 7, 7):
            with torchguard.skipping(limit=2):
                classify(label)
            done.append(label)
    assert done == [7, 7, 0, 7, 7]


def test_a_run_that_has_reached_the_limit_leaves_the_next_its_own():
    def run(*labels):
        for label in labels:
            with torchguard.skipping(limit=1):
                classify(label)

    with pytest.raises(torchguard.InvalidInputError):
        run(7, 7)
    run(7, 0)


def test_a_block_does_not_skip_what_one_within_it_has_let_through():
    with pytest.raises(torchguard.InvalidInputError), torchguard.skipping(), torchguard.skipping(limit=0):
        classify(7)


def test_a_block_that_has_held_a_whole_pass_is_known_as_a_loop():
    skip = torchguard.skipping()
    with pytest.raises(torchguard.InvalidInputError):
        for bad in (None, 0):
            batches = iter(loader(bad))
            with skip:
                fit(batches)


def test_two_runs_of_one_function_do_not_share_a_limit():
    def run():
        skip = torchguard.skipping(limit=2)
        for _ in range(2):
            with skip:
                classify(7)
        return skip.count

    assert run() == run() == 2


def test_a_skip_collects_no_garbage_and_frees_the_activations(monkeypatch, request):
    def step():
        hidden = model(torch.ones(1, 1))
        activations.append(weakref.ref(hidden))
        F.cross_entropy(hidden, torch.tensor([7]))

    model, activations = nn.Linear(1, 3), []
    gc.disable()
    request.addfinalizer(gc.enable)
    with monkeypatch.context() as patch:
        for name in ("collect", "get_objects"):
            patch.setattr(gc, name, lambda name=name: pytest.fail(f"gc.{name} was called"))
        with torchguard.skipping():
            try:
                step()
            finally:
                assert activations[0]() is not None
    assert activations[0]() is None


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
    assert "the block holds a whole loop" in said_in(caught.value)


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


class OwnWay(DataLoader):
    def __iter__(self):
        return (torch.tensor(self.dataset[at : at + 4]) for at in range(0, 12, 4))


class Reusing(DataLoader):
    """As the loaders of YOLO and timm, which keep their workers."""

    def __init__(self, dataset):
        super().__init__(dataset * 10, 4)
        self.batches = super().__iter__()

    def __iter__(self):
        for _ in range(3):
            yield next(self.batches)


@pytest.mark.parametrize("kind", [OwnWay, Reusing])
def test_a_whole_loop_over_a_subclass_is_known_too(kind):
    skip, batches = torchguard.skipping(), kind(loader().dataset)
    with skip:
        list(batches)
    with pytest.raises(torchguard.InvalidInputError) as caught, skip:
        fit(batches)
    assert "the block holds a whole loop" in said_in(caught.value)
    for labels in batches:
        with skip:
            fit([labels])
    assert skip.count == 1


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


@since(2, 4)
def test_a_model_that_holds_a_block_can_be_copied_and_saved():
    model = nn.BatchNorm1d(2)
    model.skip = torchguard.skipping()
    with model.skip:
        model(torch.randn(4, 2)).sum().backward()
    with model.skip:
        classify(7)
    assert model.skip._history.statistics
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert copied.skip.count == 1 and not copied.skip._history.statistics


def test_a_block_in_which_the_guard_is_disabled_does_not_skip():
    with pytest.raises(torchguard.InvalidInputError) as caught, torchguard.skipping():
        torchguard.disable()
        classify(7)
    assert "disabled within the block" in said_in(caught.value)
