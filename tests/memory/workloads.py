"""Models that need no other library."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .scenes import Workload


def padded(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


def padded_images(samples):
    return padded([sample.transpose(0, 1) for sample in samples]).transpose(1, 2).contiguous()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8000, 1024)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(8))
        self.head = nn.Linear(1024, 1000)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Checkpointed(nn.Module):
    def __init__(self, block, is_reentrant):
        super().__init__()
        self.block, self.is_reentrant, self.calls = block, is_reentrant, []

    def forward(self, x):
        return checkpoint(self.run, x, use_reentrant=self.is_reentrant)

    def run(self, x):
        self.calls.append(1)
        return self.block(x)


def with_checkpoints(model, is_reentrant):
    model.blocks = nn.ModuleList(Checkpointed(block, is_reentrant) for block in model.blocks)
    return model


def convolutions():
    blocks = [nn.Sequential(nn.Conv2d(1024, 1024, 3, padding=1), nn.BatchNorm2d(1024), nn.ReLU()) for _ in range(12)]
    return nn.Sequential(nn.Conv2d(3, 1024, 4, 4), *blocks)


def call(model, batch):
    return model(batch)


WORKLOADS = {
    "encoder": Workload(Encoder, lambda length: torch.zeros(128 * length, dtype=torch.long), call, 64, padded),
    "convolutions": Workload(convolutions, lambda length: torch.zeros(3, 128 * length, 128), call, 32, padded_images),
}
