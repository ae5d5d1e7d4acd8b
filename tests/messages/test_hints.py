"""Each hint, measured on seeded batches from each cause: it appears for its own, and for at most 5% of another's."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchguard

from ..support import refusal, since

TRIALS = 100
WORDS = {
    "start at 1": "they start at 1",
    "stray": "is a mistake",
    "narrow head": "If each number up to",
    "added token": "ignore_index=50257",
    "blended mask": "Resize masks with nearest",
    "255": "ignore_index=255.",
    "padding": "ignore_index=-1",
}


def pick(*choices):
    return choices[torch.randint(len(choices), ())]


def regions(classes, void):
    """A mask of blocks, some of them unlabelled."""
    blocks = torch.randint(classes, (2, 1, 6, 6)).masked_fill(torch.rand(2, 1, 6, 6) < void, 255)
    return F.interpolate(blocks.float(), scale_factor=8)


def start_at_one():
    classes = pick(2, 3, 5, 10)
    return torch.randint(1, classes + 1, (pick(64, 128),)), classes, -100


def stray():
    classes = pick(100, 100, 1000, 20)
    labels = torch.randint(classes, (32,))
    labels[torch.randint(32, ())] = pick(classes, classes, classes + 7, 9999)
    return labels, classes, -100


def narrow_head():
    classes, true_classes = pick((2, 5), (10, 100), (10, 20), (512, 750), (1000, 21000))
    return torch.randint(true_classes, (pick(32, 64),)), classes, -100


def narrow_segmentation_head():
    return regions(pick(35, 150), void=0.1)[:, 0].long(), 21, 255


def added_token():
    labels = (torch.rand(4, 64) ** 4 * 50256).long() + 1
    return labels.masked_fill(torch.arange(64) >= torch.randint(20, 64, (4, 1)), 50257).flatten(), 50257, -100


def blended_mask():
    size = pick(24, 37, 64, 96)
    return (
        F.interpolate(regions(21, void=0.15), (size, size + 1), mode="bilinear", align_corners=False)[:, 0].long(),
        21,
        255,
    )


def unlabelled_pixels():
    return regions(21, void=0.15)[:, 0].long(), 21, -100


def padding():
    return torch.randint(9, (128,)).masked_fill(torch.rand(128) < 0.3, -1), 9, -100


CAUSES = [
    ("start at 1", start_at_one),
    ("stray", stray),
    ("narrow head", narrow_head),
    ("narrow head", narrow_segmentation_head),
    ("added token", added_token),
    ("blended mask", blended_mask),
    ("255", unlabelled_pixels),
    ("padding", padding),
]


@pytest.mark.parametrize("cause, draw", CAUSES, ids=[draw.__name__ for _, draw in CAUSES])
def test_a_hint_appears_for_its_own_cause_and_rarely_for_another(cause, draw):
    messages = []
    torchguard.enable()
    while len(messages) < TRIALS:
        labels, classes, ignored = draw()
        try:
            F.nll_loss(torch.empty(len(labels), classes, *labels.shape[1:]), labels, ignore_index=ignored)
        except torchguard.InvalidInputError as error:
            messages.append(str(error))
    shares = {name: sum(words in message for message in messages) / TRIALS for name, words in WORDS.items()}
    assert shares.pop(cause) >= 0.9 and max(shares.values()) <= 0.05, shares


def smoothed(model, labels):
    return model(torch.ones(4, 2)).log_softmax(-1).gather(dim=-1, index=labels[:, None])


def mixed(model, labels, num_classes=3):
    return torch.full((4, num_classes), 0.1).scatter_(1, labels[:, None], 0.9)


@since(2, 4)
@pytest.mark.parametrize("use", [smoothed, mixed])
def test_labels_that_reach_an_index_op(use):
    model = nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 3))
    message = str(refusal(functools.partial(use, model), torch.tensor([0, 3, 4, 5])))
    assert "give Sequential.1 6 outputs" in message


@since(2, 4)
def test_a_bias_table_gets_no_advice_about_graphs():
    table, distance = torch.zeros(9, 4), torch.tensor([0, 12])
    assert len(str(refusal(lambda: table[distance])).splitlines()) == 4
