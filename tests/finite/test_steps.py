"""`finite` with scalers, and with optimizers that step in other ways than the usual one."""

import contextlib
import importlib
import threading

import pytest
import torch
from torch import nn

import torchguard
from torchguard.runtime import job

from ..support import since

pytestmark = [since(2, 4), pytest.mark.filterwarnings("ignore")]
NAN = float("nan")


@pytest.fixture(params=["step", "op"])
def level(request):
    torchguard.enable(finite=request.param)
    return request.param


def with_a_zero():
    """The gradient of its square root is inf."""
    return nn.Parameter(torch.tensor([0.0, 1.0]))


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_would_skip_every_step(level, fused):
    weight, scaler = with_a_zero(), torch.amp.GradScaler("cpu")
    optimizer, steps = torch.optim.SGD([weight], 0.1, fused=fused), 0
    with pytest.raises(torchguard.NonFiniteError, match="no smaller scale can help") as caught:
        for steps in range(300):  # noqa: B007
            optimizer.zero_grad()
            scaler.scale(weight.sqrt().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert steps == 16 + 24 and weight.tolist() == [0, 1]
    assert (caught.value.phase, caught.value.op) == ("backward", "sqrt" if level == "op" else None)


def test_a_float16_loss_that_overflows_only_once_it_is_scaled(level):
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    scaled = scaler.scale((weight * 2).half())
    (scaled / 2).backward()
    assert scaled.isinf()
    with pytest.raises(torchguard.NonFiniteError, match="the loss is inf"):
        ((weight * 2).half() * torch.tensor(65536.0)).backward()


def test_an_optimizer_whose_step_takes_the_scaler(level):
    class Careful(torch.optim.SGD):
        def step(self, closure=None, grad_scaler=None):
            self.has_stepped = True

    weight, scaler = with_a_zero(), torch.amp.GradScaler("cpu")
    optimizer = Careful([weight])
    optimizer._step_supports_amp_scaling = True
    scaler.scale(weight.sqrt().sum()).backward()
    scaler.step(optimizer)
    assert optimizer.has_stepped
    with pytest.raises(torchguard.NonFiniteError):
        optimizer.step()


@pytest.mark.parametrize("cleans", [True, False])
def test_the_optimizers_own_hooks_run_before_the_check(level, cleans):
    def hook(*_):
        if cleans:
            weight.grad.nan_to_num_(0, 0, 0)

    weight, refused = with_a_zero(), []
    optimizer = torch.optim.SGD([weight], 1.0)
    optimizer.register_step_pre_hook(hook)
    weight.sqrt().sum().backward()
    try:
        optimizer.step()
    except torchguard.NonFiniteError:
        refused.append(True)
    assert (weight.tolist(), refused) == (([0, 0.5], []) if cleans else ([0, 1], [True]))
    assert list(optimizer._optimizer_step_pre_hooks.values()) == [hook]


def test_a_subclass_that_calls_its_base_counts_each_step_once(level):
    class Subclass(torch.optim.SGD):
        def step(self):
            super().step()

    weight = nn.Parameter(torch.ones(1))
    torch.optim.SGD([weight])  # torch wraps a class's step when it is first made
    optimizer = Subclass([weight])
    with pytest.raises(torchguard.NonFiniteError, match="at step 3,"):
        for gradient in (1.0, 1.0, NAN):
            weight.grad = torch.tensor([gradient])
            optimizer.step()


def test_an_optimizer_that_steps_during_the_backward_pass(level):
    weight = with_a_zero()
    optimizer = torch.optim.SGD([weight], 0.1)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(torchguard.NonFiniteError, match="may have stepped already"):
        weight.sqrt().sum().backward()
    assert weight.tolist() == [0, 1]


def test_lbfgs_without_a_line_search(level):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.LBFGS([weight], lr=5)

    def closure():
        optimizer.zero_grad()
        loss = weight.sqrt().sum()
        loss.backward()
        return loss

    with pytest.raises(torchguard.NonFiniteError, match="the loss is NaN at step 1"):
        optimizer.step(closure)
    assert weight.isfinite().all()


def test_a_vote_that_fails_does_not_let_this_rank_step_on_nan(level, monkeypatch, guards_own_errors):
    def fail(*_):
        raise RuntimeError("no backend")

    monkeypatch.setattr(job, "groups_that_share", lambda _: ["a group"])
    monkeypatch.setattr(job, "any_rank", fail)
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.tensor([NAN])
    with pytest.raises(torchguard.NonFiniteError):
        torch.optim.SGD([weight]).step()
    assert guards_own_errors == {"asking the other ranks for NaN"}


@pytest.mark.parametrize(
    "config, place", [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu"), ("cuda:nccl,cpu:gloo", "cpu")]
)
def test_every_rank_votes_on_a_device_that_its_group_has(config, place, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: config)
    assert job._device_for_a_vote("a group") == place


@pytest.mark.parametrize("op", ["sqrt", "rsqrt", "logit"])
def test_the_step_level_names_an_op_that_ends_in_t(op):
    layer = nn.Linear(2, 2)
    nn.init.constant_(layer.weight, -2.0)
    with torchguard.guard(finite="step"), pytest.raises(torchguard.NonFiniteError, match=f"finite at {op}\n"):
        getattr(torch, op)(layer(torch.ones(1, 2))).sum().backward()


def test_a_second_optimizer_does_not_claim_that_no_weight_has_moved(level):
    fine, spoilt = nn.Parameter(torch.ones(1)), with_a_zero()
    (fine.sum() + spoilt.sqrt().sum()).backward()
    with pytest.raises(torchguard.NonFiniteError, match="as they were"):
        torch.optim.SGD([spoilt], 0.1).step()
    fine.sum().backward()
    torch.optim.SGD([fine], 0.1).step()
    with pytest.raises(torchguard.NonFiniteError, match="Other parameters may have been stepped"):
        torch.optim.SGD([spoilt], 0.1).step()


@pytest.mark.parametrize("cleans", [True, False])
def test_a_subclass_may_clean_the_gradients_before_it_calls_its_base(level, cleans):
    class Subclass(torch.optim.SGD):
        def step(self):
            if cleans:
                weight.grad.nan_to_num_(0, 0, 0)
            super().step()

    weight, base_step = with_a_zero(), vars(torch.optim.SGD)["step"]
    weight.sqrt().sum().backward()
    with contextlib.nullcontext() if cleans else pytest.raises(torchguard.NonFiniteError, match="at step 1,"):
        Subclass([weight], 1.0).step()
    assert weight.tolist() == [0, 0.5 if cleans else 1] and vars(torch.optim.SGD)["step"] is base_step


def test_a_line_search_that_ends_in_nan(level):
    weight = nn.Parameter(torch.tensor([0.5]))
    optimizer = torch.optim.LBFGS([weight], lr=900, max_iter=1, max_eval=9, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (-weight).clamp(max=200).exp().sum() + 2 * weight.sum()
        loss.backward()
        return loss

    with pytest.raises(torchguard.NonFiniteError, match="LBFGS has written NaN"):
        optimizer.step(closure)
    assert weight.isnan().all()


def test_a_block_that_ends_does_not_break_another_threads_step():
    optimizer, stepped = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1), []
    meeting = threading.Barrier(2, timeout=30)

    def hold(*_):
        meeting.wait()
        meeting.wait()

    handle = importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(hold)
    thread = threading.Thread(target=lambda: stepped.append(optimizer.step()))
    with torchguard.guard(finite="step"):
        thread.start()
        meeting.wait()
    meeting.wait()
    thread.join()
    handle.remove()
    assert stepped == [None]


def test_a_frozen_layer_is_named_although_it_has_no_leaf():
    base = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))).requires_grad_(False)
    adapter = nn.Linear(4, 4)
    base[2].weight.fill_(3e38)
    model = nn.Sequential(adapter, base)
    with pytest.raises(torchguard.NonFiniteError) as caught, torchguard.guard(finite="step"):
        model(torch.full((2, 4), 100.0)).sum().backward()
    assert "Sequential.1.3" in str(caught.value) and "None" not in str(caught.value)
