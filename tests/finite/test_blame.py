"""What `finite` names is the cause, or it says that it does not know."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchguard
from torchguard.finite import op_log

from ..support import since

pytestmark = [since(2, 4), pytest.mark.filterwarnings("ignore")]
NAN, INF = float("nan"), float("inf")
each_level = pytest.mark.parametrize("level", ["step", "op"])


def failure(level, step):
    with pytest.raises(torchguard.NonFiniteError) as caught, torchguard.guard(finite=level):
        step()
    return caught.value


def of_loss(level, compute):
    return failure(level, lambda: compute().sum().backward())


def negative(device="cpu"):
    return nn.Parameter(torch.tensor([-1.0, -2.0]).to(device))


def clipped_step(model, loss):
    loss().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.parametrize("shift", [0, 1], ids=["inf", "NaN"])
def test_after_clipping_at_any_depth(shift, device):
    model, x = nn.Sequential(*(nn.Linear(2, 2) for _ in range(30))).to(device), torch.ones(2).to(device)

    def loss():
        root = (model[0](x) * 0).sqrt()
        return model[1:](root * 0 if shift else root).sum()

    error = failure("op", lambda: clipped_step(model, loss))
    assert (error.phase, error.op) == ("backward", "sqrt")
    model.zero_grad()
    error = failure("step", lambda: clipped_step(model, loss))
    assert error.module is None and "no layer stands out" in str(error)


@each_level
def test_a_missing_label_that_is_masked_is_innocent_and_so_is_its_sample(level, device):
    rows, weight = (
        [{"x": torch.ones(2), "y": torch.tensor(NAN if at == 1 else 1.0)} for at in range(4)],
        negative(device),
    )

    def step():
        for batch in DataLoader(rows, 4):
            x, y = batch["x"].to(device), batch["y"].to(device)
            (y - (x @ weight).sqrt())[~y.isnan()].sum().backward()

    error = failure(level, step)
    assert (error.phase, error.samples) == ("forward", ()) and "sqrt" in str(error)
    assert (error.op == "sqrt") == ("either" not in str(error)) == (level == "op")


def test_of_two_missing_labels_only_the_one_that_was_not_masked_is_named():
    rows = [{"y": torch.tensor(NAN if at in (1, 6) else at + 0.5), "known": at != 1} for at in range(8)]

    def step():
        for batch in DataLoader(rows, 8):
            (batch["y"] - negative()[0])[batch["known"]].sum().backward()

    assert failure("op", step).samples == (6,)


def overwritten(weight, by_columns):
    buffer = torch.full((2, 2), NAN).to(weight.device)
    for part in (buffer.t() if by_columns else buffer).detach().unbind():
        part.copy_(weight.detach())
    return (buffer + weight).log()


INNOCENTS = {
    "discarded by where": lambda w, z: torch.where(z > 0, z / z, w.log()),
    "overwritten by rows": lambda w, z: overwritten(w, False),
    "overwritten by columns": lambda w, z: overwritten(w, True),
    "sliced off": lambda w, z: torch.cat([z / z, w.log()])[1:],
    "masked after a layer": lambda w, z: (torch.stack([z / z, z]) @ w.diag() + w.log())[1],
    "in a tensor in which the op makes more": lambda w, z: (w * (z / z)).log()[1:],
}


@pytest.mark.parametrize("name", INNOCENTS)
def test_a_nan_that_was_discarded_is_innocent(name, device):
    weight, zero_and_one = negative(device), torch.tensor([0.0, 1.0]).to(device)
    error = of_loss("op", lambda: INNOCENTS[name](weight, zero_and_one))
    assert "log made NaN" in str(error)
    assert error.op == "log" or (name.startswith("in a tensor") and error.op is None)
    assert of_loss("step", lambda: INNOCENTS[name](weight, zero_and_one)).op in (None, "log")


def test_two_that_cannot_be_told_apart_are_both_named():
    weight, z = negative(), torch.tensor([0.0, 1.0])
    error = of_loss("op", lambda: (z / z + weight.log()).flip(0).topk(1, largest=False).values)
    assert error.op is None and "either  div made NaN" in str(error) and "or      log made NaN" in str(error)


def test_a_nan_written_through_numpy_is_no_overflow():
    def loss():
        x = torch.zeros(2)
        x.numpy()[0] = NAN
        return x * negative()

    error = of_loss("op", loss)
    assert (error.phase, error.op) == ("input", None) and "numpy" in str(error) and "overflow" not in str(error)


def test_a_nan_written_where_nothing_can_see_it_gets_no_reason():
    def loss():
        x = torch.zeros(2)
        with torch.utils._python_dispatch._disable_current_modes():  # as a custom kernel writes
            x[0] = NAN
        return x * negative()

    error = of_loss("op", loss)
    assert error.op is None and "not known" in str(error) and "overflow" not in str(error)
    assert "overflow of float32" in str(of_loss("op", lambda: torch.full((2,), 3e38) * negative()))


def test_a_nan_written_while_the_guard_is_paused_is_not_the_next_ops():
    def loss():
        x = torch.ones(2)
        with torchguard.paused():
            x[0] = NAN
        return F.layer_norm(x, (2,), negative())

    assert of_loss("op", loss).op is None


def test_a_foreach_op(device):
    def loss():
        fine, zeros = torch.ones(2).to(device), torch.zeros(2).to(device)
        torch._foreach_div_([fine, zeros], [fine.clone(), zeros.clone()])
        return negative(device) + zeros

    assert "foreach_div made NaN: 0/0" in str(of_loss("op", loss))


def test_memory_that_was_never_filled():
    def loss():
        x = torch.empty(2)
        with torch.utils._python_dispatch._disable_current_modes():
            x.fill_(NAN)
        return x + negative()

    assert "memory from empty" in str(of_loss("op", loss))


def test_the_trail_leads_through_complex_values():
    error = of_loss("op", lambda: torch.fft.rfft(negative().sqrt()).abs())
    assert error.op == "sqrt"


def test_a_trail_longer_than_the_op_log_blames_no_input(monkeypatch):
    def loss():
        x = negative().log()
        for _ in range(50):
            x = x + 1
        return x

    monkeypatch.setattr(op_log, "MOST_ENTRIES", 10)
    error = of_loss("op", loss)
    assert error.phase == "forward" and error.op in (None, "log")


@pytest.mark.parametrize("is_masked", [False, True])
def test_where_several_layers_make_it_the_first_is_named(is_masked):
    class Root(nn.Module):
        def forward(self, x):
            return (x - 1).sqrt()

    model = nn.Sequential(Root(), Root(), Root())
    x = torch.tensor([0.0, 1.5, 3.0, 99.0], requires_grad=True)  # each layer spoils one more
    error = of_loss("op", lambda: model(x).topk(3).values if is_masked else model(x))
    assert (error.op, error.module) == ("sqrt", "0") and ("2 more did" in str(error)) == is_masked


@each_level
def test_a_parameter_that_holds_minus_inf_on_purpose(level):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    model[1].bias.data[2] = -INF
    x, labels = torch.randn(8, 4), torch.zeros(8, dtype=torch.long)
    with torchguard.guard(finite=level):
        F.cross_entropy(model(x), labels).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    error = of_loss(level, lambda: F.cross_entropy(model[1](model[0](x).log()), labels))
    assert (error.phase, error.op) == ("forward", "log") and "parameter" not in str(error)
    assert "1.bias" in str(of_loss(level, lambda: F.cross_entropy(model(x), labels + 2)))


@each_level
def test_a_row_of_an_embedding_that_was_not_used_is_innocent(level):
    model = nn.Sequential(nn.Embedding(4, 2))
    model[0].weight.data[3] = NAN
    assert of_loss(level, lambda: (model(torch.tensor([0, 1])) - 9).log()).op == "log"
    assert "the parameter Sequential.0.weight" in str(of_loss(level, lambda: model(torch.tensor([0, 3]))))


@each_level
def test_a_buffer_is_no_input(level):
    model = nn.Sequential(nn.BatchNorm1d(2))
    model[0].running_var[0] = NAN
    assert "the buffer Sequential.0.running_var" in str(of_loss(level, lambda: model.eval()(torch.randn(4, 2))))
    assert of_loss(level, lambda: model.train()(torch.randn(4, 2)).log()).op == "log"


def test_the_step_level_does_not_send_users_to_clean_data():
    def step():
        for x in DataLoader(torch.randn(8, 2), 4):
            ratio = torch.tensor([3.0, 1.0, 0.2, 0.0])
            (x @ negative() * (ratio.clamp(max=5) / ratio)).mean().backward()

    error = failure("step", step)
    assert error.phase == "forward" and "The batch is finite" in str(error) and "in the data" not in str(error)


@each_level
@pytest.mark.parametrize("counts_them_itself", [False, True])
def test_every_label_is_ignored(level, counts_them_itself, device):
    model = nn.Linear(4, 3).to(device)
    rows = [(torch.randn(6, 4), torch.full((6,), -100 if at == 3 else 1)) for at in range(5)]

    def step():
        for x, y in DataLoader(rows, 1):
            logits, labels = model(x[0].to(device)), y[0].to(device)
            total = F.cross_entropy(logits, labels, reduction="sum" if counts_them_itself else "mean")
            (total / (labels != -100).sum() if counts_them_itself else total).backward()

    error = failure(level, step)
    assert "every label in int64[6]" in str(error) and "is ignore_index (-100)" in str(error) and error.samples == (3,)


@each_level
def test_labels_that_are_all_ignored_in_a_sum_are_innocent(level):
    logits, labels = nn.Parameter(torch.ones(2, 3)), torch.full((2,), -100)
    error = of_loss(level, lambda: F.cross_entropy(logits, labels, reduction="sum") + negative().log().sum())
    assert "ignore_index" not in str(error) and error.op == "log"


def decomposed(name):
    matrix = torch.randn(4, 4, dtype=torch.float32 if name == "eig" else torch.complex64, requires_grad=True)
    return matrix, getattr(torch.linalg, name)(matrix)[0 if name == "svd" else 1]


@pytest.mark.parametrize("name", ["eig", "eigh", "svd"])
@pytest.mark.parametrize("depth", [0, 100])
def test_torchs_own_error_in_a_backward_formula_is_raised(name, depth):
    def differentiate():
        matrix, vectors = decomposed(name)
        for _ in range(depth):
            vectors = vectors * 1
        with pytest.raises(RuntimeError, match="ill-defined"):
            torch.autograd.grad(vectors, matrix, torch.ones_like(vectors))

    differentiate()
    with torchguard.guard(finite="op"):
        differentiate()
        assert torch._C._len_torch_dispatch_stack() == 1
    assert torch._C._len_torch_dispatch_stack() == 0


def test_such_a_formula_is_still_named_for_its_nan():
    def step():
        matrix = nn.Parameter(torch.eye(2))
        (torch.linalg.eig(matrix)[1].abs() * torch.rand(2, 2)).sum().backward()
        torch.optim.SGD([matrix], 0.1).step()

    assert failure("op", step).op == "linalg_eig"


@each_level
def test_a_loss_over_no_labels_that_is_discarded_is_innocent(level):
    logits, labels = nn.Parameter(torch.ones(2, 3)), torch.full((2,), -100)
    error = of_loss(level, lambda: torch.stack([F.cross_entropy(logits, labels), negative().sqrt().sum()])[1:])
    assert "ignore_index" not in str(error) and "sqrt" in str(error) and error.op in (None, "sqrt")


def test_a_nan_made_in_a_hook_is_not_the_layers(device):
    model = nn.Sequential(nn.Linear(2, 1)).to(device)

    def loss():
        output = model(torch.ones(4, 2).to(device))
        output.register_hook(lambda gradient: (gradient * 0) / (gradient * 0))
        return output.sum()

    error = failure("op", lambda: clipped_step(model, loss))
    assert (error.phase, error.op, error.module) == ("backward", "div", None)
    assert "made NaN: 0/0" in str(error) and "output.register_hook" in str(error)


def test_equal_eigenvalues_are_no_derivative_at_zero():
    model = nn.ParameterList([5 * torch.eye(2)])
    error = failure(
        "op", lambda: clipped_step(model, lambda: (torch.linalg.eigh(model[0])[1] * torch.rand(2, 2)).sum())
    )
    assert "two eigenvalues" in str(error)


def test_a_nan_that_comes_as_a_python_number():
    error = of_loss("op", lambda: negative() / torch.ones(1).std().item())
    assert error.op is None and "Python number" in str(error)


def test_an_inf_label_beside_one_that_is_missing():
    rows = [{"y": torch.tensor({1: NAN, 6: INF}.get(at, at + 0.5))} for at in range(8)]

    def step():
        for batch in DataLoader(rows, 8):
            (batch["y"].nan_to_num(0, INF) - negative()[0]).sum().backward()

    error = failure("op", step)
    assert error.samples == (6,) and "already holds inf" in str(error)
