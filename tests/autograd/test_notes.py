"""Each scene fails in one way, and runs through once it follows the note's advice."""

import functools
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

import torchguard
from torchguard.messages import notes

from ..support import since

pytestmark = since(2, 4)
SHOWS_THE_TENSOR = hasattr(getattr(getattr(torch._C, "_autograd", None), "SavedTensor", None), "data")
SCENES = {}


def scene(*said, unsaid=(), recent=()):
    """`recent` is said only where torch shows the stale tensor."""

    def add(function):
        SCENES[function.__name__] = function, (*said, *(recent if SHOWS_THE_TENSOR else ())), unsaid
        return function

    return add


def note_of(program, **settings):
    with pytest.raises(RuntimeError) as caught, torchguard.guard(**settings):
        program()
    return "\n".join(notes.own_notes(caught.value))


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, outputs))


def update(optimizer, loss, **options):
    optimizer.zero_grad()
    loss.backward(**options)
    optimizer.step()


@scene("`critic.2.weight`, which the optimizer `critic_adam` stepped after the forward pass", unsaid=["detach"])
def a_step_before_the_second_backward_pass(mended):
    forger, critic = mlp(4, 4), mlp()
    forger_adam, critic_adam = optim.Adam(forger.parameters()), optim.Adam(critic.parameters())
    fake = forger(torch.randn(8, 4))
    score = critic(fake)
    update(critic_adam, score.mean(), retain_graph=True)
    update(forger_adam, -(critic(fake) if mended else score).mean())


@scene("`Sequential.2.weight`, which has been written to since", "trainer the optimizer `sgd`", unsaid=["stepped"])
def clipping_the_weights_before_backward(mended):
    model = mlp()
    sgd = optim.SGD(model.parameters(), 0.1)
    update(sgd, model(torch.randn(8, 4)).mean())
    loss = model(torch.randn(8, 4)).mean()
    if mended:
        loss.backward()
    with torch.no_grad():
        model[2].weight.clamp_(-0.1, 0.1)
    if not mended:
        loss.backward()


class Residual(nn.Module):
    def __init__(self, mended, head=True):
        super().__init__()
        self.layer, self.head, self.mended = nn.Linear(4, 4), nn.Linear(4, 1) if head else torch.sum, mended

    def forward(self, x):
        out = torch.relu(self.layer(x))
        if self.mended:
            out = out + x
        else:
            out += x
        return self.head(out)


@scene("the output of relu", "an in-place add", "near    Residual.layer (Linear, 4 -> 4)", "`x = x + y`")
def adding_to_a_relu(mended):
    model = Residual(mended)
    model(torch.randn(8, 4)).sum().backward()


@scene("the output of sigmoid", recent=["overwritten by an in-place mul", "held in `gate`"])
def scaling_a_sigmoid(mended):
    gate = mlp()(torch.randn(8, 4)).sigmoid()
    gate = gate * 2 if mended else gate.mul_(2)
    gate.sum().backward()


@scene("the output of softmax, overwritten by a write to it", "clone()")
def masking_a_softmax(mended):
    weights = mlp(4, 3)(torch.randn(8, 4)).softmax(1)
    weights = weights.clone() if mended else weights
    weights[:, 0] = 0
    weights.sum().backward()


@scene("an input of addmm", "clone()", recent=["held in `x`"], unsaid=["overwritten by", "goes only into"])
def refilling_the_input(mended):
    x, model = torch.randn(8, 4), mlp()
    loss = model(x).sum()
    (x.clone() if mended else x).normal_()
    loss.backward()


@scene("the output of exp", unsaid=["overwritten by"])
def a_write_that_the_graph_does_not_show(mended):
    out = mlp()(torch.randn(8, 4)).exp()
    loss = (out + 1).sum()
    (out.detach().clone() if mended else out.detach()).zero_()
    loss.backward()


def recurrent(mended, kind=nn.RNN, by_hand=False, **options):
    cell, readout = kind(1, 8, batch_first=True), nn.Linear(8, 1)
    adam, carried = optim.Adam([*cell.parameters(), *readout.parameters()]), None
    for window in torch.randn(3, 2, 5, 1):
        states, carried = cell(window, carried)
        loss = readout(states).square().mean()
        loss.backward() if by_hand else update(adam, loss, **options)
        if mended:
            carried = tuple(part.detach() for part in carried) if kind is nn.LSTM else carried.detach()


@scene("before the last step of the optimizer `adam`", "carried = carried.detach()", "no cure", unsaid=["`states`"])
def a_state_that_is_carried_over(mended):
    recurrent(mended)


@scene("carried = tuple(part.detach() for part in carried)")
def the_two_states_of_an_lstm(mended):
    recurrent(mended, nn.LSTM)


