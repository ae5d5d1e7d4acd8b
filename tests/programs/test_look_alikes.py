"""Correct training loops that resemble the silent mistakes. `tests/mistakes` has the controls."""

import copy
import functools
import pickle

import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.data import DataLoader
from torch.utils.data.distributed import DistributedSampler

from .rows import CPU, correct_program

STEPS = 5


def mlp(run, outputs=3):
    return run.place(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, outputs)))


def with_logits(out, target, **options):
    return functional.binary_cross_entropy_with_logits(out[:, 0], target.float(), **options)


LOSSES = {
    "log_softmax_first": lambda out, y: functional.cross_entropy(out.log_softmax(1), y),
    "a_softmax_further_back": lambda out, y: functional.cross_entropy(out.softmax(1) * out, y),
    "the_log_of_a_softmax": lambda out, y: functional.nll_loss((out.softmax(1) + 1e-8).log(), y),
    "focal": lambda out, y: functional.nll_loss((1 - out.softmax(1)) ** 2 * out.log_softmax(1), y),
    "picking_probabilities": lambda out, y: -(-functional.nll_loss(out.softmax(1), y, reduction="none")).log().mean(),
    "a_softmax_by_hand": lambda out, y: functional.nll_loss(out, y) + out.logsumexp(1).mean(),
    "the_same_with_a_view": lambda out, y: functional.nll_loss(out.view(-1, 3), y) + out.logsumexp(1).mean(),
    "absolute_error": lambda out, y: 1 + functional.nll_loss(out.softmax(1), y),
    "a_prior": lambda out, y: functional.nll_loss(out.log_softmax(1) + 5, y),
    "a_metric": lambda out, y: functional.cross_entropy(out, y) + functional.nll_loss(out.exp(), y).detach(),
    "targets_masked_later": lambda out, y: (with_logits(out, y * 255, reduction="none") * (y == 0)).mean(),
    "targets_without_weight": lambda out, y: with_logits(out, y * 255, weight=(y == 0).float()),
    "targets_just_outside": lambda out, y: with_logits(out, y.clamp(max=1) * 1.1 - 0.05),
    "a_column_with_one_value": lambda out, y: sum(functional.cross_entropy(out[:, :n], y * 0) for n in (1, 1, 3)),
}


@correct_program(since=(2, 4), devices=CPU, cases=LOSSES)
def test_a_loss(run, loss_of):
    model = mlp(run)
    optimizer = optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model(run.randn(6, 4)), run.ids(3, 6)).backward()
        optimizer.step()
    return model


CLEARINGS = {
    "through_the_module": lambda model: model.zero_grad(),
    "in_place": lambda model: model.zero_grad(set_to_none=False),
    "through_data": lambda model: [weight.grad.data.zero_() for weight in model.parameters()],
    "kept_as_momentum": lambda model: [weight.grad.mul_(0.9) for weight in model.parameters()],
}


@correct_program(since=(2, 4), cases=CLEARINGS)
def test_accumulating_and_clearing(run, clear):
    model, x = mlp(run), run.randn(6, 4)
    optimizer = optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        for _ in range(2):
            model(x).square().mean().backward()
        optimizer.step()
        clear(model)
    return model


@correct_program(since=(2, 4), devices=CPU)
def test_gradients_that_are_written_by_hand(run):
    weight = run.leaf(3)
    optimizer = optim.SGD([weight], 0.1)
    for _ in range(STEPS):
        weight.square().sum().backward()
        weight.grad.copy_(weight.detach() / 2)
        optimizer.step()
    return weight


@correct_program(since=(2, 4), devices=CPU)
def test_a_gan_that_clears_in_place(run):
    forger, critic = mlp(run, 4), mlp(run, 1)
    forger_sgd, critic_sgd = optim.SGD(forger.parameters(), 0.1), optim.SGD(critic.parameters(), 0.1)
    for _ in range(STEPS):
        forger_sgd.zero_grad(set_to_none=False)
        critic(forger(run.randn(6, 4))).mean().backward()
        forger_sgd.step()
        critic_sgd.zero_grad(set_to_none=False)
        (-critic(forger(run.randn(6, 4)).detach()).mean()).backward()
        critic_sgd.step()
    return forger, critic


@correct_program(since=(2, 4), devices=CPU, cases={name: name for name in ("optimizer", "rarely", "by_hand")})
def test_an_optimizer_that_is_idle_in_the_first_stage(run, trained_by):
    backbone, head = mlp(run, 4), mlp(run)
    idle = optim.Adam([*copy.deepcopy(backbone).parameters(), *nn.LazyLinear(3).parameters()])
    busy = None if trained_by == "by_hand" else optim.SGD(head.parameters(), 0.1)
    for step in range(1, 10):
        head(backbone(run.randn(6, 4))).square().mean().backward()
        idle.step()
        if busy is None:
            for weight in head.parameters():
                weight.data -= 0.1 * weight.grad
            head.zero_grad()
        elif trained_by == "optimizer" or step % 8 == 0:
            busy.step()
            busy.zero_grad()
    return head


