"""A NaN that never reaches a loss: a library raises first, or the program only infers."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

import torchguard
from torchguard.messages.notes import own_notes

from ..support import python, script, since

pytestmark = [since(2, 4), pytest.mark.filterwarnings("ignore")]
NAN = float("nan")


def note_on(kind, action, level=None):
    with pytest.raises(kind) as plain:
        action()
    with pytest.raises(kind) as caught, torchguard.guard(finite=level):
        action()
    assert type(caught.value) is type(plain.value) and not own_notes(plain.value)
    return "".join(own_notes(caught.value))


@pytest.mark.parametrize("level", [None, "step", "op"])
def test_a_distribution_that_validates_its_arguments(level, device):
    policy, x = nn.Sequential(nn.Linear(4, 3)).to(device), torch.randn(2, 4).to(device)
    note = note_on(ValueError, lambda: Normal((policy(x) - 9).log(), 1.0, validate_args=True), level)
    assert "holds NaN in __init__" in note
    assert ("log made NaN" if level == "op" else "stop being finite at log") in note


def test_a_row_of_logits_that_is_all_masked():
    mask = torch.tensor([[False] * 3, [True] * 3])
    note = note_on(
        ValueError, lambda: Categorical(logits=torch.ones(2, 3).masked_fill(mask, -torch.inf), validate_args=True), "op"
    )
    assert "the inf was put there by masked_fill" in note


def test_an_assert_with_no_message():
    def overlap(boxes):
        assert (boxes[2:] >= boxes[:2]).all(), ""

    assert "sqrt made NaN" in note_on(AssertionError, lambda: overlap(torch.full((4,), -1.0).sqrt()), "op")


def test_other_errors_gain_nothing():
    def fail(error, tensor):
        raise error

    missing = torch.tensor([-1.0, 1.0], requires_grad=True).log()
    assert not note_on(ValueError, lambda: fail(ValueError("bad"), torch.tensor([NAN])))
    assert note_on(ValueError, lambda: fail(ValueError("bad"), missing))
    assert not note_on(ValueError, lambda: fail(ValueError("bad"), missing[1:]))
    assert not note_on(KeyError, lambda: fail(KeyError("label"), missing))
    assert not note_on(ValueError, lambda: fail(ValueError("the shapes differ"), missing))


@pytest.mark.slow
def test_an_error_that_ends_the_run(tmp_path):
    code = """
        import torch, torchguard
        torchguard.enable(finite="op")
        torch.distributions.Normal(torch.zeros(2) / 0, 1.0)
    """
    finished = python(script(tmp_path, code))
    assert "ValueError: Expected parameter loc" in finished.stderr and "div made NaN: 0/0" in finished.stderr


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_describe_gives_the_source_of_a_black_image(mode, device):
    decoder = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1), nn.GroupNorm(1, 2)).half().to(device)
    decoder[0].weight.data.fill_(100)
    decoder[1].weight.data.fill_(1000)
    latents = torch.ones(1, 2, 4, 4).to(device)
    with torchguard.guard(finite="op"), getattr(torch, mode)():
        image = (decoder(latents.half()) / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).float()
        said = torchguard.describe({"image": image, "latents": latents})
    assert "in Sequential.1 (Conv2d, 2 -> 2), made inf: overflow of float16" in said and said.count("source") == 1
    assert "the inf became NaN in group_norm" in said
    torchguard.disable()
    assert "source" not in torchguard.describe(image)


def test_describe_sees_a_cast_in_inference_mode():
    with torchguard.guard(finite="op"), torch.inference_mode():
        assert "overflow of float16" in torchguard.describe(torch.full((2,), 1e6).to(torch.float16).reshape(1, 2))