@scene("`adam` stepped after the forward pass", "an earlier step", "carried = carried.detach()")
def a_state_and_torchs_own_hint(mended):
    recurrent(mended, retain_graph=True)


@scene("may be from an earlier step", "carried = carried.detach()")
def a_state_without_an_optimizer(mended):
    recurrent(mended, by_hand=True)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(4, 4), torch.zeros(2, 4)

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        return self.hidden.sum()


@scene("model.hidden = model.hidden.detach()")
def a_state_in_an_attribute(mended):
    model = Stateful()
    sgd = optim.SGD(model.parameters(), 0.1)
    for x in torch.randn(3, 2, 4):
        update(sgd, model(x))
        model.hidden = model.hidden.detach() if mended else model.hidden


@scene("held in `features`", "compute it anew in each step", unsaid=["two", "shares"])
def features_from_before_the_loop(mended):
    encoder, head, x = mlp(4, 4), mlp(), torch.randn(8, 4)
    sgd, features = optim.SGD(head.parameters(), 0.1), encoder(x)
    for _ in range(2):
        update(sgd, head(encoder(x) if mended else features).mean())


@scene("shares a part of its graph with `first`", "held in `features`", "retain_graph=True.", unsaid=["`metric`"])
def two_losses(mended):
    features = mlp(4, 4)(torch.randn(8, 4))
    first, second, metric = features.square().mean(), features.abs().mean(), features.exp().mean()
    first.backward(retain_graph=mended)
    second.backward()
    return metric


@scene("with `critic_loss`", "`fake.detach()`", unsaid=["no cure"])
def a_fake_that_is_not_detached(mended):
    forger, critic = mlp(4, 4), mlp()
    forger_adam, critic_adam = optim.Adam(forger.parameters()), optim.Adam(critic.parameters())
    fake = forger(torch.randn(8, 4))
    critic_loss = critic(fake.detach() if mended else fake).mean()
    update(critic_adam, critic_loss)
    update(forger_adam, -critic(fake).mean())


@scene("every parameter of Sequential is frozen", "train nothing")
def a_frozen_model(mended):
    model = mlp().requires_grad_(False)
    model[2].requires_grad_(mended)
    model(torch.randn(8, 4)).mean().backward()


@scene("gradients are off here", "off by", "with torch.set_grad_enabled(mended):")
def backward_with_gradients_off(mended):
    model = mlp()
    with torch.set_grad_enabled(mended):
        model(torch.randn(8, 4)).mean().backward()


@scene("Gradients are off there", "out = model(", unsaid=["frozen"])
def a_forward_pass_with_gradients_off(mended):
    model = mlp()
    with torch.set_grad_enabled(mended):
        out = model(torch.randn(8, 4))
    loss = out.mean()
    loss.backward()


@scene("`logits` still has a graph", "guess = ", "A target or a teacher", unsaid=["frozen"])
def an_argmax_before_the_loss(mended):
    teacher, model = mlp(4, 3).requires_grad_(False), mlp(4, 3)
    with torch.no_grad():
        wanted = teacher(torch.randn(8, 4))[:, 0]
    logits = model(torch.randn(8, 4))
    guess = logits[:, 0] if mended else logits.argmax(1).float()
    loss = functional.mse_loss(guess, wanted)
    loss.backward()


@scene("the last variable that still has a graph is `out`, float32[8, 1]")
def a_cut_within_the_line(mended):
    hidden = mlp(4, 4)(torch.randn(8, 4))
    out = mlp()(hidden)
    (out.mean() if mended else torch.tensor(out.mean().item())).backward()


@scene("out = student(x)\n    There, every parameter of Sequential is frozen", "leave that as it is")
def a_frozen_student(mended):
    student, teacher, x = mlp().requires_grad_(mended), mlp(), torch.randn(8, 4)
    out = student(x)
    with torch.no_grad():
        wanted = teacher(x)
    loss = functional.mse_loss(out, wanted)
    loss.backward()


@scene("the last variable that still has a graph is `out`", unsaid=["out.mean()"])
def a_branch_that_was_not_taken(mended):
    out = mlp()(torch.randn(8, 4))
    if not mended:  # noqa: SIM108
        loss = torch.tensor(0.0)
    else:
        loss = out.mean()
    loss.backward()


@scene("with another, whose backward", "`fake.detach()`", unsaid=["no cure", "anew", "`average`"])
def a_fake_whose_first_loss_is_gone(mended):
    forger, critic = mlp(4, 4), mlp()
    forger_adam, critic_adam = optim.Adam(forger.parameters()), optim.Adam(critic.parameters())
    fake = forger(torch.randn(8, 4))
    update(critic_adam, critic(fake.detach() if mended else fake).mean())
    update(forger_adam, -critic(fake).mean())