@correct_program(since=(2, 4), devices=CPU)
def test_lbfgs_for_several_steps(run):
    model, x = mlp(run), run.randn(6, 4)
    optimizer = optim.LBFGS(model.parameters(), 0.1, max_iter=2)

    def closure():
        optimizer.zero_grad(set_to_none=False)
        loss = model(x).square().mean()
        loss.backward()
        return loss

    return [optimizer.step(closure) for _ in range(STEPS)]


@correct_program(since=(2, 4), devices=CPU, cases={"usual": False, "fused": True})
def test_steps_that_a_scaler_skips(run, fused):
    model = mlp(run)
    optimizer = optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    for _ in range(12):
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast("cpu", torch.float16):
            out = model(run.randn(6, 4))
        scaler.scale(out.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**21
    return model


@correct_program(since=(2, 4), devices=CPU)
def test_a_partial_checkpoint_and_a_second_try(run):
    model, saved = mlp(run), mlp(run).state_dict()
    model.load_state_dict({"0.weight": saved["0.weight"], "head.weight": saved["2.weight"]}, strict=False)
    model.load_state_dict({"other": saved["0.weight"]}, strict=False)
    if model.load_state_dict({f"module.{key}": value for key, value in saved.items()}, strict=False).missing_keys:
        model.load_state_dict(saved)
    lacking, _ = model.load_state_dict({f"net.{key}": value for key, value in saved.items()}, strict=False)
    if lacking:
        model.load_state_dict(saved)
    return model


@correct_program(since=(2, 4), devices=CPU, cases={name: name for name in ("each_epoch", "each_step", "not_shuffled")})
def test_samplers_that_need_no_epoch(run, validates):
    model, rows = mlp(run), run.randn(16, 4)
    optimizer = optim.SGD(model.parameters(), 0.1)
    sampler = DistributedSampler(rows, 2, 0, shuffle=validates != "not_shuffled")
    loader, validation = (
        DataLoader(rows, 2, sampler=sampler),
        DataLoader(rows, 2, sampler=DistributedSampler(rows, 2, 0)),
    )
    for epoch in range(3):
        if validates != "not_shuffled":
            sampler.set_epoch(epoch)
        for x in loader:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            if validates == "each_step":
                next(iter(validation))
            optimizer.step()
        run.record([model(x).detach() for x in validation])
    return model


@correct_program(since=(2, 4), devices=CPU)
def test_a_weight_that_is_infinite_on_purpose(run):
    model = mlp(run)
    with torch.no_grad():
        model[2].bias[2] = -torch.inf
    optimizer = optim.SGD(model.parameters(), 0.1)
    functional.cross_entropy(model(run.randn(6, 4)), run.ids(2, 6)).backward()
    optimizer.step()
    return model


@correct_program(devices=CPU)
def test_a_model_that_keeps_load_state_dict(run):
    model = mlp(run)
    kept = model, functools.partial(model.load_state_dict, strict=False), nn.Module.load_state_dict
    for twin, restore, unbound in (copy.deepcopy(kept), pickle.loads(pickle.dumps(kept))):
        restore(mlp(run).state_dict())
        run.record((twin, model))
        unbound(twin, model.state_dict())
        run.record(twin)


class WithMasterWeights(optim.Optimizer):
    def __init__(self, weights):
        self.weights = list(weights)
        super().__init__([weight.detach().float() for weight in self.weights], {})

    def step(self):
        for master, weight in zip(self.param_groups[0]["params"], self.weights):
            weight.data.copy_(master.sub_(1e-3 * weight.grad))
            weight.grad = None


class Accumulating(optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        if self.calls % 4 == 0:
            super().step()
            self.zero_grad()


@correct_program(since=(2, 4), devices=CPU, cases={"masters": WithMasterWeights, "accumulating": Accumulating})
def test_an_optimizer_that_clears_for_itself(run, kind):
    model = mlp(run).half()
    optimizer = kind(model.parameters())
    for _ in range(STEPS):
        model(run.randn(6, 4).half()).square().mean().backward()
        with torch.autocast("cpu"):
            optimizer.step()
    return model


@correct_program(since=(2, 4), devices=CPU)
def test_heads_of_which_the_first_have_one_class(run):
    heads, x = [mlp(run, width) for width in (1, 1, 1, 5)], run.randn(6, 4)
    for _ in range(2):
        sum(functional.cross_entropy(head(x), run.ids(1, 6)) for head in heads).backward()
    return heads


@correct_program(since=(2, 4), devices=CPU)
def test_a_saliency_map_between_steps(run):
    model, x = mlp(run), run.leaf(6, 4)
    optimizer = optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        functional.nll_loss(model(x), run.ids(3, 6)).backward()
        optimizer.zero_grad()
        functional.cross_entropy(model(x.detach()), run.ids(3, 6)).backward()
        optimizer.step()
    return x
