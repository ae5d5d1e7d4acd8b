"""Each scene makes one mistake, and is silent once it follows the advice. `tests/programs` has the look-alikes."""

import collections
import gc
import traceback

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler

import torchguard
from torchguard.rules.mistakes import MISTAKES

from ..support import since

pytestmark = since(2, 4)
SCENES = {}


def scene(mistake, line, *said):
    def add(function):
        SCENES[function.__name__] = function, mistake, (line, *said)
        return function

    return add


def mlp(device, outputs=3, *last):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, outputs), *last).to(device)


def train(model, loss_of, optimizer=None, steps=10, clears=True, clips=False):
    optimizer, device = optimizer or optim.SGD(model.parameters(), 0.1), next(model.parameters()).device
    for _ in range(steps):
        loss_of(model(torch.randn(6, 4).to(device)), torch.randint(2, (6,)).to(device)).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        if clears:
            optimizer.zero_grad()
    return [weight.detach().cpu() for weight in model.parameters()]


@scene("wrong_optimizer", "optimizer.step()", "the optimizer `optimizer` steps", "model.0.weight")
def a_model_that_is_built_again(device, mended):
    old, model = mlp(device), mlp(device)
    return train(model, functional.cross_entropy, optim.Adam((model if mended else old).parameters()))


@scene("wrong_optimizer", "optimizer.step()", "Sequential.2.weight")
def a_head_that_is_replaced_too_late(device, mended):
    model = mlp(device).requires_grad_(False)
    early = optim.Adam(model.parameters())
    model[2] = nn.Linear(8, 2).to(device)
    return train(model, functional.cross_entropy, optim.Adam(model.parameters()) if mended else early)


@scene("wrong_optimizer", "optimizer.step()")
def an_optimizer_that_is_kept_for_the_next_model(device, mended):
    first, second = mlp(device), mlp(device)
    optimizer = optim.SGD(first.parameters(), 0.1)
    train(first, functional.cross_entropy, optimizer)
    return train(second, functional.cross_entropy, None if mended else optimizer)


@scene("uncleared_gradients", "optimizer.step()", "zero_grad()")
def no_zero_grad(device, mended):
    return train(mlp(device), functional.cross_entropy, clears=mended)


@scene("uncleared_gradients", "optimizer.step()")
def no_zero_grad_but_clipping(device, mended):
    return train(mlp(device), functional.cross_entropy, clears=mended, clips=True)


@scene("double_activation", "loss_of(model(", "a softmax goes straight into cross_entropy")
def a_softmax_layer(device, mended):
    return train(mlp(device, 3, nn.Identity() if mended else nn.Softmax(1)), nn.CrossEntropyLoss())


@scene("double_activation", "return functional.binary_cross", "a sigmoid goes straight")
def a_sigmoid_and_a_view(device, mended):
    def loss_of(out, y):
        return functional.binary_cross_entropy_with_logits((out if mended else out.sigmoid()).view(-1), y.float())

    return train(mlp(device, 1), loss_of)


@scene("not_log_probabilities", "loss_of(model(", "If they are logits")
def logits_for_nll_loss(device, mended):
    return train(mlp(device), functional.cross_entropy if mended else nn.NLLLoss())


@scene("not_log_probabilities", "functional.nll_loss(", "Use log_softmax")
def probabilities_for_nll_loss_in_a_sum(device, mended):
    model = mlp(device, 300, nn.LogSoftmax(1) if mended else nn.Softmax(1))
    return train(model, lambda out, y: functional.nll_loss(out, y) / 2 + model[0].weight.square().sum())


@scene("target_range", "criterion(out[:, 0]", "a target of 255")
def a_mask_of_255(device, mended):
    criterion = nn.BCEWithLogitsLoss()
    return train(mlp(device), lambda out, y: criterion(out[:, 0], y * (1.0 if mended else 255.0)), steps=2)


@scene("one_class", "criterion(out, y[", "from Sequential.2 (Linear, 8 -> 1)")
def one_output(device, mended):
    criterion = nn.BCEWithLogitsLoss() if mended else nn.CrossEntropyLoss()
    return train(mlp(device, 1), lambda out, y: criterion(out, y[:, None].float()))


@scene("nothing_loaded", "model.load_state_dict(", 'if_present(checkpoint, "module.")', "4 of the model's 4 keys")
def a_checkpoint_from_a_wrapper(device, mended):
    model, checkpoint = mlp(device), nn.ModuleDict({"module": mlp(device)}).state_dict()
    if mended:
        torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(checkpoint, "module.")
    return len(model.load_state_dict(checkpoint, strict=False).missing_keys)


