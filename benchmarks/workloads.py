"""Each function builds a workload on a device, and returns one step of it."""

import torch
import torch.nn.functional as F
from torch import nn


def _training(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def unguarded_op(device):
    x = torch.ones(8, device=device)
    return lambda: x + x


def cross_entropy(device):
    logits, labels = torch.randn(64, 10, device=device), torch.randint(10, (64,), device=device)
    return lambda: F.cross_entropy(logits, labels)


def assignment(device):
    x, index = torch.zeros(64, 10, device=device), torch.randint(64, (16,), device=device)
    return lambda: x.__setitem__(index, 1.0)


def multinomial(device):
    probabilities = torch.rand(4, 100, device=device)
    return lambda: torch.multinomial(probabilities, 1)


def mlp(device):
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)).to(device)
    inputs, labels = torch.randn(64, 784, device=device), torch.randint(10, (64,), device=device)
    return _training(model, lambda: F.cross_entropy(model(inputs), labels))


class LanguageModel(nn.Module):
    def __init__(self, vocabulary=1000, width=128, length=64):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in "ab"
        )
        self.head = nn.Linear(width, vocabulary)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, ids, labels):
        hidden = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def transformer(device, wrap=lambda model: model):
    torch.manual_seed(0)
    model = LanguageModel().to(device)
    ids, labels = torch.randint(1000, (2, 8, 64), device=device)
    forward = wrap(model)
    return _training(model, lambda: forward(ids, labels))


def _convolution(channels, width, stride=1):
    return nn.Sequential(nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width))


class Residual(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        stride = width // channels
        self.body = nn.Sequential(_convolution(channels, width, stride), nn.ReLU(), _convolution(width, width))
        projection = nn.Sequential(nn.Conv2d(channels, width, 1, stride, bias=False), nn.BatchNorm2d(width))
        self.shortcut = projection if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def resnet18(device):
    """On small images, where the guard's share is largest."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    model = nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head).to(device)
    images, labels = torch.randn(8, 3, 64, 64, device=device), torch.randint(10, (8,), device=device)
    return _training(model, lambda: F.cross_entropy(model(images), labels))


def message_passing(device, edges):
    nodes = 100_000
    features = torch.randn(nodes, 32, device=device, requires_grad=True)
    source, target = torch.randint(nodes, (2, edges), device=device)

    def step():
        messages = features.index_select(0, source)
        total = torch.zeros_like(features).scatter_add_(0, target[:, None].expand_as(messages), messages)
        torch.autograd.grad(total.sum(), features)

    return step