@scene("guess = student(x).detach()\n    Sequential has parameters to train", "wanted = teacher(x)")
def a_cut_on_the_line_of_the_call(mended):
    student, teacher, x = mlp(), mlp().requires_grad_(False), torch.randn(8, 4)
    guess = student(x).detach()
    wanted = teacher(x)
    loss = functional.mse_loss(guess, wanted)
    (student(x).mean() if mended else loss).backward()


@scene("the graph is gone once", "out = out.round().long()")
def a_variable_that_is_bound_again(mended):
    model = mlp()
    out = model(torch.randn(8, 4))
    out = out.round().long() if not mended else out
    loss = out.float().mean()
    loss.backward()


@scene("states = [part.detach() for part in states]")
def states_in_a_list(mended):
    cells, states = nn.ModuleList([nn.GRUCell(4, 4), nn.GRUCell(4, 4)]), [None, None]
    sgd = optim.SGD(cells.parameters(), 0.1)
    for _ in range(3):
        states[0] = cells[0](torch.randn(2, 4), states[0])
        states[1] = cells[1](states[0], states[1])
        update(sgd, states[1].sum())
        states = [part.detach() for part in states] if mended else states


@scene("shares a part of its graph with `first`", unsaid=["no cure"])
def a_forward_pass_on_another_thread(mended):
    model = mlp()
    sgd = optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        update(sgd, model(torch.randn(8, 4)).mean())
    with ThreadPoolExecutor() as pool:
        out = pool.submit(model, torch.randn(8, 4)).result()
    first, second = out.square().mean(), out.abs().mean()
    first.backward(retain_graph=mended)
    second.backward()


def an_update_by_hand(mended):
    model = mlp()
    loss = model(torch.randn(8, 4)).mean()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1
    loss.backward()


def test_locate_keeps_no_variable_alive():
    with torchguard.guard(locate=True):
        count, big = 0, torch.ones(3)
        reference = weakref.ref(big)
        count += 1
        assert reference() is not None
        del big
        assert reference() is None


@pytest.mark.parametrize("name", SCENES)
def test_the_note_is_true_and_its_advice_works(name):
    program, said, unsaid = SCENES[name]
    note = note_of(functools.partial(program, False))
    assert [words for words in said if words not in note] + [words for words in unsaid if words in note] == [], note
    with torchguard.guard():
        program(True)


@pytest.mark.parametrize(
    "program, saved, written",
    [
        (adding_to_a_relu, "out = torch.relu(self.layer(x))", "out += x"),
        (clipping_the_weights_before_backward, "loss = model(torch.randn", "model[2].weight.clamp_("),
        (a_step_before_the_second_backward_pass, "score = critic(fake)", "optimizer.step()"),
        (an_update_by_hand, "loss = model(", "weight -= 0.1"),
        (masking_a_softmax, ".softmax(1)", "weights[:, 0] = 0"),
    ],
)
def test_locate_adds_the_line_that_saved_it_and_the_line_that_wrote(program, saved, written):
    assert "\n  saved" not in note_of(functools.partial(program, False))
    lines = dict(line.split(None, 1) for line in note_of(functools.partial(program, False), locate=True).splitlines())
    assert saved in lines["saved"] and written in lines["written"]


def test_without_the_hook_on_steps_no_step_is_claimed():
    note = note_of(functools.partial(a_step_before_the_second_backward_pass, False), skip=["mistakes"])
    assert "`critic.2.weight`" in note and "`critic_adam`" in note and "stepped" not in note


def test_backward_twice_on_one_loss_gets_no_guess():
    def twice():
        loss = mlp()(torch.randn(8, 4)).mean()
        loss.backward()
        loss.backward()

    assert note_of(twice) == ""


def test_a_model_that_is_not_all_frozen_is_not_called_so():
    def cut():
        model = mlp()
        model[0].requires_grad_(False)
        model(torch.randn(8, 4)).detach().mean().backward()

    assert "frozen" not in note_of(cut) and "Sequential has parameters to train" in note_of(cut)


def test_explaining_runs_no_unpack_hook():
    unpacked = []

    def program():
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: unpacked.append(1) or x):
            hidden = mlp(4, 4)(torch.randn(8, 4))
        out = hidden.exp()
        out += 1
        out.sum().backward()

    assert "the output of exp" in note_of(program) and not unpacked


def test_a_caught_error_costs_nothing_until_it_is_shown():
    torchguard.enable()
    with pytest.raises(RuntimeError):
        try:
            a_frozen_model(False)
        except RuntimeError as error:
            assert not notes.own_notes(error)
            assert "is frozen" in traceback.format_exc()
            raise
