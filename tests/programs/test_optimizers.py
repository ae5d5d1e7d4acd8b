"""Optimizers, schedulers and mixed precision, where `finite` does its checks."""

import torch
from torch import nn, optim
from torch.nn import functional

from .rows import CPU, correct_program
from .training import Classifier, batch, train

OPTIMIZERS = {name: getattr(optim, name) for name in ("Adam", "AdamW", "Adagrad", "RMSprop")}


@correct_program(cases=OPTIMIZERS)
def test_an_optimizer(run, kind):
    model = run.place(Classifier())
    return train(run, model, optimizer=kind(model.parameters()))


@correct_program(since=(2, 4), cases={"foreach": {"foreach": True}, "fused": {"fused": True}})
def test_adam_on_all_parameters_at_once(run, options):
    model = run.place(Classifier())
    return train(run, model, optimizer=optim.Adam(model.parameters(), **options))


@correct_program(cases={"fixed_steps": None, "line_search": "strong_wolfe"})
def test_lbfgs(run, line_search):
    model, (ids, labels), losses = run.place(Classifier()), batch(run), []
    optimizer = optim.LBFGS(model.parameters(), lr=0.5, max_iter=3, line_search_fn=line_search)

    def closure():
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(ids), labels)
        loss.backward()
        losses.append(loss.item())
        return loss

    return optimizer.step(closure), losses, model


@correct_program(devices=CPU)
def test_sparse_adam(run):
    model = nn.EmbeddingBag(10, 3, sparse=True)
    return train(run, model, optimizer=optim.SparseAdam(list(model.parameters())))


@correct_program()
def test_accumulating_clipping_and_a_schedule(run):
    model = run.place(Classifier())
    model.norm.requires_grad_(False)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    schedule = optim.lr_scheduler.StepLR(optimizer, 1)
    for ids, labels in (batch(run), batch(run)):
        functional.cross_entropy(model(ids), labels).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    schedule.step()
    return model, norm, schedule.get_last_lr(), sorted(vars(optimizer))


@correct_program()
def test_a_step_without_gradients(run):
    model = run.place(Classifier())
    return optim.Adam(model.parameters()).step(), optim.SGD(model.parameters(), lr=0.1).step(lambda: 1.5), model


@correct_program(since=(2, 4))
def test_autocast_to_bfloat16(run):
    model = run.place(Classifier())
    return train(run, model, torch.autocast(run.device, torch.bfloat16)(lambda ids: model(ids).float()))


@correct_program(since=(2, 4), cases={"usual": False, "fused": True})
def test_a_grad_scaler_that_overflows_at_first(run, fused):
    model = run.place(Classifier())
    optimizer = optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(run.device, init_scale=2.0**24, backoff_factor=2.0**-20)
    for ids, labels in (batch(run), batch(run)):
        optimizer.zero_grad()
        with torch.autocast(run.device, torch.float16):
            logits = model(ids)
        scaler.scale(functional.cross_entropy(logits.float(), labels)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 16
    return model, optimizer


@correct_program(devices=CPU)
def test_optimizers_whose_step_takes_other_things(run):
    class WithOptions(torch.optim.SGD):
        def step(self, closure):
            return closure(scale=2), closure.steps

    class WithModel(torch.optim.SGD):
        def step(self, model):
            return type(model).__name__, len(list(model.parameters()))

    def closure(scale):
        (model(x).sum() * scale).backward()

    model, x, closure.steps = run.place(torch.nn.Linear(2, 1)), run.randn(3, 2), 3
    return WithOptions(model.parameters(), 0.1).step(closure), WithModel(model.parameters(), 0.1).step(model)


@correct_program(since=(2, 4))
def test_an_optimizer_whose_own_hook_cleans_the_gradients(run):
    weight = run.leaf(3)
    optimizer = optim.SGD([weight], 0.1)

    def clean(*_):
        weight.grad.nan_to_num_(0, 0, 0)

    optimizer.register_step_pre_hook(clean)
    (weight * 0).sqrt().sum().backward()
    optimizer.step()
    return weight