@scene("nothing_loaded", "model.load_state_dict(", '{"net." + key: value')
def a_checkpoint_for_a_wrapper(device, mended):
    model, checkpoint = nn.ModuleDict({"net": mlp(device)}), mlp(device).state_dict()
    model.load_state_dict({"net." * mended + key: value for key, value in checkpoint.items()}, False)


@scene("nothing_loaded", "model.load_state_dict(", 'Pass checkpoint["weights"]')
def a_whole_checkpoint(device, mended):
    model, checkpoint = mlp(device), {"epoch": 3, "weights": mlp(device).state_dict()}
    model.load_state_dict(checkpoint["weights"] if mended else checkpoint, strict=False)


@scene("nothing_loaded", 'checkpoint = checkpoint["state_dict"]', '"net."', "3 of the model's 4", "would still not")
def a_part_of_a_trainers_checkpoint(device, mended):
    model, weights = mlp(device), list(mlp(device).state_dict().items())[:3]
    checkpoint = {"state_dict": {f"net.{key}": value for key, value in weights}}
    model.load_state_dict(dict(weights) if mended else checkpoint, strict=False)


@scene("same_order", "optimizer.step()", "set_epoch(epoch)")
def no_set_epoch(device, mended):
    model, rows = mlp(device), torch.randn(24, 4)
    optimizer, sampler = optim.SGD(model.parameters(), 0.1), DistributedSampler(rows, 2, 0)
    loader = DataLoader(rows, 2, sampler=sampler)
    for epoch in range(3):
        if mended:
            sampler.set_epoch(epoch)
        for x in loader:
            optimizer.zero_grad()
            model(x.to(device)).square().mean().backward()
            optimizer.step()


@scene("nan_weights", "optimizer.step()", "after step 8", "After step 4 there was none", 'finite="step"')
def a_nan_at_step_six(device, mended):
    scales = iter([1.0] * 5 + [1.0 if mended else float("nan")] * 5)
    return len(train(mlp(device), lambda out, y: functional.cross_entropy(out, y) * next(scales)))


def outcome(program, *arguments):
    torch.manual_seed(0)
    return repr(program(*arguments))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("settings", [{"strict": True}, {"wait": False}], ids=["strict", "no_wait"])
@pytest.mark.parametrize("name", SCENES)
def test_a_mistake_is_told_once_and_changes_nothing(name, settings, device, caplog):
    program, mistake, said = SCENES[name]
    plain = outcome(program, device, False)
    with torchguard.guard(**settings) as mended:
        program(device, True)
    assert not mended.mistakes and not warnings_in(caplog)
    for _ in range(2):
        with torchguard.guard(**settings) as report:
            assert outcome(program, device, False) == plain
        assert report.mistakes == report.as_dict()["mistakes"] == {mistake: 1} and "test_mistakes.py:" in str(report)
    (warning,) = warnings_in(caplog)
    assert [words for words in (*said, f'skip=["{mistake}"]') if words not in warning] == [], warning


@pytest.mark.parametrize("name", SCENES)
def test_skip_takes_the_name_and_the_family(name, caplog):
    program, mistake, _ = SCENES[name]
    for skip in ("mistakes", mistake):
        with torchguard.guard(skip=[skip]) as report:
            program("cpu", False)
        assert not report.mistakes and not warnings_in(caplog)


def test_each_mistake_has_a_scene():
    assert {mistake for _, mistake, _ in SCENES.values()} == set(MISTAKES) - {"ddp_bypassed"}  # which takes two ranks


def test_a_block_for_each_step_is_enough():
    model, found = mlp("cpu"), {}
    optimizer = optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        with torchguard.guard() as report:
            train(model, functional.cross_entropy, optimizer, steps=1, clears=False)
        found.update(report.mistakes)
    assert found == {"uncleared_gradients": 1}


def test_the_weights_are_looked_at_ever_more_rarely_but_every_thousand_steps(monkeypatch):
    class Subclass(optim.SGD):
        def step(self):
            super().step()

    weight, looks, norm = torch.ones(3, requires_grad=True), [], torch._foreach_norm
    optim.SGD([weight], 0.1)  # after which the base class runs the hooks too
    optimizer, weight.grad = Subclass([weight], 0.1), torch.zeros(3)
    monkeypatch.setattr(torch, "_foreach_norm", lambda tensors, **_: looks.append(step) or norm(tensors))
    with torchguard.guard(skip=["uncleared_gradients"]):
        for step in range(1, 3100):  # noqa: B007
            optimizer.step()
    assert looks == [2**power for power in range(11)] + [2024, 3024]


