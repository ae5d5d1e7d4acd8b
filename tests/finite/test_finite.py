"""Where a NaN was born: after a refusal, with `finite="step"`, and with `finite="op"`."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchguard
from torchguard.finite import feature, op_log

from ..support import RELEASE, before, refusal, since

NAN, INF = float("nan"), float("inf")
new = since(2, 4)
each_level = pytest.mark.parametrize("level", ["step", "op"])


class Net(nn.Module):
    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 4), Apply(middle), nn.Linear(4, 1)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def train(model, loss, optimizer=None, steps=1):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def stopped(level, model, loss, optimizer=None):
    """The error, after making sure that nothing was touched."""
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    weights = [each.detach().cpu().clone() for each in model.parameters()]
    with pytest.raises(torchguard.NonFiniteError) as caught, torchguard.guard(finite=level) as report:
        train(model, loss, optimizer)
    torch.testing.assert_close(
        [each.detach().cpu() for each in model.parameters()], weights, rtol=0, atol=0, equal_nan=True
    )
    assert not optimizer.state and report.errors == {"finite": 1} and "at step 1" in str(caught.value)
    return caught.value


def test_other_values_are_refused():
    for function in (torchguard.enable, torchguard.guard):
        with pytest.raises(ValueError, match='finite must be None, "step" or "op", not True'):
            function(finite=True)


@before(2, 4)
def test_old_torch_says_what_it_needs():
    with pytest.raises(RuntimeError, match="finite='step' needs torch 2.4 or later"):
        torchguard.enable(finite="step")


@new
class TestAfterARefusal:
    def said(self, model, x=None, target=None):
        x = torch.randn(8, 4) if x is None else x
        target = torch.ones(8, 1) if target is None else target
        return str(refusal(lambda: F.binary_cross_entropy(model(x).sigmoid(), target)))

    def test_a_parameter(self):
        model = Net()
        model.first.weight.data[1, 2] = NAN
        assert "the parameter Net.first.weight already holds NaN" in self.said(model)

    def test_the_input(self):
        x = torch.randn(8, 4)
        x[3, 1] = NAN
        assert "an input of Net.first (Linear, 4 -> 4), float32[8, 4] on cpu, already holds NaN" in self.said(Net(), x)

    def test_the_target(self):
        assert "target[0, 0] is nan" in self.said(Net(), target=torch.full((8, 1), NAN))

    def test_the_module_where_values_stop_being_finite(self):
        said = self.said(Net(torch.log))
        assert "in or just after Net.first" in said and "stop being finite at log" in said and 'finite="op"' in said

    def test_with_no_graph(self):
        model = nn.Sequential(Net(torch.log), Apply(torch.bernoulli))
        with torch.no_grad():
            assert "inside Sequential (Sequential) and before Sequential.1" in str(refusal(model, torch.randn(8, 4)))
            assert "an input of Sequential" in str(refusal(model, torch.full((8, 4), NAN)))

    def test_a_model_that_has_nothing_to_do_with_it_is_not_blamed(self):
        unrelated = Net()
        unrelated.first.weight.data.fill_(NAN)
        assert "parameter" not in self.said(Net(torch.log)) and "parameter" in self.said(unrelated)

    def test_the_op_log_gives_the_op(self):
        with torchguard.guard(finite="op"), pytest.raises(torchguard.InvalidInputError, match="log of a negative"):
            torch.bernoulli(Net(torch.log)(torch.randn(8, 4)))


# name: what the middle layer does, the phase, the op, and why
SOURCES = {
    "log of a negative": (lambda x: (x - 9).log(), "forward", "log", "log of a negative number"),
    "log of 0": (lambda x: (x * 0).log(), "forward", "log", "log of 0"),
    "sqrt": (lambda x: (x - 9).sqrt(), "forward", "sqrt", "sqrt of a negative number"),
    "0/0": (lambda x: (x * 0) / (x * 0), "forward", "div", "0/0"),
    "inf - inf": (lambda x: (x + 200).exp() - (x + 200).exp(), "forward", "exp", "became NaN in sub.*inf - inf"),
    "0 x inf": (lambda x: (x * 0) * (x * 0).reciprocal(), "forward", "reciprocal", "division by 0(?s:.*)0 x inf"),
    "entropy of a certain class": (lambda x: -(p := (x * 1e4).softmax(-1)) * p.log(), "forward", "log", "0 x inf"),
    "acos of a rounded cosine": (lambda x: (x * 0 + 1.0001).acos(), "forward", "acos", "outside its domain"),
    "fractional power": (lambda x: (x - 9) ** 1.5, "forward", "pow", "fractional power of a negative"),
    "std of one element": (lambda x: x + x[:1].std(0), "forward", "std", "too few elements"),
    "float16": (lambda x: (x + 1e5).half().float(), "forward", "to_copy", "overflow of float16"),
    "distance of equal points": (
        lambda x: (x - x.detach()).pow(2).sqrt(),
        "backward",
        "sqrt",
        "derivative is infinite at 0",
    ),
    "where around a log": (
        lambda x: torch.where(x < 99, x, (x * 0).log()),
        "backward",
        "log",
        "derivative is infinite at 0",
    ),
}


@new
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", SOURCES)
def test_the_op_its_module_its_line_and_why(name, device):
    middle, phase, op, why = SOURCES[name]
    model, x = Net(middle).to(device), torch.randn(8, 4).to(device)
    error = stopped("op", model, lambda: model(x).sum())
    assert (error.phase, error.op, error.module) == (phase, op, "middle")
    with pytest.raises(torchguard.NonFiniteError, match=why):
        raise error
    assert f"made at tests/finite/test_finite.py:{middle.__code__.co_firstlineno}," in str(error)
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


@new
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", SOURCES)
def test_the_step_level_narrows_it_to_the_layer_before(name):
    middle, phase, _, _ = SOURCES[name]
    model, x = Net(middle), torch.randn(8, 4)
    error = stopped("step", model, lambda: model(x).sum())
    assert (error.phase, error.module) == (phase, "first") and 'finite="op"' in str(error)


@new
def test_a_sample_whose_keys_are_all_padding(device):
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2, batch_first=True)}).to(device)
    x, padding = torch.randn(2, 3, 8).to(device), torch.tensor([[False, False, True], [True] * 3]).to(device)
    error = stopped("op", model, lambda: model.attention(x, x, x, key_padding_mask=padding)[0].sum())
    assert (error.phase, error.op, error.module) == ("forward", "softmax", "attention") and "all -inf" in str(error)


@new
def test_a_focal_loss_once_the_sigmoid_saturates(device):
    model, x = Net().to(device), torch.randn(8, 4).to(device)

    def loss():
        logits = model(x) + 50
        miss = 1 - logits.sigmoid()
        focus = miss.pow(0.5)
        return (focus * F.softplus(-logits)).mean()

    error = stopped("op", model, loss)
    assert (error.phase, error.op) == ("backward", "pow")
    assert "infinite at 0" in str(error) and "focus = miss.pow(0.5)" in str(error)


@new
@each_level
def test_adam_on_float16_weights(level, device):
    model = nn.Sequential(nn.Linear(4, 1)).half().to(device)
    x = torch.ones(1, 4).half().to(device)

    def loss():
        return model(x).float().sum() * 1e-4

    error = stopped(level, model, loss)
    assert (error.phase, error.op, error.module) == ("optimizer", "Adam", "0") and "eps, 1e-08, underflows" in str(
        error
    )
    with torchguard.guard(finite=level):
        train(model, loss, torch.optim.Adam(model.parameters(), eps=1e-4), steps=2)
    train(model, loss)
    assert not model[0].weight.isfinite().any()


@new
def test_another_optimizer_is_blamed_afterwards():
    model = nn.Sequential(nn.Linear(4, 1)).half()
    with pytest.raises(torchguard.NonFiniteError, match="RMSprop's eps") as caught, torchguard.guard(finite="step"):
        train(
            model,
            lambda: model(torch.ones(1, 4).half()).float().sum() * 1e-4,
            torch.optim.RMSprop(model.parameters()),
            2,
        )
    assert caught.value.phase == "optimizer"


def scaled_steps(model, x, device, scale, steps, **options):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01, **options), torch.amp.GradScaler(device, scale)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = model(x).float().pow(2).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@new
@each_level
def test_a_float16_overflow_ahead_of_batch_norm(level, device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
    model[1].weight.data.fill_(3e4)
    with pytest.raises(torchguard.NonFiniteError) as caught, torchguard.guard(finite=level):
        scaled_steps(model, torch.randn(8, 4).to(device) * 100, device, 1.0, 1)
    assert (caught.value.phase, caught.value.module) == ("forward", "1") and "spoilt  Sequential.2.running_mean" in str(
        caught.value
    )
    assert ("overflow of float16" in str(caught.value)) == (level == "op")


@new
@each_level
@pytest.mark.parametrize("culprit", [0, 1], ids=["input", "target"])
def test_one_nan_in_the_data(level, culprit, device):
    model, data = Net().to(device), [torch.randn(8, 4), torch.randn(8, 1)]
    data[culprit][5, 0] = NAN
    error = stopped(level, model, lambda: F.mse_loss(model(data[0].to(device)), data[1].to(device)))
    assert error.phase == "input" and f"float32{list(data[culprit].shape)}" in str(error)


@new
@each_level
def test_a_parameter_that_was_loaded_with_nan(level):
    model = Net()
    model.last.weight.data[0, 0] = NAN
    error = stopped(level, model, lambda: model(torch.randn(8, 4)).sum())
    assert (error.phase, error.module) == ("parameter", "last") and "last.weight" in str(error)


@new
@each_level
def test_every_target_ignored_and_a_closure(level):
    model = nn.Linear(4, 3)
    optimizer, ignored = torch.optim.SGD(model.parameters(), 0.1), torch.full((2,), -100)
    assert (
        stopped(level, model, lambda: F.cross_entropy(model(torch.ones(2, 4)), ignored), optimizer).phase == "forward"
    )
    with pytest.raises(torchguard.NonFiniteError, match="a gradient is not finite"), torchguard.guard(finite=level):
        optimizer.step(lambda: (model(torch.ones(2, 4)) * 0).sqrt().sum().backward())
    assert model.weight.isfinite().all()


def _masked_attention(model, x):
    mask = torch.full((8, 8), -INF, device=x.device).triu(1)
    return model((x @ x.T + mask).softmax(-1) @ x).sum()


def _masked_targets(model, x):
    target = torch.tensor([1.0, NAN] * 4).to(x.device)
    return F.mse_loss(model(x)[:, 0][~target.isnan()], target[~target.isnan()])


def _uninitialised(model, x):
    torch.full((8, 4), NAN, device=x.device)  # so that the next allocation holds NaN
    buffer = torch.empty(8, 4, device=x.device)
    buffer[:4], buffer[4:] = x[:4], x[4:]
    return model(buffer).sum()


def _accumulated(model, x):
    model(x[:4]).sum().backward()
    return model(x[4:]).sum()


QUIET = {
    "a -inf mask": _masked_attention,
    "NaN targets that are masked out": _masked_targets,
    "torch.empty": _uninitialised,
    "a NaN metric": lambda model, x: [(out := model(x)).sum(), (out.detach() * 0) / 0][0],
    "checkpointing": lambda model, x: checkpoint(model, x, use_reentrant=False).sum(),
    "reentrant checkpointing": lambda model, x: checkpoint(model, x.clone().requires_grad_(), use_reentrant=True).sum(),
    "accumulation": _accumulated,
    "gradients whose norm overflows": lambda model, x: model(x).sum() * 1e30,
}


@new
@each_level
@pytest.mark.parametrize("name", QUIET)
def test_it_stays_quiet_and_changes_nothing(name, level, device):
    plain, x = Net().to(device), torch.randn(8, 4).to(device)
    watched = copy.deepcopy(plain)
    train(plain, lambda: QUIET[name](plain, x), steps=3)
    with torchguard.guard(finite=level) as report:
        train(watched, lambda: QUIET[name](watched, x), steps=3)
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    assert report.checks["finite"] >= 6 and not report.unchecked


@new
@each_level
@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_finds_its_scale(level, fused, device):
    plain, x = Net().to(device), torch.randn(8, 4).to(device)
    watched = copy.deepcopy(plain)
    expected = scaled_steps(plain, x, device, 2.0**24, 12, fused=fused)
    with torchguard.guard(finite=level):
        assert scaled_steps(watched, x, device, 2.0**24, 12, fused=fused) == expected < 2.0**24
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))


@new
@each_level
def test_sparse_gradients(level):
    model = nn.Sequential(nn.Embedding(9, 2, sparse=True))
    optimizer, ids = torch.optim.SparseAdam(model.parameters()), torch.tensor([1, 1, 4])
    assert stopped(level, model, lambda: (model(ids) * 0).sqrt().sum(), optimizer).phase == "backward"
    with torchguard.guard(finite=level):
        train(model, lambda: model(ids).sum(), optimizer, 2)


@new
@each_level
def test_a_line_search_may_try_a_point_that_overflows(level):
    def fit():
        w = nn.Parameter(torch.tensor([0.5]))
        optimizer, losses = torch.optim.LBFGS([w], lr=9, max_iter=1, max_eval=9, line_search_fn="strong_wolfe"), []

        def closure():
            optimizer.zero_grad()
            losses.append(((w - 0.2) ** 2 + (-1 - w).relu() * 1e38 * 1e38).sum())
            losses[-1].backward()
            return losses[-1]

        optimizer.step(closure)
        return repr(w.item()), any(not each.isfinite() for each in losses)

    expected = fit()
    with torchguard.guard(finite=level):
        assert fit() == expected and expected[1] and float(expected[0]) == pytest.approx(0.2)


@new
@pytest.mark.cuda
@each_level
def test_two_waits_a_step_and_no_launch_for_each_layer(level, gpu_values, stand_in):
    def added(layers):
        model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))).cuda(), torch.randn(2, 4).cuda()
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
        for finite in (None, None, level):
            with torchguard.guard(finite=finite, skip=["mistakes"]), stand_in.measure() as step:
                train(model, lambda: model(x).sum(), optimizer)
            seen.append(step)
        return seen[2].stream_waits - seen[1].stream_waits, seen[2].launches - seen[1].launches

    (waits, few), (more_waits, many) = added(2), added(20)
    assert waits == more_waits == 2 and (few == many) == (level == "step")


@new
def test_the_op_log_does_not_grow_with_the_run(monkeypatch):
    logged = feature.parts.op_log
    model, x = Net(), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torchguard.enable(finite="op")
    train(model, lambda: model(x).sum(), optimizer, 3)
    early = len(logged)
    train(model, lambda: model(x).sum(), optimizer, 30)
    assert len(logged) == early > 0
    assert not any(entry.extremes[0].requires_grad for entry in logged._previous.entries.values())  # or hold a graph
    monkeypatch.setattr(op_log, "MOST_ENTRIES", 20)
    for _ in range(50):  # with no step to end a generation
        model(x)
    assert len(logged) <= 40


@new
@each_level
def test_it_leaves_nothing_behind(level):
    from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

    def traces():
        return type(torch.autograd._engine_run_backward).__name__, len(hooks), torch._C._len_torch_dispatch_stack()

    plain = traces()
    torchguard.enable(finite=level)
    with torchguard.guard(finite=level):
        assert traces() == ("_Wrapper", 1, level == "op")
    torchguard.enable()
    assert traces() == plain
    model = Net(torch.log)
    train(model, lambda: model(torch.randn(8, 4)).sum())
    assert model.last.weight.isnan().any()


@new
@pytest.mark.slow
@each_level
def test_a_compiled_model(level, fresh_compiler, caplog):
    model, x = Net(torch.log), torch.randn(8, 4)
    compiled = torch.compile(model, fullgraph=RELEASE >= (2, 6))
    error = stopped(level, model, lambda: compiled(x).sum())
    assert error.phase == "forward"
    if RELEASE >= (2, 6):
        assert (error.op == "log") == ("compiled code runs eagerly" in caplog.text) == (level == "op")
        assert fresh_compiler["stats"]["unique_graphs"] == (level == "step")


@since(2, 6)
@pytest.mark.parametrize("taped_pass", ["forward", "backward"])
def test_a_compiled_checkpoint_runs_again_as_it_first_did(taped_pass, fresh_compiler):
    model, x, block = Net(F.gelu), torch.randn(8, 4), torchguard.guard(finite="op")
    (expected,) = torch.autograd.grad(model(x).sum(), model.first.weight)
    compiled = torch.compile(model, backend="aot_eager")
    with block if taped_pass == "forward" else torchguard.guard():
        loss = checkpoint(compiled, x, use_reentrant=False).sum()
    with block if taped_pass == "backward" else contextlib.nullcontext():
        loss.backward()
    torch.testing.assert_close(model.first.weight.grad, expected)


@since(2, 6)
@pytest.mark.slow
def test_a_block_inside_a_compiled_function(fresh_compiler):
    @torch.compile(backend="aot_eager")
    def step(x):
        with torchguard.guard(finite="op"):
            (x - 9).log().sum().backward()

    with pytest.raises(torchguard.NonFiniteError, match="log of a negative"):
        step(torch.ones(2, requires_grad=True))
