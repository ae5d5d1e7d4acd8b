"""A small model and its training loop, for the programs that vary what is around them."""

import torch
from torch import nn
from torch.nn import functional

TOKENS, WIDTH, CLASSES = 10, 8, 3


class Classifier(nn.Module):
    """It calls ops with value rules (embedding, gather) and with fallbacks (layer_norm, softmax)."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, ids):
        hidden = self.norm(self.embedding(ids))
        weights = hidden.gather(2, (ids % 2).unsqueeze(2)).softmax(1)
        return self.head((weights * hidden).sum(1))


def batch(run):
    return run.ids(TOKENS, 4, 5), run.ids(CLASSES, 4)


def train(run, model, forward=None, optimizer=None, batches=None):
    """`forward` stands in for calling the model. Return all that the steps changed."""
    forward = model if forward is None else forward
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for inputs, labels in (batch(run) for _ in range(2)) if batches is None else batches:
        optimizer.zero_grad()
        logits = forward(inputs.to(run.device))
        loss = functional.cross_entropy(logits, labels.to(run.device))
        loss.backward()
        optimizer.step()
        run.record([inputs, labels, logits, loss])
    return model, optimizer


def descend(run, loss, *parameters):
    """One step, so that `finite` looks at this loss and these gradients."""
    loss.backward()
    torch.optim.SGD(parameters, lr=0.1).step()
    run.record([loss, *parameters])