def test_optimizers_that_last_one_step_are_soon_left_alone(monkeypatch):
    model, calls, norm = mlp("cpu"), collections.Counter(), torch._foreach_norm
    monkeypatch.setattr(torch, "_foreach_norm", lambda tensors, **_: calls.update([round // 50]) or norm(tensors))
    with torchguard.guard():
        for round in range(100):  # noqa: B007
            train(model, functional.cross_entropy, steps=1)
    assert calls[0] and not calls[1]


def test_the_losses_are_unwrapped_between_looks_and_a_later_line_is_still_seen():
    model, plain = mlp("cpu"), torch._C._nn.cross_entropy_loss
    optimizer = optim.SGD(model.parameters(), 0.1)
    with torchguard.guard() as report:
        train(model, functional.cross_entropy, optimizer, steps=20)
        assert torch._C._nn.cross_entropy_loss is plain
        train(model, lambda out, y: functional.cross_entropy(out.softmax(1), y), optimizer, steps=20)
        assert report.mistakes == {"double_activation": 1} and torch._C._nn.cross_entropy_loss is plain
        del optimizer
        gc.collect()
        assert torch._C._nn.cross_entropy_loss is not plain


@pytest.mark.slow
def test_unwrapping_makes_no_compiled_loss_compile_again(fresh_compiler):
    def loss_of(out, y):
        with_logits = functional.binary_cross_entropy_with_logits(out[:, 0], y.float())
        return nn.CrossEntropyLoss()(out, y) + functional.nll_loss(out.log_softmax(1), y) + with_logits

    with torchguard.guard():
        train(mlp("cpu"), torch.compile(loss_of, backend="aot_eager"), steps=2)
        graphs = fresh_compiler["stats"]["unique_graphs"]
        train(mlp("cpu"), torch.compile(loss_of, backend="aot_eager"), steps=40)
    assert fresh_compiler["stats"]["unique_graphs"] == graphs > 0


def test_nothing_is_hooked_while_the_family_is_skipped_or_after_uninstall():
    def hooked():
        from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

        return len(hooks), type(vars(nn.Module)["load_state_dict"]), type(torch._C._nn.cross_entropy_loss)

    plain, entry = hooked(), torch.autograd._engine_run_backward
    torchguard.enable(skip=["mistakes"])
    assert hooked() == plain
    torchguard.enable()
    no_zero_grad("cpu", True)
    gc.collect()
    assert all(now != before for now, before in zip(hooked(), plain)) and torch.autograd._engine_run_backward is entry
    torchguard.uninstall()
    assert hooked() == plain


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["no_zero_grad", "a_mask_of_255", "a_nan_at_step_six", "logits_for_nll_loss"])
def test_without_waits_it_adds_no_sync(name, stand_in, gpu_values):
    def syncs(**settings):
        with torchguard.guard(**settings) as report, stand_in.measure() as counts:
            SCENES[name][0]("cuda", False)
        return counts.stream_waits + counts.event_waits, bool(report.mistakes)

    syncs(wait=False)
    assert syncs(wait=False) == (syncs(wait=False, skip=["mistakes"])[0], True)
    assert syncs()[0] > syncs(skip=["mistakes"])[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_step_has_the_same_graphs_and_breaks(fresh_compiler):
    def counts(**settings):
        torch._dynamo.reset()
        fresh_compiler.clear()
        model = mlp("cpu")
        optimizer = optim.Adam(model.parameters())
        loss_of = torch.compile(lambda x, y: functional.cross_entropy(model(x), y), backend="aot_eager", fullgraph=True)
        step = torch.compile(optimizer.step, backend="aot_eager")
        for _ in range(10):
            with torchguard.guard(**settings):
                optimizer.zero_grad()
                loss_of(torch.randn(6, 4), torch.randint(3, (6,))).backward()
                step()
        torchguard.uninstall()
        breaks = sum(fresh_compiler["graph_break"].values())
        return (dict(fresh_compiler["stats"]), breaks), fresh_compiler["frames"]["total"]

    (graphs, frames), (plain_graphs, plain_frames) = counts(), counts(skip=["mistakes"])
    assert graphs == plain_graphs and graphs[0]["unique_graphs"] >= 2 and frames <= plain_frames


def test_an_optimizer_for_each_of_many_parameters_does_not_deepen_the_stack():
    weights, depths = [torch.ones(1, requires_grad=True) for _ in range(60)], set()
    optimizers = [optim.SGD([weight], 0.1) for weight in weights]
    weights[0].register_hook(lambda _: depths.add(len(traceback.extract_stack())))
    with torchguard.guard():
        for _ in range(66):
            sum(weights).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert 0 < max(depths) - min(depths) < 30
